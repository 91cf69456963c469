"""Rejects verified layout candidates that have too little evidence, or belong to other families."""

from __future__ import annotations

import numpy as np

from boxwright.analysis import map_statistics
from boxwright.analysis.hints import Hints
from boxwright.analysis.layout_candidates import COMMON_BIN_COUNTS, LayoutCandidate
from boxwright.analysis.layout_checks import LayoutMatch
from boxwright.analysis.map_statistics import BACKGROUND_LOGIT_GAP, compute_means
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.head import View
from boxwright.graph import structure
from boxwright.graph.base import CONVOLUTION_OPS

_PUBLISHED_BIN_COUNTS = (*COMMON_BIN_COUNTS, 8, 17)


def is_supported_match(match: LayoutMatch, probe_result: ProbeResult, hints: Hints) -> bool:
    """Other families share these tensor shapes, but need other preprocessing or box coding."""
    candidate, outputs, coding = match.candidate, match.outputs, match.box_fit.coding
    views, has_activated_scores = candidate.views, outputs.scores.activated
    if outputs.box.activated and not (has_activated_scores and _is_anchored(candidate)):
        return False
    if not candidate.is_conventional:
        return _has_evidence_of_order(match, probe_result, hints)
    if candidate.extra_width and not (
        views.mask_weights or match.decodes_extra or _has_raw_extra(match, probe_result)
    ):
        return False
    if coding is None and not (
        views.objectness or candidate.is_single_map or candidate.anchor_count == 1
    ):
        # Only SCRFD has this layout without priors.
        return (candidate.anchor_count, candidate.class_count) == (2, 1) and has_activated_scores
    if views.objectness and candidate.bin_count > 1:
        return outputs.objectness is None
    if coding is not None or not candidate.views.objectness:
        return True
    # Raw boxes, one score and keypoints look like boxes, objectness and classes.
    objectness = outputs.objectness or outputs.scores
    return (objectness.activated and has_activated_scores) or has_shared_features(
        candidate, probe_result
    )


def _has_evidence_of_order(match: LayoutMatch, probe_result: ProbeResult, hints: Hints) -> bool:
    """Whether the tail or the values show a single map's unconventional order or bin count."""
    candidate, outputs = match.candidate, match.outputs
    if match.box_fit.confirms_columns:
        return True
    if candidate.views.objectness:
        is_partly_activated = outputs.scores.activated and not outputs.box.activated
        return (
            outputs.objectness is None
            or (
                is_partly_activated
                and (outputs.objectness.activated and candidate.anchor_count > 1)
            )
            or map_statistics.has_lowest_objectness(candidate, probe_result)
            or (  # Darknet's class logits can be lower than its objectness.
                candidate.anchor_count > 1
                and map_statistics.has_background_objectness(candidate, probe_result)
            )
        )
    if outputs.scores.activated or map_statistics.compute_column_gap(candidate, probe_result):
        return True
    return candidate.class_count == hints.class_count and map_statistics.has_low_background_scores(
        candidate, probe_result
    )


def has_distinct_bin_count(match: LayoutMatch, probe_result: ProbeResult, hints: Hints) -> bool:
    """Raw maps for N bins also fit N priors per cell, if N divides the score columns."""
    candidate, box = match.candidate, match.outputs.box
    if match.box_fit.confirms_columns or candidate.is_single_map:
        return True
    if candidate.bin_count in _PUBLISHED_BIN_COUNTS:
        return True
    shape = probe_result.output_shapes.get(box.tensor, ())
    return (
        candidate.class_count % candidate.bin_count != 0
        or candidate.class_count == hints.class_count
        or (len(shape) == 3 and shape[2] == box.columns)  # Rows of priors have 4 columns.
    )


def _has_raw_extra(match: LayoutMatch, probe_result: ProbeResult) -> bool:
    """Whether columns that the tail passes through are an angle or keypoints, not classes."""
    candidate, keypoints = match.candidate, match.keypoints
    if keypoints is None or candidate.views.keypoints is None:
        return (
            candidate.anchor_count == 1
            and not candidate.views.objectness
            and not candidate.is_single_map
        )
    if not candidate.is_single_map or match.outputs.scores.activated:
        return keypoints.count > 1
    # In a single raw map, coordinates are near zero. Class logits are not: a sole class is high.
    coordinates = compute_means(
        probe_result, candidate, candidate.views.keypoints, candidate.extra_width
    )
    coordinates = coordinates.reshape(-1, keypoints.columns)[:, :2]
    scores = compute_means(probe_result, candidate, candidate.views.scores, candidate.class_count)
    is_single_class = candidate.class_count == 1 and candidate.views.objectness is not None
    are_far_from_zero = (
        np.abs(scores) if is_single_class else -scores
    ).min() > 1.5 * BACKGROUND_LOGIT_GAP
    if candidate.views.objectness and not map_statistics.has_low_background_scores(
        candidate, probe_result
    ):
        return False
    return bool(
        keypoints.count > 2
        and are_far_from_zero
        and np.abs(coordinates).max() < BACKGROUND_LOGIT_GAP
    )


def _is_anchored(candidate: LayoutCandidate) -> bool:
    return candidate.anchor_count > 1 or candidate.views.objectness is not None


def has_shared_features(candidate: LayoutCandidate, probe_result: ProbeResult) -> bool:
    """Whether objectness is predicted from the same features as the box."""
    graph = probe_result.graph

    def find_features(view: View) -> str:
        node = graph.producer[view.tensor]
        while node.op not in CONVOLUTION_OPS:
            node = graph.producer[graph.get_activation_inputs(node)[0]]
        return structure.find_unquantized_tensor(graph, node.inputs[0])

    objectness = candidate.views.objectness
    return objectness is not None and find_features(objectness) == find_features(
        candidate.views.box
    )
