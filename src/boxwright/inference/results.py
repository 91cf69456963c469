"""Adds rotated boxes, keypoints and masks to Detections, from the kernels of any device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from boxwright.core import formulas
from boxwright.core.detections import Detections
from boxwright.core.geometry import LetterboxTransform, Size
from boxwright.core.masks import MaskPatch, Masks
from boxwright.kernels.extras import MASK_WINDOW
from boxwright.kernels.head_plan import HeadPlan, compute_inverse_transform

# (prototype slice, mask weights, windows, total window area) -> logits
MaskKernel = Callable[[np.ndarray, np.ndarray, np.ndarray, int], np.ndarray]


def attach_extras(
    detections: Detections,
    rows: np.ndarray,
    plan: HeadPlan,
    prototypes: np.ndarray,
    transform: LetterboxTransform,
    mask_kernel: MaskKernel,
) -> Detections:
    """Set the extra fields of `detections` in place, and return it.

    `rows` are in the layout of `write_extras`. `transform` maps the frame to the network input.
    """
    if plan.is_rotated:
        detections.xywhr, rows = rows[:, :5].copy(), rows[:, 5:]
        bounding_boxes = np.stack(formulas.compute_bounding_box(*detections.xywhr.T), 1)
        detections.xyxy = formulas.clamp(
            bounding_boxes, np.array(transform.frame_size * 2, np.float32)
        )
    if keypoint_count := plan.keypoint_count:
        detections.keypoints = rows[:, : 3 * keypoint_count].reshape(-1, keypoint_count, 3).copy()
    if plan.prototype_grid:
        weights = np.ascontiguousarray(rows[:, 3 * keypoint_count :])
        detections.masks = _create_masks(
            detections.xyxy,
            plan.prototype_grid,
            transform,
            lambda *arguments: mask_kernel(prototypes, weights, *arguments),
        )
    return detections


def _create_masks(
    xyxy: np.ndarray, grid_size: Size, transform: LetterboxTransform, compute_logits: Any
) -> Masks:
    padding, scale, _ = compute_inverse_transform(transform).astype(np.float64)
    cells_per_pixel = np.divide(grid_size, transform.input_size)
    step, boxes = cells_per_pixel / scale, np.rint(xyxy).astype(np.int64)
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
    # The prototype coordinates of each box's first and last pixel.
    first, last = (
        (corner + 0.5) * step + padding * cells_per_pixel - 0.5
        for corner in (boxes[:, :2], boxes[:, 2:] - 1)
    )
    max_cell = np.subtract(grid_size, 1)
    starts = np.minimum(np.maximum(first, 0).astype(np.int64), max_cell)
    sizes = np.maximum(np.minimum(last.astype(np.int64) + 1, max_cell) + 1 - starts, 1)
    areas = sizes.prod(1)
    windows = np.column_stack([starts, sizes, np.cumsum(areas) - areas])
    logits = compute_logits(windows.view(MASK_WINDOW).ravel(), int(areas.sum()))
    steps = step.tolist()
    patches = [
        MaskPatch(logits[start : start + width * height].reshape(height, width), box, origin, steps)
        for (_, _, width, height, start), box, origin in zip(
            windows.tolist(), boxes.tolist(), (first - starts).tolist(), strict=True
        )
    ]
    return Masks(patches, transform.frame_size)
