"""Selects the main head of a model that was exported with its auxiliary heads."""

from __future__ import annotations

from boxwright.analysis.probe_result import ProbeResult
from boxwright.graph.base import CONVOLUTION_OPS, Graph, Node


def find_main_head_maps(probe_result: ProbeResult) -> tuple[list[str], bool]:
    """Returns the main head's feature maps, and whether the structure identified them.

    YOLOv9's auxiliary branch reads the image through a second stem, on which the main head does
    not depend. Without that difference the last head is taken, as YOLOv9 lists the main one last.
    The list is empty if there is only one head.
    """
    graph, feature_maps = probe_result.graph, probe_result.feature_maps
    stems = _find_stems(graph)
    stem_counts = {
        name: len(stems.intersection(graph.find_upstream_nodes([name]))) for name in feature_maps
    }
    if len(set(stem_counts.values())) > 1:
        min_count = min(stem_counts.values())
        return [name for name, count in stem_counts.items() if count == min_count], True

    maps_by_shape: dict[tuple[int | None, ...], list[list[str]]] = {}
    for port in graph.outputs:
        nodes = graph.find_upstream_nodes([port.name], feature_maps.__contains__)
        inputs = {name for node in nodes if node.op != "Shape" for name in node.inputs}
        names = [name for name in feature_maps if name in inputs]
        maps_by_shape.setdefault(port.shape, []).append(names)
    for *other_heads, last_head in maps_by_shape.values():
        shapes = sorted(feature_maps[name].shape for name in last_head)
        grids = {shape[2:] for shape in shapes}
        is_repeated = any(
            set(head).isdisjoint(last_head)
            and sorted(feature_maps[name].shape for name in head) == shapes
            for head in other_heads
        )
        if is_repeated and grids == {value.shape[2:] for value in feature_maps.values()}:
            return last_head, False
    return [], False


def _find_stems(graph: Graph) -> set[Node]:
    """Returns the convolutions that have no convolution before them."""
    convolutions = [
        node
        for node in graph.nodes
        if node.op in CONVOLUTION_OPS and graph.get_activation_inputs(node)
    ]
    convolved = graph.find_downstream_tensors(node.outputs[0] for node in convolutions)
    return {node for node in convolutions if node.inputs[0] not in convolved}
