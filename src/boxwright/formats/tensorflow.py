"""TensorFlow: a frozen graph, or a SavedModel, which is named by its saved_model.pb."""

from __future__ import annotations

from pathlib import Path

from boxwright.formats.base import ModelFormat
from boxwright.formats.openvino_ir import OPENVINO_IR
from boxwright.graph.base import Graph

_SAVED_MODEL = "saved_model.pb"
_REMEDY = "Download it again, or convert it to TFLite or, with tf2onnx, to ONNX."


def _list_variables(path: Path) -> list[Path]:
    return sorted(path.parent.glob("variables/variables.*")) if path.name == _SAVED_MODEL else []


def _load_graph(path: Path) -> Graph:
    from boxwright.graph.imported_graph import ImportedGraph  # Slow to import.

    source = path.parent if path.name == _SAVED_MODEL else path
    return ImportedGraph("tf", source, [path, *_list_variables(path)], _REMEDY)


TENSORFLOW = ModelFormat(
    "TensorFlow",
    lambda path: path.suffix.lower() == ".pb",
    _load_graph,
    _list_variables,
    converts_to=OPENVINO_IR.name,
)
