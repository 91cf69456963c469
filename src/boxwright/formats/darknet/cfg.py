"""Parses the text of a Darknet .cfg into sections, whose options are validated as they are read."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from boxwright.core.errors import Error, summarize_exception

MAX_CFG_BYTES = 1_000_000
MAX_LAYER_COUNT = 2_000
_MAX_INTEGER = 2**20
_MAX_QUOTED_LENGTH = 60
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII)
_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}


@dataclass
class Section:
    """`options` maps each key to its value and line number."""

    path: Path
    kind: str
    line_number: int
    options: dict[str, tuple[str, int]] = field(default_factory=dict)

    def create_error(self, message: str, key: str = "") -> Error:
        line_number = self.options[key][1] if key in self.options else self.line_number
        return Error(f"{self.path}, line {line_number}: [{self.kind}] {message}.")

    def create_value_error(self, key: str, expected: str) -> Error:
        if key not in self.options:
            return self.create_error(f"has no {key}; expected {expected}")
        value = self.options[key][0][:_MAX_QUOTED_LENGTH]
        return self.create_error(f"{key} is {value!r}; expected {expected}", key)

    def get_choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self.options[key][0] if key in self.options else default
        if value not in choices:
            raise self.create_value_error(key, f"one of: {', '.join(choices)}")
        return value

    def get_numbers(self, key: str, expected: str) -> list[float]:
        tokens = self.options.get(key, ("", 0))[0].rstrip(",").split(",")
        if not all(_NUMBER.fullmatch(token) and math.isfinite(float(token)) for token in tokens):
            raise self.create_value_error(key, expected)
        return [float(token) for token in tokens]

    def get_integers(self, key: str, minimum: int, maximum: int) -> list[int]:
        expected = f"integers from {minimum:,} to {maximum:,}, separated by commas"
        values = self.get_numbers(key, expected)
        if not all(value.is_integer() and minimum <= value <= maximum for value in values):
            raise self.create_value_error(key, expected)
        return [int(value) for value in values]

    def get_integer(
        self, key: str, default: int | None, minimum: int = 1, maximum: int = _MAX_INTEGER
    ) -> int:
        """The option is required if `default` is None."""
        if key not in self.options and default is not None:
            return default
        expected = f"an integer from {minimum:,} to {maximum:,}"
        value, *others = self.get_numbers(key, expected)
        if others or not (value.is_integer() and minimum <= value <= maximum):
            raise self.create_value_error(key, expected)
        return int(value)

    def get_flag(self, key: str) -> bool:
        return bool(self.get_integer(key, 0, minimum=0))

    def get_scale(self, key: str) -> float:
        if key not in self.options:
            return 1.0
        expected = f"a positive number up to {_MAX_INTEGER:,}"
        value, *others = self.get_numbers(key, expected)
        if others or not 0 < value <= _MAX_INTEGER:
            raise self.create_value_error(key, expected)
        return value


def read_sections(path: Path) -> list[Section]:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_CFG_BYTES + 1)
    except OSError as cause:
        raise Error(f"Cannot read the Darknet cfg {path}: {summarize_exception(cause)}.") from cause
    if len(content) > MAX_CFG_BYTES:
        raise Error(f"{path} exceeds the limit of 1 MB for a Darknet cfg. Check its path.")
    # Only comments contain non-ASCII text, in any encoding.
    return parse_sections(content.decode("utf-8-sig", errors="replace"), path)


def parse_sections(text: str, path: Path) -> list[Section]:
    """Return [net], then one section per layer. `path` is for error messages."""
    sections: list[Section] = []
    for line_number, raw_line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = "".join(re.split("[#;]", raw_line, maxsplit=1)[0].split()).lower()
        key, separator, value = line.partition("=")
        if header := re.fullmatch(r"\[(\w{1,40})\]", line):
            sections.append(Section(path, _ALIASES.get(header[1], header[1]), line_number))
        elif sections and separator and re.fullmatch(r"\w+", key, re.ASCII):
            sections[-1].options.setdefault(key, (value, line_number))  # Darknet reads the first.
        elif line:
            expected = "[section] or key=value" if sections else "[net], in UTF-8 text"
            raise Error(
                f"{path}, line {line_number} is {raw_line.strip()[:_MAX_QUOTED_LENGTH]!r}; "
                f"expected {expected}. The file is damaged, or is not a Darknet cfg."
            )
        if len(sections) > MAX_LAYER_COUNT + 1:
            raise Error(f"{path} exceeds the limit of {MAX_LAYER_COUNT:,} layers.")
    if not sections or sections[0].kind != "net":
        raise Error(f"{path} does not start with [net], so it is not a Darknet cfg.")
    return sections
