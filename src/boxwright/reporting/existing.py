"""Reads the result file that is already at an output path."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from boxwright.core.files import has_content, read_prefix
from boxwright.core.provenance import has_json_records, is_foreign_json
from boxwright.reporting.appending import COCO_HEADER
from boxwright.reporting.run_state import get_source_key

TABLE_COLUMNS = "source frame time width height x1 y1 x2 y2 score class_id label".split()
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_JSONL_SIGNATURE = rb'\{"source": ".*", "frame": \d+, "time": [^,]+, "width": '


def is_foreign_file(path: Path) -> bool:
    """Whether `path` holds data that Boxwright did not write, or that another tool saved again."""
    if not has_content(path):
        return False
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return not read_prefix(path).startswith(",".join(TABLE_COLUMNS).encode())
    if suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        try:
            with path.open("rb") as stream:
                return ParquetFile(stream).schema_arrow.names[: len(TABLE_COLUMNS)] != TABLE_COLUMNS
        except (OSError, ValueError):
            return True
    signature = re.escape(COCO_HEADER.encode()) if suffix == ".json" else _JSONL_SIGNATURE
    return is_foreign_json(path, signature)


def read_last_frame_indices(path: Path) -> dict[str, int] | None:
    """Return the last frame index by source key, or None if `path` cannot be parsed."""
    try:
        return {
            get_source_key(name): index for name, index in dict(_read_frame_indices(path)).items()
        }
    except (OSError, ValueError, KeyError, TypeError, csv.Error):
        return None


def _read_frame_indices(path: Path) -> Iterator[tuple[str, int]]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        with path.open("rb") as binary_stream:
            for batch in ParquetFile(binary_stream).iter_batches(columns=["source", "frame"]):
                yield from zip(batch["source"].to_pylist(), batch["frame"].to_pylist(), strict=True)
        return
    if suffix != ".csv" and not has_json_records(path):
        return
    with path.open(encoding="utf-8", newline="") as stream:
        if suffix == ".csv":
            for row in csv.DictReader(stream):
                index, name = int(row["frame"]), row["source"]
                is_escaped = name[:1] == "'" and name[1:].startswith(FORMULA_PREFIXES)
                yield name[is_escaped:], index
        elif suffix == ".json":
            # Images have a line each, so the annotations need not be loaded.
            for line in stream:
                if line.startswith('{"id"'):
                    image = json.loads(line.rstrip().removesuffix(","))
                    yield image["file_name"], int(image.get("frame", 0))
                elif line.startswith("]"):
                    return
                elif line.strip() and line not in COCO_HEADER:
                    raise ValueError(line)
        else:
            yield from ((row["source"], int(row["frame"])) for row in map(json.loads, stream))
