"""A TensorRT engine file: a 4-byte little-endian length, that much JSON, and then the plan.

Ultralytics writes the same container. Other tools write the plan alone.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from boxwright.core import records
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.fused import METADATA_KEY
from boxwright.core.spec import Spec
from boxwright.formats.base import ModelFormat

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
FORMAT_VERSION = 1
_LENGTH_BYTES = 4


class EngineHeader(NamedTuple):
    """`metadata` is empty for a bare plan."""

    metadata: dict[str, Any]
    plan_offset: int

    @property
    def own_fields(self) -> dict[str, Any]:
        """What `pack_engine` wrote. Empty for another tool's engine."""
        fields = self.metadata.get(METADATA_KEY)
        return fields if isinstance(fields, dict) else {}


def is_engine_file(path: Path) -> bool:
    return path.suffix.lower() in ENGINE_SUFFIXES


TENSORRT_ENGINE = ModelFormat("a TensorRT engine", is_engine_file, default_device="tensorrt")


def read_engine_header(path: Path) -> EngineHeader:
    try:
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            # A bare plan starts with a magic number, which reads as a length of about 2 GB.
            if length > path.stat().st_size or stream.peek(1)[:1] != b"{":
                return EngineHeader({}, 0)
            text = stream.read(length).decode(errors="replace")
    except OSError as cause:
        raise Error(f"Cannot read the engine {path}: {summarize_exception(cause)}.") from cause
    metadata = records.parse_json_object(text, f"The header of {path}")
    header = EngineHeader(metadata, _LENGTH_BYTES + length)
    if header.own_fields:
        records.validate_version(header.own_fields.get("version"), FORMAT_VERSION, str(path))
    return header


def pack_engine(plan: bytes, spec: Spec, library: str, built_by: str) -> list[bytes]:
    """`library` is the module that can load `plan`. `built_by` names its version and GPU."""
    fields = {"version": FORMAT_VERSION, "library": library, "built_by": built_by}
    header = json.dumps({METADATA_KEY: fields | {"spec": spec.to_dict()}}).encode()
    return [len(header).to_bytes(_LENGTH_BYTES, "little"), header, plan]
