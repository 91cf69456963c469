"""Decodes a kept detection's optional outputs: angle, keypoints and mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.core import formulas
from boxwright.core.formulas import HALF, ONE, ZERO
from boxwright.kernels import decode
from boxwright.kernels.head_plan import ANCHOR_SLICE, ANGLE, KEYPOINTS, MASK_WEIGHTS
from boxwright.kernels.jit import as_pointer, device_function, get_record

# A detection's rectangle on the prototype grid, and the offset of its logits in the output.
MASK_WINDOW = np.dtype([(name, "i8") for name in ("left", "top", "width", "height", "start")])


@device_function
def find_anchor_slice(anchor_slices: Any, count: Any, global_cell: Any) -> Any:
    """Return the record that contains `global_cell`, from `count` records at an address."""
    slice_index = 0
    for index in range(1, count):
        slice_index += get_record(anchor_slices, index, ANCHOR_SLICE).first_cell <= global_cell
    return get_record(anchor_slices, slice_index, ANCHOR_SLICE)


@device_function
def _decode_cell_box(anchor_slice: Any, params: Any, cell: Any) -> Any:
    first_values = (
        decode.read_box_value(anchor_slice, params, cell, 0),
        decode.read_box_value(anchor_slice, params, cell, 1),
    )
    last_values = (
        decode.read_box_value(anchor_slice, params, cell, 2),
        decode.read_box_value(anchor_slice, params, cell, 3),
    )
    return decode.decode_box(anchor_slice, params, cell, first_values + last_values)


@device_function
def _write_rotated_box(
    anchor_slice: Any, params: Any, cell: Any, box: Any, inverse_transform: Any, out: Any
) -> None:
    out[0] = ((box[0] + box[2]) * HALF - inverse_transform[0, 0]) * inverse_transform[1, 0]
    out[1] = ((box[1] + box[3]) * HALF - inverse_transform[0, 1]) * inverse_transform[1, 1]
    scale = (inverse_transform[1, 0] + inverse_transform[1, 1]) * HALF
    out[2], out[3] = (box[2] - box[0]) * scale, (box[3] - box[1]) * scale
    out[4] = decode.read_angle(anchor_slice, params, cell)


@device_function
def write_extras(
    anchor_slice: Any, params: Any, cell: Any, inverse_transform: Any, address: Any
) -> None:
    """Write one float32 row at `address`: xywhr, (x, y, visibility) keypoints, mask weights.

    Coordinates are in frame pixels.
    """
    out, column = as_pointer(address, np.float32), 0
    box = (ZERO, ZERO, ZERO, ZERO)
    if anchor_slice.address[ANGLE] or params.keypoints_by_box:
        box = _decode_cell_box(anchor_slice, params, cell)
    if anchor_slice.address[ANGLE]:
        _write_rotated_box(anchor_slice, params, cell, box, inverse_transform, out)
        column = 5
    position, gain = decode.get_grid_position(anchor_slice, cell), params.keypoint_gain
    for point in range(params.keypoints):
        first_column, visibility = point * params.keypoint_columns, ONE
        if params.keypoint_columns == 3:
            visibility = decode.read_value(anchor_slice, KEYPOINTS, cell, first_column + 2)
            visibility = formulas.apply_activation(visibility, anchor_slice.activated[KEYPOINTS])
        for axis in range(2):
            value = decode.read_value(
                anchor_slice, KEYPOINTS, cell, first_column + (axis ^ params.y_first)
            )
            visibility = visibility if decode.is_finite(value + visibility) else ZERO
            if params.box_form >= formulas.CORNERS:
                value *= anchor_slice.box_unit[axis]
            elif params.keypoints_by_box:
                value = formulas.decode_box_keypoint(value, gain, box[axis], box[axis + 2])
            else:
                stride = anchor_slice.stride_y if axis else anchor_slice.stride
                anchor = anchor_slice.anchor_height if axis else anchor_slice.anchor_width
                unit = anchor if params.keypoints_by_anchor else stride
                coding = (gain, anchor_slice.keypoint_offset[axis])
                value = formulas.decode_keypoint(value, position[axis], stride, unit, coding)
            out[column + axis] = decode.map_coordinate_to_frame(value, axis, inverse_transform)
        out[column + 2], column = visibility, column + 3
    for index in range(params.mask_weights):
        out[column + index] = decode.read_value(anchor_slice, MASK_WEIGHTS, cell, index)


@device_function
def compute_mask_logit(prototypes: Any, weights: Any, count: Any, cell: Any) -> Any:
    """`prototypes` is an ANCHOR_SLICE record over the prototype grid."""
    total = ZERO
    for index in range(count):
        total += weights[index] * decode.read_value(prototypes, MASK_WEIGHTS, cell, index)
    return total
