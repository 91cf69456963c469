"""OpenVINO IR: an .xml with a <net> root, and its weights in a .bin."""

from __future__ import annotations

import re
from pathlib import Path

from boxwright.formats.base import ModelFormat
from boxwright.graph.base import Graph

_ROOT_ELEMENT = re.compile(rb"<net[\s/>]")


def _is_ir(path: Path) -> bool:
    if path.suffix.lower() != ".xml":
        return False
    with path.open("rb") as stream:
        return _ROOT_ELEMENT.search(stream.read(4096)) is not None


def _load_graph(path: Path) -> Graph:
    from boxwright.graph.ir_graph import IrGraph  # Slow to import.

    return IrGraph(path)


OPENVINO_IR = ModelFormat("OpenVINO IR", _is_ir, _load_graph)
