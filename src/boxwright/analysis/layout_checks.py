"""Verifies a level's layout candidates against the tail's outputs for synthetic feature maps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from boxwright.analysis.box_fit import BoxFit, fit_boxes
from boxwright.analysis.keypoint_fit import fit_keypoints
from boxwright.analysis.layout_candidates import LayoutCandidate
from boxwright.analysis.tail import LevelProbe, OutputTable, find_columns
from boxwright.core.formulas import decode_angle_logit, sigmoid
from boxwright.core.geometry import Size
from boxwright.core.head import Keypoints, LevelViews, View

# Placeholder name for a tensor whose scores passed through two sigmoids. Only the cut is usable.
DOUBLE_SIGMOID_TENSOR = "boxwright/spoilt"


@dataclass(frozen=True)
class LayoutMatch:
    """A candidate that the tail's outputs confirm. `outputs` locates each field in them.

    Attributes:
        root_scores: The tail takes the square root of class score times objectness.
        keypoints: Their count and columns, and their coding if the tail decodes them.
        decodes_extra: The tail decodes the keypoints, or converts a logit to the angle.
    """

    candidate: LayoutCandidate
    outputs: LevelViews
    box_fit: BoxFit
    root_scores: bool = False
    keypoints: Keypoints | None = None
    decodes_extra: bool = False

    @property
    def signature(self) -> tuple[Any, ...]:
        """The properties that all levels of one head share."""
        box_fit = self.box_fit
        return (
            self.candidate.key,
            box_fit.is_reduced,
            box_fit.coding,
            box_fit.form,
            box_fit.is_normalized,
            self.root_scores,
            self.keypoints,
        )


class LayoutMatcher:
    """`size` is the network's input size. `is_quantized` means rounded constants in the tail."""

    def __init__(self, level: LevelProbe, size: Size, is_quantized: bool) -> None:
        self._level, self._size, self._is_quantized = level, size, is_quantized
        self._get_tables = functools.cache(
            lambda anchor_count: list(level.generate_tables(anchor_count))
        )
        self._get_box_fit = functools.cache(self._fit_boxes)

    def _get_synthetic_values(self, view: View, anchor_count: int, width: int) -> np.ndarray:
        planes = self._level.synthetic_maps[view.tensor].reshape(anchor_count, view.columns, -1)
        return planes[:, view.start : view.start + width].transpose(0, 2, 1)

    def _fit_boxes(self, box: View, anchor_count: int, bin_count: int, angle: Any) -> BoxFit | None:
        """`angle` is None or (the angle's view, whether it holds logits)."""
        raw, angles = self._get_synthetic_values(box, anchor_count, 4 * bin_count), None
        if angle:
            angles = self._get_synthetic_values(angle[0], anchor_count, 1)[..., 0]
            angles = decode_angle_logit(angles) if angle[1] else angles
        return fit_boxes(
            self._get_tables(anchor_count), raw, angles, self._level, self._size, self._is_quantized
        )

    def match_candidate(self, candidate: LayoutCandidate) -> LayoutMatch | None:
        views, anchor_count = candidate.views, candidate.anchor_count
        tables, scores = (
            self._get_tables(anchor_count),
            self._get_synthetic_values(views.scores, anchor_count, candidate.class_count),
        )
        if not views.objectness and not _find_scores(tables, scores):
            return None
        extra: Any = candidate.extra_view and self._get_synthetic_values(
            candidate.extra_view, anchor_count, candidate.extra_width
        )
        is_logit = bool(views.angle and find_columns(tables, decode_angle_logit(extra)))
        box_fit = self._get_box_fit(
            views.box, anchor_count, candidate.bin_count, views.angle and (views.angle, is_logit)
        )
        if box_fit is None:
            return None
        tables = sorted(tables, key=lambda table: table.view.tensor != box_fit.view.tensor)
        match = self._match_scores(candidate, box_fit, tables, scores)
        if match is None or extra is None:
            return match
        if views.keypoints:
            unit = self._size if box_fit.is_normalized else (1, 1)
            keypoint_fit = fit_keypoints(
                tables, extra, self._level, box_fit.level, unit, self._is_quantized
            )
            if keypoint_fit is None:
                return None
            outputs = replace(match.outputs, keypoints=keypoint_fit[0])
            return replace(
                match, outputs=outputs, keypoints=keypoint_fit[1], decodes_extra=keypoint_fit[2]
            )
        view: Any = find_columns(tables, decode_angle_logit(extra) if is_logit else extra)
        outputs = replace(match.outputs, **dict.fromkeys(views.extra_views, view))
        return replace(match, outputs=outputs, decodes_extra=is_logit) if view else None

    def _match_scores(
        self,
        candidate: LayoutCandidate,
        box_fit: BoxFit,
        tables: Sequence[OutputTable],
        scores: np.ndarray,
    ) -> LayoutMatch | None:
        score_view, objectness_view = _find_scores(tables, scores), candidate.views.objectness
        if objectness_view is None:
            return (
                LayoutMatch(candidate, LevelViews(box_fit.view, score_view), box_fit)
                if score_view
                else None
            )
        objectness = self._get_synthetic_values(objectness_view, candidate.anchor_count, 1)
        if score_view and (objectness_output := _find_scores(tables, objectness)):
            return LayoutMatch(
                candidate, LevelViews(box_fit.view, score_view, objectness_output), box_fit
            )
        product = sigmoid(scores) * sigmoid(objectness)
        for is_root, combined in enumerate((product, np.sqrt(product))):
            if score_view := find_columns(tables, combined):
                outputs = LevelViews(box_fit.view, replace(score_view, activated=True))
                return LayoutMatch(candidate, outputs, box_fit, bool(is_root))
        return None


def _find_scores(tables: Sequence[OutputTable], logits: np.ndarray) -> View | None:
    if score_view := find_columns(tables, logits, sigmoid):
        return replace(score_view, activated=True)
    if score_view := find_columns(tables, logits, lambda values: sigmoid(sigmoid(values))):
        return replace(score_view, tensor=DOUBLE_SIGMOID_TENSOR, activated=True)
    return find_columns(tables, logits)
