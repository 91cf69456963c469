"""Heads with anchors: Darknet's YOLOv3 and v4, YOLOv5 and YOLOv7.

Their raw feature maps have the same layout, so the body's blocks distinguish them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from boxwright.analysis.families.family import Family, HeadTraits
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.head import Anchors
from boxwright.graph import structure
from boxwright.graph.base import Graph, Node

_STANDARD_ANCHORS: dict[int, Anchors] = {
    8: ((10, 13), (16, 30), (33, 23)),
    16: ((30, 61), (62, 45), (59, 119)),
    32: ((116, 90), (156, 198), (373, 326)),
}
_V4_V7_ANCHORS: dict[int, Anchors] = {
    8: ((12, 16), (19, 36), (40, 28)),
    16: ((36, 75), (76, 55), (72, 146)),
    32: ((142, 110), (192, 243), (459, 401)),
}
_P6_ANCHORS: dict[int, Anchors] = {
    8: ((19, 27), (44, 40), (38, 94)),
    16: ((96, 68), (86, 152), (180, 137)),
    32: ((140, 301), (303, 264), (238, 542)),
    64: ((436, 615), (739, 380), (925, 792)),
}
_TINY_ANCHORS: dict[int, Anchors] = {
    16: ((10, 14), (23, 27), (37, 58)),
    32: ((81, 82), (135, 169), (344, 319)),
}
_V4_TINY_ANCHORS: dict[int, Anchors] = {**_TINY_ANCHORS, 16: ((23, 27), (37, 58), (81, 82))}
_FACE_ANCHORS: dict[int, Anchors] = {
    8: ((4, 5), (8, 10), (13, 16)),
    16: ((23, 29), (43, 55), (73, 105)),
    32: ((146, 217), (231, 300), (335, 433)),
}
_FASTEST_ANCHORS: dict[int, Anchors] = {
    16: ((12, 18), (37, 49), (52, 132)),
    32: ((115, 73), (119, 199), (242, 238)),
}
PUBLISHED_ANCHORS = (
    _STANDARD_ANCHORS,
    _V4_V7_ANCHORS,
    _P6_ANCHORS,
    _TINY_ANCHORS,
    _V4_TINY_ANCHORS,
    _FACE_ANCHORS,
    _FASTEST_ANCHORS,
)
_DARKNET_INPUT = {"fit": "stretch", "pad": 128.0}  # Darknet letterboxes only with letter_box=1.


def match_anchored(traits: HeadTraits) -> Family | None:
    probe_result, strides, candidate = traits.probe_result, traits.strides, traits.match.candidate
    graph, coding = probe_result.graph, traits.coding
    if not _has_anchors(traits):
        return None
    body_nodes = [
        node
        for node in graph.find_upstream_nodes(probe_result.feature_maps)
        if graph.get_activation_inputs(node)
    ]
    ops = traits.ops
    has_leaky_relu, has_mish = bool(ops & {"LeakyRelu", "PRelu"}), bool(ops & {"Mish", "Softplus"})
    has_silu = bool(ops & {"Sigmoid", "Swish", "HardSwish", "HardSigmoid"})
    has_residual = any(
        node.op == "Add" and len(graph.get_activation_inputs(node)) == 2 for node in body_nodes
    )
    has_elan = not has_residual and sum(_is_elan_concat(graph, node) for node in body_nodes) > 1
    is_tiny = sorted(strides) == [16, 32]

    has_darknet_body = (has_leaky_relu or has_mish) and not (
        has_silu or has_elan or _has_v5_stem(probe_result)
    )
    if coding == "sigmoid_exp" or (coding is None and has_darknet_body):
        family = Family("YOLOv3 (Darknet)", "sigmoid_exp", _DARKNET_INPUT, _STANDARD_ANCHORS)
        if is_tiny and ops & {"Split", "Slice"}:
            gains = dict.fromkeys(strides, 1.05)
            family = replace(
                family, name="YOLOv4-tiny (Darknet)", anchors=_V4_TINY_ANCHORS, center_gains=gains
            )
        elif is_tiny and has_residual:  # Inverted residuals. The tiny YOLOs have no shortcuts.
            family = replace(family, name="Yolo-Fastest (Darknet)", anchors=_FASTEST_ANCHORS)
        elif is_tiny:
            family = replace(family, name="YOLOv3-tiny (Darknet)", anchors=_TINY_ANCHORS)
        elif has_mish:
            gains = {8: 1.2, 16: 1.1, 32: 1.05}
            family = replace(
                family, name="YOLOv4 (Darknet)", anchors=_V4_V7_ANCHORS, center_gains=gains
            )
    else:
        anchors = (
            _TINY_ANCHORS
            if is_tiny
            else _V4_V7_ANCHORS
            if has_elan and has_silu
            else _STANDARD_ANCHORS
        )
        anchors = _P6_ANCHORS if 64 in strides else anchors
        family = Family("YOLOv7" if has_elan else "YOLOv5", "sigmoid_square", anchors=anchors)
    if (keypoints := candidate.views.keypoints) and keypoints.start < candidate.views.scores.start:
        family = replace(
            family, name="YOLOv5-face", anchors=_FACE_ANCHORS, keypoints={"by_anchor": True}
        )
    elif keypoints:
        family = replace(family, keypoints={"gain": 2.0, "offset": -0.5})
    return replace(
        family,
        anchors={stride: _scale_nearest_anchors(family.anchors, stride) for stride in strides},
    )


def _has_anchors(traits: HeadTraits) -> bool:
    candidate, probed_coding = traits.match.candidate, traits.match.box_fit.coding
    if probed_coding:
        return probed_coding in ("sigmoid_exp", "sigmoid_square")
    if candidate.anchor_count > 1:
        return True
    if not candidate.views.objectness or candidate.bin_count > 1:
        return False
    # A raw head with one box per cell is YOLOX's, unless the user's options contradict that.
    if traits.coding:
        return traits.coding != "offset_exp"
    return bool(traits.hints.anchors)


def _scale_nearest_anchors(anchors: Mapping[int, Anchors], stride: int) -> Anchors:
    """A stride with no published anchors takes those of the nearest stride, scaled."""
    nearest_stride = min(anchors, key=lambda other: abs(other - stride))
    return tuple(
        (w * stride / nearest_stride, h * stride / nearest_stride)
        for w, h in anchors[nearest_stride]
    )


def _is_elan_concat(graph: Graph, node: Node) -> bool:
    """Detects YOLOv7's ELAN block. SPP and a Focus stem also concatenate four tensors."""
    producer_ops = {graph.producer[name].op for name in node.inputs if name in graph.producer}
    return node.op == "Concat" and len(node.inputs) >= 4 and not producer_ops & {"MaxPool", "Slice"}


def _has_v5_stem(probe_result: ProbeResult) -> bool:
    """A Focus layer, or the 6x6 convolution that replaced it."""
    stem = structure.find_first_convolution(probe_result.graph)
    if stem is None:
        return False
    weights = probe_result.graph.get_stored_value(stem.inputs[1])
    shape = probe_result.shapes.get(stem.inputs[1], ()) if weights is None else weights.shape
    return shape[1:2] == (12,) or shape[2:] == (6, 6)
