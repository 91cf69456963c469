"""Decodes one cell of a head. The CPU and CUDA kernels differ only in their loops.

A candidate is a 64-bit key. Ascending keys are descending scores, with ties ordered by cell and
then by class.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.core import formulas
from boxwright.core.formulas import ONE, ZERO, Box
from boxwright.kernels import head_plan
from boxwright.kernels.head_plan import ANGLE, BACKGROUND, BOX, CLASS_ID, OBJECTNESS, SCORES, SIZE
from boxwright.kernels.jit import as_pointer, bits_to_float, device_function, float_to_bits

NEGATIVE_INFINITY = np.float32(-np.inf)
NO_KEY = -1
_HALF_TO_FLOAT = np.float32(2.0**112)  # The difference between the two exponent biases.
_MAX_SCORE_BITS = 0x7FFFFFFF


@device_function
def _half_to_float(bits: Any) -> Any:
    magnitude, sign = (bits & 0x7FFF) << 13, (bits & 0x8000) << 16
    if magnitude >= 0x0F800000:
        return bits_to_float(sign | magnitude | 0x7F800000)
    return bits_to_float(sign | magnitude) * _HALF_TO_FLOAT


@device_function
def _sign_extend(bits: Any, sign_bit: Any) -> Any:
    return (np.int64(bits) ^ sign_bit) - sign_bit


@device_function
def read_value(anchor_slice: Any, field: int, cell: int, column: int) -> Any:
    """Return one element of a field as float32, dequantized if the tensor is an integer."""
    address, dtype_code = anchor_slice.address[field], anchor_slice.dtype_code[field]
    index = cell * anchor_slice.cell_step[field] + column * anchor_slice.column_step[field]
    if dtype_code == head_plan.FLOAT32:
        return np.float32(as_pointer(address, np.float32)[index])
    if dtype_code == head_plan.FLOAT16:
        return _half_to_float(np.int64(as_pointer(address, np.uint16)[index]))
    if dtype_code >= head_plan.UINT16:
        integer = _sign_extend(
            as_pointer(address, np.uint16)[index], 0x8000 * (dtype_code == head_plan.INT16)
        )
    elif dtype_code >= head_plan.UINT8:
        integer = _sign_extend(
            as_pointer(address, np.uint8)[index], 0x80 * (dtype_code == head_plan.INT8)
        )
    elif dtype_code == head_plan.INT32:
        integer = np.int64(as_pointer(address, np.int32)[index])
    else:
        integer = np.int64(as_pointer(address, np.int64)[index])
    return (np.float32(integer) - anchor_slice.zero_point[field]) * anchor_slice.scale[field]


@device_function
def is_finite(value: Any) -> Any:
    return value - value == ZERO


@device_function
def read_objectness(anchor_slice: Any, cell: int) -> Any:
    """Return the cell's objectness, or zero if no class can pass the threshold."""
    if anchor_slice.address[OBJECTNESS] == 0:
        return ONE
    raw_value = read_value(anchor_slice, OBJECTNESS, cell, 0)
    if raw_value > anchor_slice.raw_objectness_threshold and is_finite(raw_value):
        # An IoU regressor has no sigmoid, and may exceed 1.
        return formulas.minimum(
            formulas.apply_activation(raw_value, anchor_slice.activated[OBJECTNESS]), ONE
        )
    return ZERO


@device_function
def find_best_column(
    anchor_slice: Any, cell: int, first: int, end: int, step: int
) -> tuple[Any, int]:
    """Return the maximum raw score in range(first, end, step), and its first column."""
    best_value, best_column = NEGATIVE_INFINITY, first
    for column in range(first, end, step):
        raw_value = read_value(anchor_slice, SCORES, cell, column)
        if raw_value > best_value:
            best_value, best_column = raw_value, column
    return best_value, best_column


@device_function
def _compute_softmax(anchor_slice: Any, params: Any, cell: int, raw_value: Any) -> Any:
    """Most cells fail against the background logit alone, which avoids the full sum."""
    margin = raw_value - read_value(anchor_slice, BACKGROUND, cell, 0)
    if not margin > params.softmax_threshold:
        return ZERO
    total = formulas.exp(-margin)
    for column in range(params.score_columns):
        total += formulas.exp(read_value(anchor_slice, SCORES, cell, column) - raw_value)
    return ONE / total


@device_function
def _is_peak(anchor_slice: Any, cell: int, column: int, raw_value: Any) -> Any:
    """Return whether no cell of the 3x3 window around `cell` has a higher score in `column`."""
    width = anchor_slice.grid_width
    x = np.int64(np.uint32(cell) % np.uint32(width))
    for row_center in range(cell - width, cell + width + 1, width):
        if 0 <= row_center < anchor_slice.cells:
            for neighbor in range(row_center - (x > 0), row_center + 1 + (x + 1 < width)):
                if read_value(anchor_slice, SCORES, neighbor, column) > raw_value:
                    return False
    return True


@device_function
def compute_candidate_key(
    anchor_slice: Any,
    params: Any,
    class_mask: Any,
    cell: int,
    column: int,
    raw_value: Any,
    objectness: Any,
) -> int:
    """Return the key for one raw score of a cell, or NO_KEY if it is filtered out."""
    if not (raw_value > anchor_slice.raw_score_threshold and is_finite(raw_value)):
        return NO_KEY
    if params.peaks_only and not _is_peak(anchor_slice, cell, column, raw_value):
        return NO_KEY
    class_id: Any = column
    if anchor_slice.address[CLASS_ID]:
        raw_class_id = read_value(anchor_slice, CLASS_ID, cell, 0)
        if not ZERO <= raw_class_id < np.float32(params.class_span):
            return NO_KEY
        class_id = np.int64(raw_class_id + formulas.HALF)
    if anchor_slice.address[BACKGROUND]:
        score = _compute_softmax(anchor_slice, params, cell, raw_value) * objectness
    else:
        score = formulas.apply_activation(raw_value, anchor_slice.activated[SCORES]) * objectness
    if params.root_scores:
        score = formulas.sqrt(formulas.maximum(score, ZERO))
    if not (score > params.conf and class_id < params.class_span and class_mask[class_id]):
        return NO_KEY
    return encode_key(score, (anchor_slice.first_cell + cell) * params.class_span + class_id)


@device_function
def encode_key(score: Any, position: int) -> int:
    """Pack a score and a position. Positive floats have the same order as their bit patterns."""
    return (_MAX_SCORE_BITS - float_to_bits(score)) << 32 | position


@device_function
def decode_key_score(key: int) -> Any:
    return bits_to_float(_MAX_SCORE_BITS - (key >> 32))


@device_function
def decode_key_position(key: int, class_span: int) -> tuple[Any, Any]:
    """Return the key's global cell index and class id."""
    position, span = np.uint32(key & 0xFFFFFFFF), np.uint32(class_span)
    cell = np.int64(position // span)
    return cell, np.int64(position) - cell * class_span


@device_function
def read_box_value(anchor_slice: Any, params: Any, cell: int, side: int) -> Any:
    """Return one of four box values. Binned distances (DFL) give their softmax expectation."""
    if params.box_form != formulas.DISTANCES or params.bins == 1:
        field, column = BOX, side ^ params.y_first
        if side >= 2 and anchor_slice.address[SIZE]:
            field, column = SIZE, column - 2
        return read_value(anchor_slice, field, cell, column)
    max_logit, total, moment = NEGATIVE_INFINITY, ZERO, ZERO
    for index in range(params.bins):
        max_logit = formulas.maximum(
            read_value(anchor_slice, BOX, cell, side * params.bins + index), max_logit
        )
    for index in range(params.bins):
        weight = formulas.exp(
            read_value(anchor_slice, BOX, cell, side * params.bins + index) - max_logit
        )
        total += weight
        moment += weight * np.float32(index)
    return moment / total


@device_function
def read_angle(anchor_slice: Any, params: Any, cell: int) -> Any:
    if not params.is_rotated:
        return ZERO
    raw_value = read_value(anchor_slice, ANGLE, cell, 0)
    return formulas.decode_angle_logit(raw_value) if params.angle_is_logit else raw_value


@device_function
def get_grid_position(anchor_slice: Any, cell: int) -> tuple[Any, Any]:
    """Return the cell's (column, row) as float32."""
    row = np.int64(np.uint32(cell) // np.uint32(anchor_slice.grid_width))
    return np.float32(cell - row * anchor_slice.grid_width), np.float32(row)


@device_function
def decode_box(anchor_slice: Any, params: Any, cell: int, values: Box) -> Box:
    """Return corners in input pixels. A non-finite value gives a non-finite box."""
    angle = read_angle(anchor_slice, params, cell)
    if not is_finite(values[0] + values[1] + values[2] + values[3] + angle):
        return NEGATIVE_INFINITY, NEGATIVE_INFINITY, NEGATIVE_INFINITY, NEGATIVE_INFINITY
    if params.box_form >= formulas.CORNERS:
        return formulas.convert_to_corners(
            params.box_form, values, (anchor_slice.box_unit[0], anchor_slice.box_unit[1])
        )
    position, anchor = (
        get_grid_position(anchor_slice, cell),
        (anchor_slice.anchor_width, anchor_slice.anchor_height),
    )
    level = (
        anchor_slice.stride,
        anchor_slice.center_gain,
        *anchor,
        anchor_slice.cell_center,
        anchor_slice.size_gain,
        anchor_slice.stride_y,
        anchor_slice.cell_center_y,
    )
    box = formulas.decode_grid_box(
        params.box_form, values, anchor_slice.activated[BOX], position, level
    )
    if params.is_rotated and params.box_form >= formulas.DISTANCES:
        return formulas.rotate_box(box, formulas.compute_cell_center(position, level), angle)
    return box


@device_function
def is_finite_box(box: Box) -> Any:
    return is_finite(formulas.compute_area(box))


@device_function
def get_box(boxes: Any, index: int) -> Box:
    return boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]


@device_function
def map_coordinate_to_frame(coordinate: Any, side: int, inverse_transform: Any) -> Any:
    axis = side & 1
    return formulas.map_to_frame(
        coordinate,
        inverse_transform[0, axis],
        inverse_transform[1, axis],
        inverse_transform[2, axis],
    )
