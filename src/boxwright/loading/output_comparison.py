"""Decides whether two runs of one network on the same inputs agree."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boxwright.core import formulas
from boxwright.core.detections import Detections
from boxwright.core.geometry import compute_letterbox
from boxwright.core.head import Head
from boxwright.core.options import create_postprocess_options
from boxwright.core.spec import Spec
from boxwright.inference.pipelines.fused import create_identity_transform
from boxwright.inference.postprocessor import Postprocessor

Tensors = Mapping[str, np.ndarray]
_MIN_SCORE = 0.01


class Tolerance(NamedTuple):
    """`relative_error` is a fraction of a tensor's standard deviation, and `score` is absolute."""

    relative_error: float
    score: float
    min_iou: float
    unmatched_fraction: float


FLOAT32_TOLERANCE = Tolerance(0.01, 0.02, 0.9, 0.1)
# INT8 and 16-bit kernels round differently in each configuration. Corrupt outputs exceed 1.
REDUCED_PRECISION_TOLERANCE = Tolerance(0.4, 0.2, 0.4, 0.3)


@dataclass(frozen=True)
class OutputComparator:
    """`spec` is None for a split body. Sparse branches are valid above the score `sparse_conf`."""

    spec: Spec | None = None
    sparse_conf: float | None = None

    def compare_outputs(
        self, inputs: Tensors, actual: Tensors, expected: Tensors, tolerance: Tolerance
    ) -> bool:
        """Return whether they agree. Both have the baseline's layout."""
        spec = self.spec
        with np.errstate(all="ignore"):
            if spec is not None and (spec.fusion or spec.cut is None):
                return _compare_decoded_outputs(spec, inputs, actual, expected, tolerance)
            if spec is not None and self.sparse_conf is not None:
                expected = _mask_skipped_cells(spec.head, self.sparse_conf, actual, expected)
            return all(
                _compare_tensors(actual[name], expected[name], tolerance)
                for name in (spec.head.tensor_names if spec else actual.keys() & expected.keys())
            )


def _compare_tensors(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> bool:
    if actual.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected)
    actual, expected = (tensor[is_finite].astype(np.float64) for tensor in (actual, expected))
    if not expected.size:
        return True
    max_error = tolerance.relative_error * expected.std() + 1e-3 * np.abs(expected).mean()
    return bool(np.sqrt(np.mean((actual - expected) ** 2)) <= max_error)


def _mask_skipped_cells(head: Head, conf: float, actual: Tensors, expected: Tensors) -> Tensors:
    """Return `expected` with zeros in the cells below `conf` that a sparse branch skipped."""
    masked = dict(expected)
    for views in head.views:
        gate = (views.objectness or views.scores).tensor
        scores = formulas.sigmoid(expected[gate].max(1, keepdims=True))
        is_optional = scores < conf ** (1 + head.root_scores) + FLOAT32_TOLERANCE.score
        for name in {view.tensor for view in views} - {gate}:
            shape = expected[name].shape
            if actual[name].shape == shape and shape[2:] == scores.shape[2:]:
                is_skipped = is_optional & ~actual[name].any(1, keepdims=True)
                if not is_skipped.all():  # A sparse branch always computes its best cells.
                    masked[name] = np.where(is_skipped, 0, expected[name])
    return masked


def _compare_decoded_outputs(
    spec: Spec, inputs: Tensors, actual: Tensors, expected: Tensors, tolerance: Tolerance
) -> bool:
    """Rounding reorders the rows after TopK or NMS, so these are compared as detections."""
    fusion, input_spec, shape = spec.fusion, spec.input, next(iter(inputs.values())).shape
    is_channels_last = input_spec.layout == "nhwc" or bool(fusion and fusion.frame_format)
    size = (shape[2], shape[1]) if is_channels_last else (shape[3], shape[2])
    size = (fusion and fusion.frame_size) or size
    transforms = (
        [compute_letterbox(size, input_spec.size, input_spec.fit, fusion.multiple)]
        if fusion
        else None
    )
    options = create_postprocess_options(spec, _MIN_SCORE)
    postprocessor = Postprocessor(spec, options, spec.head)
    first, second = (
        postprocessor.postprocess(
            postprocessor.match_outputs(outputs, size),
            [create_identity_transform(size)],
            transforms,
        )[0]
        for outputs in (actual, expected)
    )
    # A detection just above a threshold, or at the end of a full list, may be in one run only.
    min_score = max(_MIN_SCORE, spec.selection.conf if spec.head.selected or fusion else 0)
    if min(len(first), len(second)) >= options.max_det:
        min_score = max(min_score, min(first.scores[-1], second.scores[-1]))
    prototypes = spec.head.prototypes
    return (
        _contains_detections(first, second, min_score, tolerance)
        and _contains_detections(second, first, min_score, tolerance)
        and (
            prototypes is None
            or _compare_tensors(actual[prototypes.tensor], expected[prototypes.tensor], tolerance)
        )
    )


def _contains_detections(
    candidates: Detections, required: Detections, min_score: float, tolerance: Tolerance
) -> bool:
    """Each of `required` is weighted by the margin of its score over `min_score`."""
    ious = formulas.compute_iou(tuple(required.xyxy.T[..., None]), tuple(candidates.xyxy.T))
    # Boxes that are clipped to zero area have no IoU.
    is_match = (ious >= tolerance.min_iou) | (
        np.abs(required.xyxy[:, None] - candidates.xyxy).max(2) < 1
    )
    is_match &= required.class_ids[:, None] == candidates.class_ids
    is_match &= np.abs(required.scores[:, None] - candidates.scores) <= tolerance.score
    if required.keypoints is not None and candidates.keypoints is not None:
        max_offsets = (required.xyxy[:, 2:] - required.xyxy[:, :2]).max(1) * (1 - tolerance.min_iou)
        rows, columns = np.nonzero(is_match)
        offsets = np.abs(required.keypoints[rows] - candidates.keypoints[columns])
        is_match[rows, columns] = offsets[..., :2].mean((1, 2)) <= max_offsets[rows] + 1
    weights = np.maximum(required.scores - min_score - tolerance.score, 0)
    return bool(weights[~is_match.any(1)].sum() <= tolerance.unmatched_fraction * weights.sum())
