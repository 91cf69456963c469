"""Parses OpenCV FileStorage XML and YAML into dicts and lists of strings, with validation."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import read_text, read_xml

MAX_XML_BYTES, MAX_TEXT_BYTES = 32 << 20, 4 << 20
_DIRECTIVE = re.compile(r"\A\s*%YAML.*", re.IGNORECASE)


def validate_file_size(path: Path) -> None:
    limit = MAX_XML_BYTES if path.suffix.lower() == ".xml" else MAX_TEXT_BYTES
    if not path.is_file():
        raise Error(f"{path} does not exist. Check its path.")
    if not 0 < (size := path.stat().st_size) <= limit:
        problem = f"has {size:,} bytes, above the limit of {limit >> 20} MB" if size else "is empty"
        raise Error(f"{path} {problem}. Check that it is the correct file and is complete.")


def read_storage(path: Path, name: str | None = None) -> dict[str, Any]:
    """Return the top-level object called `name`, or the first one."""
    validate_file_size(path)
    try:
        content = (
            _read_xml_storage(path) if path.suffix.lower() == ".xml" else _read_yaml_storage(path)
        )
    except RecursionError as cause:
        raise Error(f"{path} is nested too deeply to be one of OpenCV's files.") from cause
    objects = content if isinstance(content, dict) else {}
    selected = objects.get(name) if name else next(iter(objects.values()), None)
    if not isinstance(selected, dict):
        raise Error(f"{path} holds no {name or 'cascade or HOGDescriptor'}. Check the file.")
    return selected


def _read_xml_storage(path: Path) -> Any:
    root = read_xml(path)
    if root.tag != "opencv_storage":
        raise Error(
            f"{path} starts with <{root.tag[:40]}>, but must be OpenVINO IR or one of OpenCV's "
            "files. If it is a web page, download the raw file."
        )
    return _convert_element(root)


def _convert_element(element: ElementTree.Element) -> Any:
    if not len(element):
        return (element.text or "").split()
    if element[0].tag == "_":
        return [_convert_element(child) for child in element]
    return {child.tag: _convert_element(child) for child in element}


def _read_yaml_storage(path: Path) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        def fetch_alias(self) -> None:
            raise yaml.YAMLError("it has an alias, which OpenCV never writes")

    try:
        return yaml.load(_DIRECTIVE.sub("", read_text(path, "file")), Loader)
    except yaml.YAMLError as cause:
        problem = getattr(cause, "problem", None) or summarize_exception(cause)
        raise Error(f"{path} is not valid YAML, or is truncated: {problem}.") from cause


def get_field(parent: Any, name: str) -> Any:
    if not isinstance(parent, dict) or name not in parent:
        raise Error(f"<{name}> is missing")
    return parent[name]


def get_list(parent: Any, name: str) -> list[Any]:
    items = get_field(parent, name)
    if not isinstance(items, list) or not items:
        raise Error(f"<{name}> is not a list, or is empty; expected at least one item")
    return items


def parse_numbers(value: Any, name: str, count: int | None = None) -> list[float]:
    """Parse `count` numbers, or any count if None. Each must be finite as float32."""
    try:
        numbers = [float(token) for token in (value if isinstance(value, list) else [value])]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if count not in (None, len(numbers)) or not all(-1e38 < number < 1e38 for number in numbers):
        raise Error(f"<{name}> is {str(value)[:60]}; expected {count or 'finite'} number(s)")
    return numbers


def get_number(parent: Any, name: str, default: float | None = None) -> float:
    if default is not None and isinstance(parent, dict) and name not in parent:
        return default
    return parse_numbers(get_field(parent, name), name, 1)[0]


def validate_integer(value: float, name: str, minimum: int, maximum: int) -> int:
    if not minimum <= value <= maximum or value != int(value):
        raise Error(f"{name} is {value:g}; expected an integer from {minimum} to {maximum}")
    return int(value)
