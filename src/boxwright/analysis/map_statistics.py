"""Tests a layout candidate against the values that the head outputs for noise.

Noise holds no objects, so a trained head's scores are far below its box values. That is the only
evidence of the column order where a tail passes the feature maps through.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.analysis.layout_candidates import LayoutCandidate
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.formulas import sigmoid
from boxwright.core.head import View

# A trained or newly initialized head's background logits are this far below its other outputs.
BACKGROUND_LOGIT_GAP = 2.0
# On the finest level of the trained heads measured, every bin is 2.3 or more above every class,
# and objectness is below -10. Except in Darknet, it is 2 or more below every class.
_MIN_COLUMN_GAP = 1.0
_MAX_BACKGROUND_OBJECTNESS = -4.0
_MAX_CLASS_PROBABILITY_SUM = 1.5  # About 1 for classes, and far more for bins or keypoints.
_MAX_CENTER_OFFSET = 1.0  # The mean of a raw center is 0, or 0.5 in YOLOX.


def compute_means(
    probe_result: ProbeResult, candidate: LayoutCandidate, view: View, width: int
) -> Any:
    """Returns the mean of each [anchor, column] over the cells."""
    means = probe_result.feature_maps[view.tensor][0].mean((1, 2), dtype=np.float32)
    return means.reshape(candidate.anchor_count, -1)[:, view.start : view.start + width]


def has_low_background_scores(candidate: LayoutCandidate, probe_result: ProbeResult) -> bool:
    views = candidate.views
    score_field = (
        (views.objectness, 1) if views.objectness else (views.scores, candidate.class_count)
    )
    others = [(views.box, 4 * candidate.bin_count), (candidate.extra_view, candidate.extra_width)]
    score_means = compute_means(probe_result, candidate, *score_field).mean(1)
    return all(
        (
            compute_means(probe_result, candidate, view, width).mean(1) - score_means
            > BACKGROUND_LOGIT_GAP
        ).all()
        for view, width in others
        if view
    )


def compute_column_gap(candidate: LayoutCandidate, probe_result: ProbeResult) -> float:
    """Returns how far the lowest box column is above the highest class, or 0 if it is not far.

    A boundary that is off by one column moves a bin among the classes, or the reverse.
    """
    views = candidate.views
    bins = compute_means(probe_result, candidate, views.box, 4 * candidate.bin_count)
    scores = compute_means(probe_result, candidate, views.scores, candidate.class_count)
    gap = float(bins.min() - scores.max())
    return gap if gap > _MIN_COLUMN_GAP and scores.max() < 0 else 0.0


def has_background_objectness(candidate: LayoutCandidate, probe_result: ProbeResult) -> bool:
    """Whether objectness is near zero, beside box centers that are near their cells' centers."""
    views = candidate.views
    if views.objectness is None:
        return False
    objectness = compute_means(probe_result, candidate, views.objectness, 1)
    return bool(
        objectness.mean() < _MAX_BACKGROUND_OBJECTNESS
        and has_plausible_centers(candidate, probe_result)
        and has_low_background_scores(candidate, probe_result)
    )


def has_lowest_objectness(candidate: LayoutCandidate, probe_result: ProbeResult) -> bool:
    """Classes are trained only on objects, so on background they stay above objectness."""
    views = candidate.views
    if views.objectness is None or not has_background_objectness(candidate, probe_result):
        return False
    objectness = compute_means(probe_result, candidate, views.objectness, 1)
    scores = compute_means(probe_result, candidate, views.scores, candidate.class_count)
    return bool(
        (scores - objectness).mean(0).min() > _MIN_COLUMN_GAP
        and sigmoid(scores).sum(1).mean() < _MAX_CLASS_PROBABILITY_SUM
    )


def has_plausible_centers(candidate: LayoutCandidate, probe_result: ProbeResult) -> bool:
    """Whether the first two box columns can be a center offset. Distances are larger."""
    centers = compute_means(probe_result, candidate, candidate.views.box, 2)
    return bool(np.abs(centers.mean(0)).max() < _MAX_CENTER_OFFSET)
