"""ONNX, which is assumed for any file that no other format matches."""

from __future__ import annotations

from pathlib import Path

from boxwright.formats.base import ModelFormat
from boxwright.graph.base import Graph


def _load_graph(path: Path) -> Graph:
    from boxwright.graph.onnx_graph import OnnxGraph  # Slow to import.

    return OnnxGraph(path)


ONNX = ModelFormat("ONNX", lambda _: True, _load_graph)
