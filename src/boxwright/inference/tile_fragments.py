"""Finds the boxes of a tiled frame that are fragments of other objects.

A side is truncated if it lies on a tile's edge and no other region extends the box beyond it.
An object that any region contains completely has no truncated side, so it is never a fragment.
"""

from __future__ import annotations

import numpy as np

from boxwright.core import formulas
from boxwright.core.detections import Detections

_MIN_COVERAGE = 0.5
# Fractions of the frame's longer side. The full-frame pass resolves objects of these sizes.
_MEDIUM_FRACTION, _LARGE_FRACTION = 0.05, 0.15
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])


def find_fragments(
    objects: Detections, is_truncated: np.ndarray, frame_extent: int, is_agnostic: bool
) -> np.ndarray:
    """Return bool [N]. `is_truncated` is bool [N, 4], in the order of `objects.xyxy`.

    A truncated box is a fragment if objects of its class that extend beyond the tile's edge cover
    it. Part of an object is often misclassified, so from medium size those may have any class. A
    large one needs no coverage: the full-frame pass and the adjacent tile both rejected it.
    """
    boxes, is_partial = objects.xyxy, is_truncated.any(1)
    areas = formulas.compute_area(tuple(boxes.T))
    sizes = (boxes[:, 2:] - boxes[:, :2]) / frame_extent
    is_fragment = is_partial & (sizes.min(1) >= _LARGE_FRACTION)
    for index in sorted(np.flatnonzero(is_partial & ~is_fragment), key=lambda row: -areas[row]):
        box = boxes[index]
        is_parent = ((boxes - box) * _OUTWARD_SIGNS > 0)[:, is_truncated[index]].any(1)
        is_parent &= ~is_fragment & (~is_partial | (areas > areas[index]))
        if not is_agnostic and sizes[index].max() < _MEDIUM_FRACTION:
            is_parent &= objects.class_ids == objects.class_ids[index]
        covered_area = formulas.compute_intersection_area(
            tuple(box), tuple(boxes[is_parent].T)
        ).sum()
        is_fragment[index] = covered_area > _MIN_COVERAGE * areas[index]
    return is_fragment
