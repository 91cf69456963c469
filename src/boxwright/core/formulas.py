"""Box, overlap and color arithmetic shared by every device.

The functions do not branch on data values, so Numba compiles them for the CPU and for CUDA, and
model analysis calls them on NumPy arrays. Constants are float32, because a bare literal would
promote a kernel to float64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Number = Any  # A float32 scalar in a kernel, an array elsewhere.
Box = Any  # Four Numbers: left, top, right and bottom.

ZERO, HALF, ONE, TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
MAX_PIXEL_VALUE = np.float32(255)
WEIGHT_ONE = 2048  # 1.0 as a fixed-point interpolation weight.
_MIN_ROTATED_IOU = np.float32(1e-5)
_EPSILON, _QUARTER, _PI = np.float32(1e-12), np.float32(0.25), np.float32(np.pi)

# Box representations, indexed for kernels: grid codings, then four plain coordinate forms.
BOX_FORMS = (
    *("offset_exp", "sigmoid_exp", "sigmoid_square", "prior_exp", "prior_linear"),
    *("distances", "log_distances"),
    *("corners", "corners_yx", "centre_size", "corner_size"),
)
OFFSET_EXP, SIGMOID_EXP, SIGMOID_SQUARE, PRIOR_EXP, PRIOR_LINEAR = range(5)
DISTANCES, LOG_DISTANCES, CORNERS, CORNERS_YX, CENTER_SIZE, CORNER_SIZE = range(5, 11)


def cos(angle: Number) -> Number:
    return np.cos(angle)


def sin(angle: Number) -> Number:
    return np.sin(angle)


def sqrt(value: Number) -> Number:
    return np.sqrt(value)


def exp(value: Number) -> Number:
    return np.exp(value)


def maximum(first: Number, second: Number) -> Number:
    return np.maximum(first, second)


def minimum(first: Number, second: Number) -> Number:
    return np.minimum(first, second)


def shift_right(value: Number, bits: Number) -> Number:
    """Shift in 32 bits. Numba's `>>` widens to 64 bits, which halves the SIMD lane count."""
    return np.int32(value) >> bits


def clamp(value: Number, upper_bound: Number) -> Number:
    return minimum(maximum(value, ZERO), upper_bound)


def sigmoid(logit: Number) -> Number:
    return ONE / (ONE + exp(-logit))


def compute_corners(center_x: Number, center_y: Number, width: Number, height: Number) -> Box:
    half_width, half_height = width * HALF, height * HALF
    return (
        center_x - half_width,
        center_y - half_height,
        center_x + half_width,
        center_y + half_height,
    )


def decode_center(offset: Number, cell: Number, gain: Number, stride: Number) -> Number:
    """`gain` scales the offset about the cell center, so that a sigmoid can reach the edges."""
    return ((offset - HALF) * gain + HALF + cell) * stride


def decode_log_size(log_size: Number, anchor: Number) -> Number:
    return exp(log_size) * anchor


def decode_sqrt_size(activated_value: Number, anchor: Number) -> Number:
    sqrt_size = activated_value * TWO
    return sqrt_size * sqrt_size * anchor


def compute_cell_center(cell: Any, level: Any) -> tuple[Number, Number]:
    return (cell[0] + level[4]) * level[0], (cell[1] + level[7]) * level[6]


def apply_activation(value: Number, is_activated: bool) -> Number:
    return value if is_activated else sigmoid(value)


def decode_grid_box(form: int, values: Box, is_activated: bool, cell: Any, level: Any) -> Box:
    """Decode a box that is coded relative to a grid cell into corners, in input pixels.

    `cell` is (column, row). `level` is (x stride, center gain, anchor width, anchor height, x
    cell center, size gain, y stride, y cell center).
    """
    a, b, c, d = values
    stride, gain, anchor_width, anchor_height, _, size_gain, stride_y, _ = level
    if form >= PRIOR_EXP:
        x, y = compute_cell_center(cell, level)
        if form == LOG_DISTANCES:
            a, b, c, d = exp(a), exp(b), exp(c), exp(d)
        if form >= DISTANCES:
            left, top = x - a * anchor_width, y - b * anchor_height
            return left, top, x + c * anchor_width, y + d * anchor_height
        c, d = c * size_gain, d * size_gain
        if form == PRIOR_EXP:
            c, d = exp(c), exp(d)
        x, y = x + a * gain * anchor_width, y + b * gain * anchor_height
        return compute_corners(x, y, c * anchor_width, d * anchor_height)
    if form != OFFSET_EXP:
        a, b = apply_activation(a, is_activated), apply_activation(b, is_activated)
    if form == SIGMOID_SQUARE:
        width = decode_sqrt_size(apply_activation(c, is_activated), anchor_width)
        height = decode_sqrt_size(apply_activation(d, is_activated), anchor_height)
    else:
        width, height = decode_log_size(c, anchor_width), decode_log_size(d, anchor_height)
    center_x = decode_center(a, cell[0], gain, stride)
    return compute_corners(center_x, decode_center(b, cell[1], gain, stride_y), width, height)


def convert_to_corners(form: int, values: Box, unit: Any) -> Box:
    """Convert a plain box form to corners. `unit` is the (x, y) size of one unit in pixels."""
    a, b, c, d = values
    if form == CORNERS_YX:
        a, b, c, d = b, a, d, c
    elif form == CENTER_SIZE:
        a, b, c, d = compute_corners(a, b, c, d)
    elif form == CORNER_SIZE:
        c, d = a + c, b + d
    return a * unit[0], b * unit[1], c * unit[0], d * unit[1]


def compute_area(box: Box) -> Number:
    return (box[2] - box[0]) * (box[3] - box[1])


def compute_intersection_area(first: Box, second: Box) -> Number:
    width = maximum(minimum(first[2], second[2]) - maximum(first[0], second[0]), ZERO)
    return width * maximum(minimum(first[3], second[3]) - maximum(first[1], second[1]), ZERO)


def compute_iou(first: Box, second: Box) -> Number:
    intersection = compute_intersection_area(first, second)
    return intersection / (compute_area(first) + compute_area(second) - intersection + _EPSILON)


def is_iou_above(first: Box, second: Box, iou_threshold: Number) -> Number:
    """Return whether IoU exceeds `iou_threshold`. No division, so empty boxes are safe."""
    intersection = compute_intersection_area(first, second)
    return intersection > maximum(
        iou_threshold * (compute_area(first) + compute_area(second) - intersection), ZERO
    )


def decode_angle_logit(logit: Number) -> Number:
    return (sigmoid(logit) - _QUARTER) * _PI


def rotate_box(box: Box, pivot: Any, angle: Number) -> Box:
    """Rotate the box's center about `pivot`. Rotated boxes are stored as unrotated corners."""
    dx, dy = (box[0] + box[2]) * HALF - pivot[0], (box[1] + box[3]) * HALF - pivot[1]
    cosine, sine = cos(angle), sin(angle)
    x, y = pivot[0] + dx * cosine - dy * sine, pivot[1] + dx * sine + dy * cosine
    return compute_corners(x, y, box[2] - box[0], box[3] - box[1])


def compute_bounding_box(x: Number, y: Number, width: Number, height: Number, angle: Number) -> Box:
    """Return the axis-aligned corners that enclose a rotated box."""
    cosine, sine, width, height = abs(cos(angle)), abs(sin(angle)), abs(width), abs(height)
    return compute_corners(x, y, width * cosine + height * sine, width * sine + height * cosine)


def _clamp_symmetric(value: Number, limit: Number) -> Number:
    return minimum(maximum(value, -limit), limit)


def _integrate_edge(x: Number, y: Number, edge: Any, half_size: Any) -> Number:
    """Integrate x dy along `edge` from (x, y), with both coordinates clamped to `half_size`."""
    start_y, end_y = _clamp_symmetric(y, half_size[1]), _clamp_symmetric(y + edge[1], half_size[1])
    slope = edge[1] / (edge[1] * edge[1] + _EPSILON)
    start_x = x + edge[0] * clamp((start_y - y) * slope, ONE)
    end_x = x + edge[0] * clamp((end_y - y) * slope, ONE)
    low, high = minimum(start_x, end_x), maximum(start_x, end_x)
    span = high - low + _EPSILON
    fraction_below, fraction_above = (
        clamp((-half_size[0] - low) / span, ONE),
        clamp((high - half_size[0]) / span, ONE),
    )
    mean_inside = (
        _clamp_symmetric(low, half_size[0]) + _clamp_symmetric(high, half_size[0])
    ) * HALF
    return (end_y - start_y) * (
        (fraction_above - fraction_below) * half_size[0]
        + (ONE - fraction_below - fraction_above) * mean_inside
    )


def is_rotated_iou_above(
    first: Box, first_rotation: Any, second: Box, second_rotation: Any, iou_threshold: Number
) -> Number:
    """Return whether the exact IoU of two rotated boxes exceeds `iou_threshold`.

    Each rotation is (cosine, sine). The second box's outline, clamped to the first box, encloses
    exactly their intersection. Unlike polygon clipping, this has no special case for coincident
    edges.
    """
    half_size = (
        maximum(first[2] - first[0], ZERO) * HALF,
        maximum(first[3] - first[1], ZERO) * HALF,
    )
    width, height = maximum(second[2] - second[0], ZERO), maximum(second[3] - second[1], ZERO)
    dx = (second[0] + second[2] - first[0] - first[2]) * HALF
    dy = (second[1] + second[3] - first[1] - first[3]) * HALF
    cosine = second_rotation[0] * first_rotation[0] + second_rotation[1] * first_rotation[1]
    sine = second_rotation[1] * first_rotation[0] - second_rotation[0] * first_rotation[1]
    width_edge, height_edge = (width * cosine, width * sine), (-height * sine, height * cosine)
    x = dx * first_rotation[0] + dy * first_rotation[1] - (width_edge[0] + height_edge[0]) * HALF
    y = dy * first_rotation[0] - dx * first_rotation[1] - (width_edge[1] + height_edge[1]) * HALF
    intersection = _integrate_edge(x, y, width_edge, half_size) + _integrate_edge(
        x + width_edge[0], y + width_edge[1], height_edge, half_size
    )
    intersection = (
        intersection
        - _integrate_edge(x, y, height_edge, half_size)
        - _integrate_edge(x + height_edge[0], y + height_edge[1], width_edge, half_size)
    )
    union = compute_area(first) + compute_area(second) - intersection
    return (
        (intersection > maximum(iou_threshold, _MIN_ROTATED_IOU) * union)
        & (intersection > ZERO)
        & (iou_threshold < ONE)
    )


def decode_keypoint(
    value: Number, cell: Number, stride: Number, unit: Number, coding: Any
) -> Number:
    """Return one keypoint coordinate in input pixels. `coding` is (gain, offset)."""
    return value * coding[0] * unit + (cell + coding[1]) * stride


def decode_box_keypoint(value: Number, gain: Number, start: Number, end: Number) -> Number:
    """Return a coordinate that is coded as a fraction of the box side from `start` to `end`."""
    return start + value * gain * (end - start)


def map_to_frame(coordinate: Number, padding: Number, scale: Number, extent: Number) -> Number:
    """Map a coordinate from input pixels to frame pixels, clamped to [0, `extent`]."""
    return clamp((coordinate - padding) * scale, extent)


def _interpolate_linear(first: Number, second: Number, weight: Number) -> Number:
    return shift_right(first * WEIGHT_ONE + (second - first) * weight, 4)


def interpolate_bilinear(samples: Box, x_weight: Number, y_weight: Number) -> Number:
    """Interpolate `samples`: upper left, upper right, lower left and lower right.

    Rounding matches OpenCV's resize, which produced the images that detectors are trained on.
    """
    upper = shift_right(
        _interpolate_linear(samples[0], samples[1], x_weight) * (WEIGHT_ONE - y_weight), 16
    )
    lower = shift_right(_interpolate_linear(samples[2], samples[3], x_weight) * y_weight, 16)
    return np.float32(shift_right(upper + lower + 2, 2))


def convert_color(first: Number, second: Number, third: Number, weights: Any) -> Number:
    """Return one output channel from a frame's three. `weights` ends with a constant term."""
    return clamp(
        first * weights[0] + second * weights[1] + third * weights[2] + weights[3], MAX_PIXEL_VALUE
    )


def compute_resize_taps(index: Number, source_extent: Number, extent: Number) -> tuple[Number, ...]:
    """Return the two source indices of resized pixel `index`, and the second one's weight.

    Integer arithmetic is exact, so every device selects the same pixels.
    """
    position = maximum((2 * index + 1) * source_extent - extent, 0)
    first = position // (2 * extent)
    weight = ((position - first * 2 * extent) * WEIGHT_ONE + extent) // (2 * extent)
    return first, minimum(first + 1, source_extent - 1), weight
