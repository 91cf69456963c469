"""Fits a box coding and its anchors, so that all observations of an object give the same box.

Three kinds of evidence combine. Center offsets must cancel a known shift, which gives their unit.
Anchors that see the same object must agree on its size, which gives their ratios. A box that the
image's edge cuts must end at that edge, which gives the anchors' common scale.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boxwright.core import formulas
from boxwright.core.head import Coding
from boxwright.diagnostics.fitting.observations import Observations

_MAX_PAIRS_PER_IMAGE = 1200
_PAIR_RADIUS = 1.1  # In strides of the coarser cell.
_CENTER_NOISE, _LOG_SIZE_NOISE = 0.25, 0.1  # In strides, and as a log ratio.
_EDGE_BANDWIDTH = 0.06
_MIN_UNIT_PAIR_COUNT = 12
_UNIT_TOLERANCE = 1.3
_MIN_INLIER_IOU = 0.4
_MIN_LOG_ZOOM = 0.25


class BoxCoding(NamedTuple):
    name: Coding
    center_gain: float = 1.0
    size_gain: float = 1.0
    cell_center: float = 0.5

    @property
    def has_anchor_offsets(self) -> bool:
        """Whether center offsets are in units of the anchor, as opposed to the stride."""
        return self.name not in ("offset_exp", "sigmoid_exp", "sigmoid_square")

    @property
    def has_linear_sizes(self) -> bool:
        """Whether the anchor is only a unit of length, as opposed to a typical box."""
        return self.name in ("prior_linear", "distances", "log_distances")


BOX_CODINGS = (
    BoxCoding("offset_exp"),
    BoxCoding("sigmoid_exp"),
    BoxCoding("sigmoid_square", 2.0),
    BoxCoding("sigmoid_exp", 2.0),
    *(
        coding._replace(cell_center=cell_center)
        for coding in (
            BoxCoding("distances"),
            BoxCoding("log_distances"),
            BoxCoding("prior_linear"),
            BoxCoding("prior_exp", 0.1, 0.2),
            BoxCoding("prior_exp"),
        )
        for cell_center in (0.5, 0.0)
    ),
)


@dataclass(frozen=True)
class Geometry:
    """A fitted coding.

    Attributes:
        anchors: [anchor, 2], in input pixels.
        loss: The disagreement within pairs. It does not depend on the anchors' common scale.
        agreement: The median IoU within pairs.
        zoom_response: The exponent with which box sizes follow the image's zoom, ideally 1.
        image_count: The number of images with a pair whose boxes match.
        anchor_image_counts: The same, for each anchor.
        edge_ratios: For each axis, the factor by which cut boxes fall short of the image's edge.
        edge_image_count: The number of images that support `edge_ratios`, on the worse axis.
    """

    coding: BoxCoding
    anchors: np.ndarray
    loss: float
    agreement: float
    zoom_response: float
    image_count: int
    anchor_image_counts: np.ndarray
    edge_ratios: np.ndarray
    edge_image_count: int


class Pairs(NamedTuple):
    """Row indices of observations that probably show the same object."""

    first: np.ndarray
    second: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Pairs:
        return Pairs(self.first[rows], self.second[rows])

    def subtract(self, values: np.ndarray) -> np.ndarray:
        return values[self.first] - values[self.second]


def pair_observations(observations: Observations) -> Pairs:
    """Pairs cells of one class that cover the same point of an image. This needs no decoding."""
    positions, rng = observations.compute_cell_positions(), np.random.default_rng(0)
    cell_sizes = observations.compute_cell_sizes()
    parts = [np.empty((0, 2), int)]
    for image_index in np.unique(observations.image_indices):
        rows = np.flatnonzero(observations.image_indices == image_index)
        distances = np.abs(positions[rows, None] - positions[rows]).max(2)
        is_near = distances < _PAIR_RADIUS * np.maximum.outer(cell_sizes[rows], cell_sizes[rows])
        is_near &= observations.class_ids[rows, None] == observations.class_ids[rows]
        parts.append(rng.permutation(rows[np.argwhere(np.triu(is_near, 1))])[:_MAX_PAIRS_PER_IMAGE])
    return Pairs(*np.concatenate(parts).T)


def _decode_boxes(
    observations: Observations, coding: BoxCoding, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns centers and sizes in input pixels."""
    sizes = anchors[observations.anchor_indices].T
    (stride_x, stride_y), center = observations.strides.T, coding.cell_center
    level = (stride_x, coding.center_gain, *sizes, center, coding.size_gain, stride_y, center)
    form = formulas.BOX_FORMS.index(coding.name)
    is_exponential = coding.name not in ("prior_linear", "distances")
    values = observations.values.clip(-15, 15) if is_exponential else observations.values
    corners = np.transpose(
        formulas.decode_grid_box(form, values.T, False, observations.cells.T, level)
    )
    return (corners[:, :2] + corners[:, 2:]) / 2, np.maximum(corners[:, 2:] - corners[:, :2], 1e-4)


def _fit_offset_units(
    observations: Observations, pairs: Pairs, coding: BoxCoding, anchor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [anchor, 2] sizes with which offsets cancel shifts, and their pair counts.

    The offsets are noisy and the shifts are exact, so the former are regressed on the latter.
    """
    positions = observations.compute_cell_positions(coding.cell_center)
    centers = _decode_boxes(observations, coding, np.ones((anchor_count, 2)))[0]
    pairs = pairs.select_rows(pairs.subtract(observations.anchor_indices) == 0)
    cell_sizes = observations.compute_cell_sizes()[pairs.first, None]
    shifts = -pairs.subtract(positions) / cell_sizes
    responses = pairs.subtract(observations.to_image_pixels(centers) - positions) / cell_sizes
    units, counts = np.ones((anchor_count, 2)), np.zeros((anchor_count, 2))
    for anchor, axis in np.ndindex(anchor_count, 2):
        rows = (observations.anchor_indices[pairs.first] == anchor) & (abs(shifts[:, axis]) > 0.4)
        if rows.sum() >= _MIN_UNIT_PAIR_COUNT:
            slope = np.median(responses[rows, axis] / shifts[rows, axis])
            if slope > 0:
                units[anchor, axis], counts[anchor, axis] = 1 / slope, rows.sum()
    return units, counts


def _solve_log_anchors(
    anchor_pairs: Pairs, differences: np.ndarray, targets: np.ndarray, target_weights: np.ndarray
) -> np.ndarray:
    """Solves x[first] - x[second] = -differences and x = targets, by weighted least squares.

    Each combination of two anchors contributes its median, so that false pairs have no effect.
    """
    count = len(targets)
    low, high = np.minimum(*anchor_pairs), np.maximum(*anchor_pairs)
    differences = np.where(anchor_pairs.first == low, differences, -differences)
    keys = low * count + high
    matrix, right_side = np.diag(target_weights), targets * target_weights
    for key in np.unique(keys[low != high]):
        values, indices = differences[keys == key], list(divmod(key, count))
        median = np.median(values)
        weight = len(values) / (1 + (np.median(abs(values - median)) / _LOG_SIZE_NOISE) ** 2)
        matrix[np.ix_(indices, indices)] += weight * np.array([[1, -1], [-1, 1]])
        right_side[indices] += weight * median * np.array([-1, 1])
    return np.linalg.solve(matrix, right_side)


def _measure_edge_ratios(
    observations: Observations, centers: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, int]:
    """Returns, by axis, the ratio of a cut box's true size to its size, and an image count.

    No box crosses the image's edge and every cut box ends on it, so the distance from the center
    to the edge, over half the size, has a mode at its lower limit.
    """
    gaps = np.minimum(centers - observations.bounds[:, :2], observations.bounds[:, 2:] - centers)
    modes, image_counts = np.ones(2), [0, 0]
    for axis in range(2):
        # A box that spans few cells has an imprecise center.
        rows = gaps[:, axis] > 0.75 * observations.strides[:, axis]
        if not rows.any():
            continue
        log_ratios = np.log(2 * gaps[rows, axis] / sizes[rows, axis])
        images = observations.image_indices[rows]
        grid = np.linspace(np.quantile(log_ratios, 0.002), np.quantile(log_ratios, 0.4), 200)
        kernels = _compute_kernel(grid[:, None] - log_ratios)
        # The square root keeps one image with many cells from deciding the mode.
        density = sum(np.sqrt(kernels[:, images == index].sum(1)) for index in np.unique(images))
        is_near_limit = grid - 3 * _EDGE_BANDWIDTH <= np.quantile(log_ratios, 0.05)
        mode = grid[np.argmax(density * is_near_limit)]
        for _ in range(3):
            weights = _compute_kernel(mode - log_ratios)
            mode = np.average(log_ratios, weights=weights + 1e-12)
        modes[axis], image_counts[axis] = np.exp(mode), len(np.unique(images[weights > 0.5]))
    return modes, min(image_counts)


def _compute_kernel(differences: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * (differences / _EDGE_BANDWIDTH) ** 2)


def _compute_pair_ious(
    observations: Observations, pairs: Pairs, centers: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Compares boxes within the part of the image that both warps show."""

    def to_image_corners(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        corners = observations.to_image_pixels(low), observations.to_image_pixels(high)
        return np.hstack([np.minimum(*corners), np.maximum(*corners)])

    boxes = to_image_corners(centers - sizes / 2, centers + sizes / 2)
    bounds = to_image_corners(observations.bounds[:, :2], observations.bounds[:, 2:])
    low = np.tile(np.maximum(bounds[pairs.first, :2], bounds[pairs.second, :2]), 2)
    high = np.tile(np.minimum(bounds[pairs.first, 2:], bounds[pairs.second, 2:]), 2)
    return formulas.compute_iou(*(boxes[rows].clip(low, high).T for rows in pairs))


def _round_units(units: np.ndarray, counts: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """A unit of length is the same on both axes, and is usually the stride or one pixel."""
    is_measured = counts > 0
    if not is_measured.any():
        return units
    for base in (strides[:, None] * np.ones(2), np.ones_like(units)):
        errors = np.log(units / base)[is_measured]
        if np.average(abs(errors), weights=counts[is_measured]) < np.log(_UNIT_TOLERANCE):
            return base
    return np.where(is_measured, units, np.median(units[is_measured]))


def _fit_anchors(
    observations: Observations,
    pairs: Pairs,
    coding: BoxCoding,
    strides: np.ndarray,
    is_uncut: np.ndarray,
) -> np.ndarray:
    """`is_uncut` is [row, axis]. Without `has_anchor_offsets`, the common scale is arbitrary."""
    count = len(strides)
    # This weak default keeps an anchor that never responds in proportion to its stride.
    targets, weights = np.log(strides[:, None] * np.full(2, 4.0)), np.full((count, 2), 1e-3)
    if coding.has_anchor_offsets:
        units, pair_counts = _fit_offset_units(observations, pairs, coding, count)
        if coding.has_linear_sizes:
            return _round_units(units, pair_counts, strides)
        targets, weights = np.where(pair_counts, np.log(units), targets), weights + pair_counts / 4
    unit_sizes = _decode_boxes(observations, coding, np.ones((count, 2)))[1] / abs(
        observations.scales
    )
    log_anchors = []
    for axis in range(2):
        uncut = pairs.select_rows(is_uncut[pairs.first, axis] & is_uncut[pairs.second, axis])
        anchor_pairs = Pairs(*(observations.anchor_indices[rows] for rows in uncut))
        differences = uncut.subtract(np.log(unit_sizes[:, axis]))
        log_anchors.append(
            _solve_log_anchors(anchor_pairs, differences, targets[:, axis], weights[:, axis])
        )
    return np.exp(np.column_stack(log_anchors).clip(-10, 10))


def _compute_loss(
    observations: Observations, pairs: Pairs, centers: np.ndarray, sizes: np.ndarray
) -> float:
    """Each error saturates at 1, so that a false pair costs every coding the same."""
    cell_sizes = observations.compute_cell_sizes()[:, None]
    center_errors = pairs.subtract(observations.to_image_pixels(centers)) / np.maximum(
        cell_sizes[pairs.first], cell_sizes[pairs.second]
    )
    size_errors = pairs.subtract(np.log(sizes / abs(observations.scales)))
    squares = np.hstack([center_errors / _CENTER_NOISE, size_errors / _LOG_SIZE_NOISE]) ** 2
    return float((squares / (1 + squares)).mean())


def _measure_zoom_response(
    observations: Observations, pairs: Pairs, sizes: np.ndarray, is_uncut: np.ndarray
) -> float:
    """Most pairs share a zoom, so boxes of a nearly constant size also have a high agreement."""
    log_zooms = pairs.subtract(np.log(abs(observations.scales)))
    is_used = (abs(log_zooms) > _MIN_LOG_ZOOM) & is_uncut[pairs.first] & is_uncut[pairs.second]
    if is_used.sum() < _MIN_UNIT_PAIR_COUNT:
        return 1.0
    return float(np.median(pairs.subtract(np.log(sizes))[is_used] / log_zooms[is_used]))


def fit_coding(
    observations: Observations, pairs: Pairs, coding: BoxCoding, strides: np.ndarray
) -> Geometry:
    """`strides` has the stride of each anchor. `pairs` must not be empty."""
    inliers, is_uncut = pairs, np.ones((len(observations), 2), bool)
    for _ in range(2):  # The first pass identifies the false pairs and the cut boxes.
        anchors = _fit_anchors(observations, inliers, coding, strides, is_uncut)
        centers, sizes = _decode_boxes(observations, coding, anchors)
        edge_ratios, edge_image_count = _measure_edge_ratios(observations, centers, sizes)
        if not coding.has_anchor_offsets:
            anchors, sizes, edge_ratios = anchors * edge_ratios, sizes * edge_ratios, np.ones(2)
        ious = _compute_pair_ious(observations, pairs, centers, sizes)
        inliers = pairs.select_rows(ious > _MIN_INLIER_IOU)
        low, high = observations.bounds[:, :2], observations.bounds[:, 2:]
        is_uncut = np.minimum(centers - low, high - centers) > 0.55 * sizes
    rows = np.unique(np.concatenate(inliers))
    indices = np.column_stack([observations.image_indices, observations.anchor_indices])
    image_anchors = np.unique(indices[rows], axis=0)
    return Geometry(
        coding,
        anchors,
        _compute_loss(observations, pairs, centers, sizes),
        float(np.median(ious)),
        _measure_zoom_response(observations, pairs, sizes, is_uncut),
        len(np.unique(image_anchors[:, 0])),
        np.bincount(image_anchors[:, 1], minlength=len(strides)),
        edge_ratios,
        edge_image_count,
    )
