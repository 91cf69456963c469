"""NanoDet, PicoDet and RTMDet, which predict distances and take normalized pixels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.analysis.families.family import IMAGENET, IMAGENET_BGR, Family, HeadTraits
from boxwright.analysis.probe_result import ProbeResult
from boxwright.graph import structure
from boxwright.graph.base import CONVOLUTION_OPS, Node

_HARD_ACTIVATIONS = {"HardSigmoid", "HardSwish", "Clip"}
_LEAKY_ACTIVATIONS = {"LeakyRelu", "PRelu"}
_PUBLISHED_BIN_COUNT = 8
_YOLO_BIN_COUNTS = (16, 17)
# Three trained NanoDets give 0.1 to 0.5 for the right pixel range, and 5 to 31 for 0 to 255.
_MAX_STEM_RMS = 1.6


def match_picodet(traits: HeadTraits) -> Family | None:
    """Its head has hard swish. NanoDet's has leaky ReLU, even on a hard-swish backbone."""
    candidate = traits.match.candidate
    has_picodet_body = traits.ops & _HARD_ACTIVATIONS and (
        traits.ops & {"GlobalAveragePool", "ReduceMean", "HardSwish"}
    )
    if not (traits.has_binned_distances and has_picodet_body) or traits.probed_cell_center == 0:
        return None
    if traits.head_ops & _LEAKY_ACTIVATIONS:
        return None
    if candidate.bin_count != _PUBLISHED_BIN_COUNT and not traits.head_ops & _HARD_ACTIVATIONS:
        return None
    if candidate.bin_count in _YOLO_BIN_COUNTS and not (
        _has_scores_first(traits) or candidate.views.objectness
    ):
        return None  # A YOLO whose SiLU was replaced by hard swish.
    return Family("PicoDet", "distances", {**IMAGENET, "fit": "stretch"})


def match_nanodet(traits: HeadTraits) -> Family | None:
    """One convolution outputs scores and then distances.

    NanoDet-Plus measures them from the cell's corner, and has ghost modules in its neck.
    """
    if not (traits.has_binned_distances and _has_scores_first(traits)):
        return None
    if "Sigmoid" in traits.head_ops and traits.match.candidate.bin_count in _YOLO_BIN_COUNTS:
        return None  # A YOLO whose convolutions were merged.
    is_uncertain = False
    if traits.probed_cell_center is not None:
        is_plus = traits.probed_cell_center == 0
    elif _has_ghost_module(traits):
        is_plus = True
    else:  # Only NanoDet-Plus is published with a fourth level.
        is_plus = len(traits.strides) > 3
        is_uncertain = is_plus or not traits.head_ops & _LEAKY_ACTIVATIONS
    defaults: dict[str, Any] = dict(IMAGENET_BGR)
    if _is_overdriven(traits.probe_result):
        defaults["divisor"] = 255.0
    family = Family("NanoDet", "distances", {**defaults, "pad": 0.0}, is_uncertain=is_uncertain)
    if is_plus:
        defaults["fit"] = "stretch"
        return replace(family, name="NanoDet-Plus", input_defaults=defaults, cell_centre=0)
    return family


def _is_overdriven(probe_result: ProbeResult) -> bool:
    """Whether the first layer's output shows that pixels from 0 to 255 are too large.

    NanoDet-Plus's weight decay leaves that layer as weak as other families' that take 0 to 255.
    """
    graph, input_spec = probe_result.graph, probe_result.input_spec
    stem = structure.find_first_convolution(graph)
    if stem is None or input_spec.divisor != 1 or input_spec.dtype == "uint8":
        return False
    name = structure.find_affine_output(graph, stem)
    output = ProbeResult(graph, input_spec, [name]).feature_maps[name]
    return bool(np.sqrt(np.square(output, dtype=np.float32).mean()) > _MAX_STEM_RMS)


def _has_scores_first(traits: HeadTraits) -> bool:
    candidate = traits.match.candidate
    return candidate.is_single_map and candidate.views.scores.start < candidate.views.box.start


def _has_ghost_module(traits: HeadTraits) -> bool:
    """Whether a tensor is concatenated with one convolution of itself."""
    graph = traits.probe_result.graph

    def find_convolution(tensor: str) -> Node | None:
        node = graph.producer.get(tensor)
        while node and node.op not in (*CONVOLUTION_OPS, "Concat", "Split", "Slice"):
            node = next(map(graph.producer.get, graph.get_activation_inputs(node)), None)
        return node if node and node.op in CONVOLUTION_OPS else None

    for node in graph.nodes:
        if node.op == "Concat" and len(inputs := graph.get_activation_inputs(node)) == 2:
            first, second = map(find_convolution, inputs)
            if first and second and find_convolution(second.inputs[0]) is first:
                return True
    return False


def match_rtmdet(traits: HeadTraits) -> Family | None:
    """Its blocks have SiLU, and channel attention with a hard sigmoid."""
    has_rtmdet_body = traits.probed_cell_center is None and {"Sigmoid", "HardSigmoid"} <= traits.ops
    if traits.has_distances(1) and (traits.probed_cell_center == 0 or has_rtmdet_body):
        return Family("RTMDet", "distances", {**IMAGENET_BGR, "fit": "top_left"}, cell_centre=0)
    return None
