"""Reads the labels and the normalization that a TFLite file carries."""

from __future__ import annotations

import ast
import io
import json
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from boxwright.formats.tflite.flatbuffer import Table
from boxwright.formats.tflite.reader import read_buffer, read_content, report_malformed_file

_METADATA_NAME = "TFLITE_METADATA"
_NORMALIZATION_OPTIONS = 1
_LABEL_FILE_TYPES = (2, 3)  # TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS.
_MAX_ATTACHMENT_BYTES = 4_000_000


def _find_subgraph_metadata(content: bytes) -> Table:
    root = Table.read_root(content)
    for entry in root.get_tables(6):
        if entry.get_string(0) == _METADATA_NAME:
            buffer = read_buffer(root.get_tables(4)[entry.get_scalar(1, "I")], content)
            for subgraph in Table.read_root(buffer.tobytes()).get_tables(3):
                return subgraph
    return Table(content, None)


def read_spec_fields(path: Path) -> dict[str, Any]:
    """Return the input's NormalizationOptions as a partial Spec."""
    content = read_content(path)
    with report_malformed_file(path):
        inputs = _find_subgraph_metadata(content).get_tables(2)
        for unit in inputs[0].get_tables(4) if inputs else ():
            if unit.get_scalar(0, "B") == _NORMALIZATION_OPTIONS:
                mean, std = (unit.get_table(1).get_array(i, "float32").tolist() for i in (0, 1))
                divisor = 1 if max(std) < 2 else 255
                mean, std = (
                    [round(value / divisor, 7) for value in values] * (3 // len(values))
                    for values in (mean, std)
                )
                return {"input": {"divisor": divisor, "mean": mean, "std": std}}
    return {}


def _read_attachments(content: bytes) -> dict[str, str]:
    """Associated files are in a ZIP archive that follows the FlatBuffer."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {
                entry.filename: archive.read(entry).decode("utf-8-sig", "replace")
                for entry in archive.infolist()[:64]
                if entry.file_size <= _MAX_ATTACHMENT_BYTES
            }
    except (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError):
        return {}


def read_graph_metadata(content: bytes, class_count: int | None = None) -> dict[str, str]:
    """Return entries like those of an ONNX export, such as `names` and `kpt_shape`.

    A label file with one line more than `class_count` starts with the background.
    """
    attachments = _read_attachments(content)
    for text in attachments.values():  # Ultralytics attaches a Python or a JSON dictionary.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(entries := parse(text), dict) and "names" in entries:
                    return {str(key): str(value) for key, value in entries.items()}
    for output in _find_subgraph_metadata(content).get_tables(3):
        for file in output.get_tables(6):
            text = attachments.get(file.get_string(0), "")
            if text and file.get_scalar(2, "b") in _LABEL_FILE_TYPES:
                names = [line.strip() or "N/A" for line in text.rstrip().splitlines()]
                return {"names": repr(names[len(names) - 1 == class_count :])}
    return {}
