"""Heads whose priors are not in the file: selects a published table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from boxwright.analysis.families import prior_tables
from boxwright.analysis.families.conventions import adopt_frame_size, assume_coco_labels
from boxwright.analysis.families.family import IMAGENET, Family
from boxwright.analysis.families.prior_tables import PriorTable, PriorTraits
from boxwright.analysis.hints import Hints
from boxwright.analysis.prior_layout import ColumnCounts, PriorHead, find_prior_head
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.head import Level
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Origin, Spec
from boxwright.graph import structure
from boxwright.graph.base import CONVOLUTION_OPS, QUANTIZATION_OPS

_MIN_LOGIT_GAP = 1.0


def match_priors(probe_result: ProbeResult, hints: Hints) -> Spec | None:
    def find_tables(levels: Sequence[Level], counts: ColumnCounts) -> list[PriorTable]:
        tables = prior_tables.PUBLISHED_PRIORS
        return [table for table in tables if table.matches_shapes(levels, counts)]

    head = find_prior_head(
        probe_result, hints.box_tensors, lambda *shapes: bool(find_tables(*shapes))
    )
    if head is None:
        return None
    levels = sorted(head.levels, key=lambda level: level.stride)
    traits = _read_traits(probe_result, head)
    for table in find_tables(levels, head.column_counts):
        scored_head = _select_scoring(head, table)
        has_layout = {views.scores.layout for views in head.cut_views} == {table.score_layout}
        if scored_head and has_layout and table.applies(traits):
            completed = dict(zip(levels, table.create_levels(levels, traits), strict=True))
            spec = _create_spec(
                probe_result, scored_head, table, [*map(completed.get, head.levels)]
            )
            return adopt_frame_size(spec, probe_result, hints) if table.runs_at_frame_size else spec
    return None


def _select_scoring(head: PriorHead, table: PriorTable) -> PriorHead | None:
    """The tail's activation must be one of the family's. Without one, the family's applies."""
    means, is_softmax = head.score_means, head.scoring == "softmax"
    # On noise, a softmax's background wins. Without the tail's softmax, its logit is not negative.
    allows_softmax = means[0] > max(means) - _MIN_LOGIT_GAP and (
        is_softmax or (not head.is_scoring_probed and means[0] > -_MIN_LOGIT_GAP)
    )
    allows_sigmoid = not (is_softmax and head.is_scoring_probed)
    scorings = [
        scoring
        for scoring in table.scorings
        if (allows_softmax if scoring == "softmax" else allows_sigmoid)
        and (scoring == "sigmoid" or len(means) > 1)
    ]
    if head.scoring in scorings and len(means) > 2:  # Two logits are opposite in either case.
        return head
    return replace(head, scoring=scorings[0]) if scorings else None


def _read_traits(probe_result: ProbeResult, head: PriorHead) -> PriorTraits:
    graph, input_spec = probe_result.graph, probe_result.input_spec
    body_nodes = graph.find_upstream_nodes(probe_result.feature_maps)
    # A separable convolution is two convolutions with no activation function between them.
    ops = [
        node.op
        for node in graph.find_upstream_nodes([head.cut_views[0].box.tensor])
        if graph.get_activation_inputs(node)
        and node.op not in QUANTIZATION_OPS | {"Add", "Transpose", "Cast", "Identity"}
    ]
    return PriorTraits(
        input_spec.size,
        head.column_counts,
        head.scoring,
        input_spec.layout == "nhwc",
        input_spec.divisor == 1,
        CONVOLUTION_OPS.issuperset(ops[-2:]),
        frozenset(node.op for node in body_nodes if graph.get_activation_inputs(node)),
    )


def _create_spec(
    probe_result: ProbeResult, head: PriorHead, table: PriorTable, levels: Sequence[Any]
) -> Spec:
    input_spec, origins = _create_input_spec(probe_result, table)
    spec = head.create_spec(input_spec, levels, table.coding, table.y_first)
    origins |= {"layout": "probed" if head.is_layout_probed else "assumed"}
    origins |= {"anchors": "assumed", "coding": "assumed"}
    origins |= {"scores": "probed" if head.is_scoring_probed else "assumed"}
    origins |= {"keypoints": "assumed"} if spec.keypoints else {}
    return assume_coco_labels(replace(spec, family=table.name, origins=origins))


def _create_input_spec(
    probe_result: ProbeResult, table: PriorTable
) -> tuple[InputSpec, dict[str, Origin]]:
    """Adds the mean of a family that takes 0 to 255, unless the graph subtracts one itself."""
    normalized = {**table.input_defaults, "channels": "rgb", **IMAGENET} if table.raw_mean else None
    family = Family(table.name, input_defaults=table.input_defaults, normalized_defaults=normalized)
    input_spec, preprocessing = family.create_input_spec(probe_result), probe_result.preprocessing
    subtracts_mean = (
        preprocessing.subtracts_mean
        if preprocessing
        else any(
            node.op == "Sub" for node in structure.find_preprocessing_nodes(probe_result.graph)
        )
    )
    is_float_color = input_spec.dtype != "uint8" and input_spec.channels != "grey"
    if table.raw_mean and input_spec.divisor == 1 and is_float_color and not subtracts_mean:
        mean = table.raw_mean if input_spec.channels == "bgr" else table.raw_mean[::-1]
        input_spec = replace(input_spec, mean=mean)
    return input_spec, family.get_origins(probe_result)
