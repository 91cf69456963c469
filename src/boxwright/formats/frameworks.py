"""The formats of other frameworks, which load as graphs."""

from __future__ import annotations

from pathlib import Path

from boxwright.backends.litert import EDGE_TPU_FORMAT, TFLITE_FORMAT
from boxwright.formats.base import ModelFormat
from boxwright.formats.paddle import PADDLE
from boxwright.formats.tensorflow import TENSORFLOW
from boxwright.formats.tflite import edge_tpu, metadata, reader
from boxwright.graph.base import Graph


def _is_tflite(path: Path) -> bool:
    if path.suffix.lower() == ".tflite":
        return True
    with path.open("rb") as stream:
        return stream.read(8)[4:] == reader.FILE_IDENTIFIER


def _is_edge_tpu_model(path: Path) -> bool:
    if not _is_tflite(path):
        return False
    with reader.report_malformed_file(path):
        return "edgetpu-custom-op" in reader.read_operator_names(reader.read_content(path))


def _load_tflite(path: Path) -> Graph:
    from boxwright.formats.tflite.convert import load_tflite_graph  # Slow to import.

    return load_tflite_graph(path)


EDGE_TPU = ModelFormat(
    EDGE_TPU_FORMAT,
    _is_edge_tpu_model,
    default_device="edgetpu",
    read_spec_fields=edge_tpu.read_edge_tpu_fields,
)
TFLITE = ModelFormat(
    TFLITE_FORMAT,
    _is_tflite,
    _load_tflite,
    converts_to="ONNX",
    read_spec_fields=metadata.read_spec_fields,
)
FRAMEWORK_FORMATS: tuple[ModelFormat, ...] = (EDGE_TPU, TFLITE, TENSORFLOW, PADDLE)
