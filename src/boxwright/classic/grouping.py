"""Groups accepted windows into boxes, as OpenCV does."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from boxwright.classic.scan_plan import ScanPlan
from boxwright.classic.search import SearchOptions
from boxwright.core.errors import Error
from boxwright.core.geometry import Size
from boxwright.kernels.cpu import clusters

MAX_MEANSHIFT_WINDOWS = 5000
_BANDWIDTHS = np.array([8, 16, np.log(1.3)])  # For x and y at scale 1, and for log(scale).


class WindowGroups(NamedTuple):
    """`boxes` is int64 [N, 4]: x, y, width, height. `weights` is the maximum member score."""

    boxes: np.ndarray
    member_counts: np.ndarray
    weights: np.ndarray

    def select_rows(self, index: Any) -> WindowGroups:
        return WindowGroups(*(column[index] for column in self))


def group_windows(
    plan: ScanPlan, hits: np.ndarray, options: SearchOptions, size: Size
) -> WindowGroups:
    """Return groups clipped to the frame, by descending member count (cascade) or weight (HOG)."""
    groups = WindowGroups(plan.compute_boxes(hits), np.ones(len(hits), np.int64), hits["score"])
    if len(hits) and options.grouping == "meanshift":
        groups = _group_by_mean_shift(
            groups, plan.scales[plan.bands["level"][hits["band"]]], plan.window
        )
        groups = groups.select_rows(groups.weights > options.min_neighbors)
    elif len(hits) and options.min_neighbors >= 1:
        groups = _group_by_neighbors(groups, options.min_neighbors, plan.scales.dtype)
    corner = np.maximum(groups.boxes[:, :2], 0)
    extent = np.minimum(groups.boxes[:, :2] + groups.boxes[:, 2:], size) - corner
    groups = groups._replace(boxes=np.hstack([corner, extent])).select_rows((extent > 0).all(1))
    primary_key = groups.member_counts * (plan.kind == "cascade")
    return groups.select_rows(
        np.lexsort([*groups.boxes.T[[3, 2, 0, 1]], -groups.weights, -primary_key])
    )


def _group_by_neighbors(windows: WindowGroups, min_neighbors: float, dtype: Any) -> WindowGroups:
    windows, parents = (
        windows.select_rows(windows.boxes[:, 0].argsort()),
        np.arange(len(windows.boxes)),
    )
    clusters.label_clusters(windows.boxes, parents)
    windows = windows.select_rows(order := parents.argsort())
    _, starts, member_counts = np.unique(parents[order], return_index=True, return_counts=True)
    sums = np.add.reduceat(windows.boxes, starts).astype(dtype)
    boxes = np.rint(sums * (1 / member_counts.astype(dtype))[:, None]).astype(np.int64)
    groups = WindowGroups(boxes, member_counts, np.maximum.reduceat(windows.weights, starts))
    groups = groups.select_rows(member_counts > min_neighbors)
    is_nested = np.zeros(len(groups.boxes), bool)
    clusters.mark_nested(groups.boxes, groups.member_counts, is_nested)
    return groups.select_rows(~is_nested)


def _group_by_mean_shift(windows: WindowGroups, scales: np.ndarray, window: Size) -> WindowGroups:
    """Run mean shift over (center x, center y, log scale), with scale-dependent bandwidths."""
    if len(scales) > MAX_MEANSHIFT_WINDOWS:
        raise Error(
            f"{len(scales):,} windows passed; grouping='meanshift' accepts at most "
            f"{MAX_MEANSHIFT_WINDOWS:,}. Raise hit_threshold, or use grouping='neighbors'."
        )
    centers = np.rint(windows.boxes[:, :2] + windows.boxes[:, 2:] / 2)
    points = np.column_stack([centers, np.log(scales)])
    bandwidths = _compute_bandwidths(points)
    point_weights = windows.weights / np.sqrt(bandwidths.sum(1))
    moments = np.hstack([points / bandwidths, 1 / bandwidths])

    def evaluate_kernel(positions: np.ndarray) -> np.ndarray:
        distances = (
            np.subtract.outer(positions[:, i], points[:, i]) / bandwidths[:, i] for i in range(3)
        )
        return point_weights * np.exp(-0.5 * sum(distance * distance for distance in distances))

    converged = points.copy()
    for first in range(0, len(converged), 256):
        active = np.arange(first, min(first + 256, len(converged)))
        for iteration in range(101):
            sums = evaluate_kernel(converged[active]) @ moments
            with np.errstate(all="ignore"):  # Negative weights can cancel.
                updated = sums[:, :3] / sums[:, 3:]
                squared_shifts = np.square(
                    (updated - converged[active]) / _compute_bandwidths(converged[active])
                ).sum(1)
            converged[active] = np.where(
                np.isfinite(squared_shifts)[:, None], updated, converged[active]
            )
            active = active[(squared_shifts > 1e-5) | (iteration == 0)]
    modes = converged[:1]
    for point in converged[1:]:
        if not (np.square((modes - point) / _compute_bandwidths(modes)).sum(1) < 1).any():
            modes = np.vstack([modes, point])
    sizes = (np.exp(modes[:, 2:]) * window).astype(np.int64)
    boxes = np.hstack([(modes[:, :2] - sizes // 2).astype(np.int64), sizes])
    return WindowGroups(boxes, np.ones(len(boxes), np.int64), evaluate_kernel(modes).sum(1))


def _compute_bandwidths(points: np.ndarray) -> np.ndarray:
    return _BANDWIDTHS * np.exp(points[:, 2:] * (1, 1, 0))
