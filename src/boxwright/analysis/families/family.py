"""A model family's conventions, and the head traits that its matcher examines."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from boxwright.analysis.hints import Hints
from boxwright.analysis.layout_checks import LayoutMatch
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.head import Anchors, Coding
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Origin
from boxwright.graph import structure
from boxwright.graph.base import CONVOLUTION_OPS

UNPADDED = {"fit": "unpadded", "size": (1333, 800)}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGENET_BGR = {"channels": "bgr", **{name: rgb[::-1] for name, rgb in IMAGENET.items()}}


def create_normalization(mean: float, std: float) -> dict[str, Any]:
    """Returns the InputSpec fields for (pixel - mean) / std, with pixels from 0 to 255."""
    return {"mean": (round(mean / 255, 7),) * 3, "std": (round(std / 255, 7),) * 3}


@dataclass(frozen=True)
class Family:
    """The defaults that apply wherever the graph does not contradict them.

    `input_defaults` holds InputSpec fields, and `keypoints` those of Keypoints. `anchors` and
    `center_gains` are keyed by stride. `normalized_defaults` replaces `input_defaults` for weights
    that were trained on normalized pixels, in a family that otherwise takes 0 to 255.
    `is_uncertain` means that the head only resembles the family's, so its conventions are a guess.
    """

    name: str
    coding: Coding | None = None
    input_defaults: Mapping[str, Any] = field(default_factory=dict)
    anchors: Mapping[int, Anchors] = field(default_factory=dict)
    center_gains: Mapping[int, float] = field(default_factory=dict)
    cell_centre: float = 0.5
    keypoints: Mapping[str, Any] = field(default_factory=dict)
    angle_is_logit: bool = False
    root_scores: bool = False
    normalized_defaults: Mapping[str, Any] | None = None
    is_uncertain: bool = False

    def is_normalized_variant(self, probe_result: ProbeResult) -> bool:
        """Whether the weights select `normalized_defaults`. A scale in the graph rules it out."""
        preprocessing = probe_result.preprocessing
        is_rescaled = preprocessing is not None and abs(preprocessing.gain - 1) > 0.01
        return (
            bool(self.normalized_defaults)
            and probe_result.input_spec.divisor != 1
            and not is_rescaled
        )

    def get_origins(self, probe_result: ProbeResult) -> dict[str, Origin]:
        """Marks the variant as assumed if the weights contradict the family's pixel scale."""
        has_no_mean = not (probe_result.preprocessing and probe_result.preprocessing.subtracts_mean)
        input_spec = probe_result.input_spec
        divisor = self.input_defaults.get("divisor", input_spec.divisor)
        takes_raw_pixels = divisor == 1 and input_spec.dtype != "uint8" and has_no_mean
        drops_mean = "mean" in self.input_defaults and takes_raw_pixels
        is_assumed = {
            "variant": drops_mean or self.is_normalized_variant(probe_result),
            "family": self.is_uncertain,
        }
        return {key: "assumed" for key, value in is_assumed.items() if value}

    def create_input_spec(self, probe_result: ProbeResult) -> InputSpec:
        """Omits the family's mean and std if the graph takes 0 to 255 or subtracts a mean."""
        probed_input, graph, preprocessing = (
            probe_result.input_spec,
            probe_result.graph,
            probe_result.preprocessing,
        )
        variant = self.normalized_defaults if self.is_normalized_variant(probe_result) else None
        defaults = dict(variant or self.input_defaults)
        if preprocessing:
            subtracts_mean = preprocessing.subtracts_mean
        else:  # Preprocessing that is not per pixel, such as per-image standardization.
            subtracts_mean = any(
                node.op == "Sub" for node in structure.find_preprocessing_nodes(graph)
            )
        divisor = defaults.get("divisor", probed_input.divisor)
        omitted = ["mean", "std"] * (divisor == 1 or subtracts_mean)
        for name in omitted + ["channels"] * (probed_input.channels == "grey"):
            defaults.pop(name, None)
        input_spec = replace(probed_input, **defaults)
        if preprocessing and preprocessing.channels:
            is_reversed = preprocessing.channels != input_spec.channels
        else:
            stem = structure.find_first_convolution(graph)
            is_reversed = bool(preprocessing and preprocessing.reverses_channels) or bool(
                stem and graph.has_reversed_weights(stem)
            )
        return input_spec.reverse_channels() if is_reversed else input_spec


@dataclass(frozen=True)
class HeadTraits:
    """Describes a grid head. `match` is its first level's, and `hints` are the user's options."""

    probe_result: ProbeResult
    match: LayoutMatch
    strides: tuple[int, ...]
    is_end_to_end: bool
    hints: Hints

    @property
    def coding(self) -> Coding | None:
        """The box coding probed from the tail or, failing that, the one in `hints`."""
        return self.match.box_fit.coding or self.hints.coding

    @functools.cached_property
    def ops(self) -> set[str]:
        """The body's operator types. Each runtime's fused SiLU counts as Sigmoid."""
        graph = self.probe_result.graph
        ops = {
            node.op
            for node in graph.find_upstream_nodes(self.probe_result.feature_maps)
            if graph.get_activation_inputs(node)
        }
        return ops | ({"Sigmoid"} if ops & {"Swish", "QuickGelu"} else set())

    @functools.cached_property
    def head_ops(self) -> set[str]:
        """The operator types between the scores' convolution and the convolutions before it."""
        graph = self.probe_result.graph
        node = graph.producer[self.match.candidate.views.scores.tensor]
        while node.op not in CONVOLUTION_OPS:
            node = graph.producer[graph.get_activation_inputs(node)[0]]
        nodes = graph.find_upstream_nodes(
            node.inputs[:1],
            lambda name: name in graph.producer and graph.producer[name].op in CONVOLUTION_OPS,
        )
        ops = {node.op for node in nodes if graph.get_activation_inputs(node)}
        return ops | ({"Sigmoid"} if ops & {"Swish", "QuickGelu"} else set())

    @property
    def has_binned_distances(self) -> bool:
        bin_count = self.match.candidate.bin_count
        return bin_count > 1 and self.has_distances(bin_count)

    def has_distances(self, *bin_counts: int) -> bool:
        candidate, coding = self.match.candidate, self.match.box_fit.coding
        is_likely = coding is None and (candidate.bin_count > 1 or not candidate.views.objectness)
        return candidate.bin_count in bin_counts and (
            is_likely or coding in ("distances", "log_distances")
        )

    @property
    def probed_cell_center(self) -> float | None:
        return self.match.box_fit.level.cell_centre if self.match.box_fit.coding else None
