"""Renames tensors in ONNX nodes."""

from collections.abc import Iterable, Mapping

import onnx


def rename_tensors(nodes: Iterable[onnx.NodeProto], new_names: Mapping[str, str]) -> None:
    """Rename the inputs and outputs of `nodes` in place. Nested subgraphs are not visited."""
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
