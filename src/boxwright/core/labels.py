"""Reads class names from a list, a text, YAML or JSON file, or a model's metadata."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from boxwright.core.errors import Error
from boxwright.core.files import PathLike, read_text

LabelSource = PathLike | Iterable[str] | Mapping[int, str]

# The COCO Consortium's 80 detection categories, in the order that detectors are trained on.
COCO = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,"
    "bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush".split(",")
)
COCO_CATEGORY_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))
# For models whose class ids are those category ids, which have gaps.
COCO_BY_ID = tuple(dict(zip(COCO_CATEGORY_IDS, COCO, strict=True)).get(i, "N/A") for i in range(91))

_STRUCTURED_SUFFIXES = (".yaml", ".yml", ".json")
NAME_KEYS = ("names", "labels", "classes", "id2label", "categories")
# Such as "1 person", "1: person", "1. person" and "person,1". "class 1" is a name.
_NUMBERED_LINES = (
    re.compile(
        r"""["']?(?P<id>\d{1,5})(?:\.0(?=[,;\t]))?["']?"""
        r"""(?:\s*[:,;=|)]\s*|\.(?!\d)\s*|\s+(?:-\s+)?)(?P<name>.+)"""
    ),
    re.compile(r"""(?P<name>.+?)\s*[:,;=|\t]\s*["']?(?P<id>\d{1,5})["']?"""),
)
_HEADER_LINE = re.compile(r"(?i)(?:[\W_]*(?:class|category|label|name|id|index|number)){2,4}\W*")


def read_labels(source: LabelSource) -> tuple[str, ...]:
    """Return class names. A string is a path or, if no such file exists, comma-separated names."""
    if not isinstance(source, str | os.PathLike):
        return _extract_names(
            source if isinstance(source, Mapping) else list(source), "The label list"
        )
    path = Path(source)
    is_name = not (path.suffix or len(path.parts) > 1)
    # Path.exists raises for a long list of names; os.path.exists returns False.
    if isinstance(source, str) and ("," in source or is_name) and not os.path.exists(source):  # noqa: PTH110
        return _extract_names(source.split(","), "The label list")
    text, description = read_text(path, "label file"), f"The label file {path}"
    suffix = path.suffix.lower()
    return _extract_names(
        parse_yaml_or_json(text, suffix, description)
        if suffix in _STRUCTURED_SUFFIXES
        else _parse_text_labels(text),
        description,
    )


def parse_metadata_labels(text: str) -> tuple[str, ...]:
    """Parse the Python or JSON literal that exporters store. Return () for any other text."""
    try:
        return _extract_names(ast.literal_eval(text), "")
    except (Error, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ()


def parse_yaml_or_json(text: str, suffix: str, description: str) -> Any:
    import yaml

    try:
        # BaseLoader does not convert scalars: a class named "no" must not become False.
        return json.loads(text) if suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as cause:
        reason = " ".join(str(cause).split())
        raise Error(f"{description} is not valid {suffix[1:].upper()}: {reason}.") from cause


def _parse_text_labels(text: str) -> Any:
    lines = [line.strip() for line in text.splitlines() if line.strip().strip(",;")]
    if len(lines) == 1 and len(fields := re.split(r"[,;\t]", lines[0].rstrip(",;"))) > 1:
        is_one_numbered_name = len(fields) == 2 and fields[0].strip() in ("0", "1")
        if not is_one_numbered_name or fields[1].strip().isdecimal():
            return _parse_numbered_names([field.strip() for field in fields]) or fields
    lines = [lines[0].rstrip(",;")] if len(lines) == 1 else lines
    rows = [line for line in lines if not line.startswith(("#", "sep=", "```"))]
    has_header = len(rows) > 1 and _HEADER_LINE.fullmatch(rows[0])
    return _parse_numbered_names(rows[1:] if has_header else rows) or lines


def _parse_numbered_names(lines: list[str]) -> list[str] | None:
    """Return the names in id order, or None if the lines are not numbered from 0 or 1.

    Ids from 0 are class ids, so a gap stays one. Ids from 1 are category ids, as in COCO JSON.
    """
    for pattern in _NUMBERED_LINES:
        matches = filter(None, (pattern.fullmatch(line.rstrip(",;")) for line in lines))
        names = {int(match["id"]): match["name"].strip("\"' ") for match in matches}
        if len(names) != len(lines) or min(names, default=2) > 1:
            continue
        if min(names) == 0 and len(names) == max(names) + 1:
            return [names[index] for index in range(len(names))]
        # In "1 euro" and "2 euro", the number is part of the name.
        if 2 * len(set(names.values())) > len(names):
            ids = range(max(names) + 1) if min(names) == 0 else sorted(names)
            return [names.get(index, "N/A") for index in ids]
    return None


def _extract_names(content: Any, description: str) -> tuple[str, ...]:
    if isinstance(content, Mapping):
        sections = {str(key).strip().lower(): value for key, value in content.items()}
        name_lists = (
            sections[key] for key in NAME_KEYS if isinstance(sections.get(key), list | dict)
        )
        content = next(name_lists, content)
    if isinstance(content, list) and content and all(isinstance(item, dict) for item in content):
        content = {entry.get("id"): entry.get("name") for entry in content}
        if all(str(key).isdecimal() for key in content):  # COCO's ids have gaps.
            content = [content[key] for key in sorted(content, key=int)]
    if isinstance(content, Mapping):
        if not all(str(key).strip().isdecimal() for key in content):
            content = {
                class_id: name
                for name, class_id in content.items()
                if isinstance(class_id, int | str)
            }
        by_id = {int(key): name for key, name in content.items() if str(key).strip().isdecimal()}
        first_id = min(by_id, default=0)
        if first_id > 1 or sorted(by_id) != list(range(first_id, first_id + len(content))):
            raise Error(
                f"{description} has missing or invalid class ids; expected consecutive ids "
                "from 0 or 1, or a list under 'names'."
            )
        content = [by_id[key] for key in sorted(by_id)]
    if not isinstance(content, list | tuple) or not content:
        raise Error(f"{description} has no class names. List them in order, or under 'names'.")
    for index, name in enumerate(content):
        if not isinstance(name, str | int) or not str(name).strip():
            raise Error(f"{description} has {name!r} for class {index}; expected a non-empty name.")
    return tuple(str(name).strip() for name in content)
