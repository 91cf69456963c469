"""Converts between JSON and frozen dataclasses. Errors name the invalid field."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
import types
import typing
from pathlib import Path
from typing import Any

from boxwright.core.errors import Error, validate_choice
from boxwright.core.files import read_text

_get_type_hints = functools.cache(typing.get_type_hints)
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}
# A JSON string cannot contain a raw newline, so this never matches inside one.
_MULTILINE_NUMBER_LIST = re.compile(r"\[\n[-+\deEnul.,\s]*\]")


def format_json(content: dict[str, Any]) -> str:
    """Return indented JSON, with each list of numbers on one line."""
    text = json.dumps(content, indent=2, ensure_ascii=False)
    return _MULTILINE_NUMBER_LIST.sub(lambda match: json.dumps(json.loads(match[0])), text)


def read_json_object(path: Path, description: str) -> dict[str, Any]:
    return parse_json_object(read_text(path, description), f"The {description} {path}")


def parse_json_object(text: str, description: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise Error(f"{description} is not valid JSON: {cause}.") from cause
    if not isinstance(content, dict):
        raise Error(f"{description} contains a {type(content).__name__}; expected one JSON object.")
    return content


def validate_version(version: Any, latest_version: int, description: str) -> None:
    if type(version) is not int or version < 1:
        raise Error(
            f"{description} has version {version!r}; expected an integer, 1 to {latest_version}."
        )
    if version > latest_version:
        raise Error(
            f"{description} has format version {version}, but this Boxwright reads up to version "
            f"{latest_version}. Upgrade Boxwright."
        )


def deserialize_value(annotation: Any, value: Any, field_path: str) -> Any:
    """Convert the JSON `value` to the type `annotation`. Errors name `field_path`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else deserialize_value(arguments[0], value, field_path)
    if origin is typing.Literal:
        return validate_choice(
            field_path, value.lower() if isinstance(value, str) else value, arguments
        )
    if origin is tuple:
        is_variadic = arguments[-1] is Ellipsis
        if not isinstance(value, list | tuple) or not (is_variadic or len(value) == len(arguments)):
            length = "" if is_variadic else f" of {len(arguments)}"
            raise Error(f"{field_path} is {value!r}; expected a list{length}.")
        return tuple(
            deserialize_value(
                arguments[0 if is_variadic else index], item, f"{field_path}[{index}]"
            )
            for index, item in enumerate(value)
        )
    if annotation in _TYPE_DESCRIPTIONS:
        if annotation is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if annotation is float and type(value) is int:
            value = float(value)
        if type(value) is not annotation or (annotation is float and not math.isfinite(value)):
            raise Error(f"{field_path} is {value!r}; expected {_TYPE_DESCRIPTIONS[annotation]}.")
        return value
    if not isinstance(value, dict):
        raise Error(f"{field_path} is {value!r}; expected an object.")
    if origin is dict:
        return {
            key: deserialize_value(arguments[1], item, f"{field_path}.{key}")
            for key, item in value.items()
        }
    return _deserialize_dataclass(annotation, value, field_path)


def _deserialize_dataclass(annotation: Any, value: dict[str, Any], field_path: str) -> Any:
    hints = _get_type_hints(annotation)
    for key in value:
        validate_choice(f"A field of {field_path}", key, hints)
    for field in dataclasses.fields(annotation):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if is_required and field.name not in value:
            raise Error(f"{field_path} is missing the required field {field.name!r}.")
    return annotation(
        **{
            key: deserialize_value(hints[key], item, f"{field_path}.{key}")
            for key, item in value.items()
        }
    )
