"""Rotated NMS, keypoints and masks on the CPU. Compiled only for models that have them."""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.core.formulas import HALF, ZERO, cos, is_rotated_iou_above, sin
from boxwright.kernels import decode
from boxwright.kernels.cpu.postprocess import gather_detections, select_candidates
from boxwright.kernels.cpu.suppress import sort_keys
from boxwright.kernels.extras import compute_mask_logit, find_anchor_slice, write_extras
from boxwright.kernels.head_plan import FLOAT32, MASK_WEIGHTS
from boxwright.kernels.jit import as_pointer, cpu_kernel, get_address, keep_alive


@cpu_kernel
def postprocess_rotated_frame(
    anchor_slices: Any, param_records: Any, class_mask: Any, inverse_transform: Any
) -> Any:
    """Like `postprocess_frame`, with NMS on the IoU of rotated boxes."""
    params, last_slice = param_records[0], anchor_slices[len(anchor_slices) - 1]
    boxes = np.empty((last_slice.first_cell + last_slice.cells, 4), np.float32)
    keys = sort_keys(select_candidates(anchor_slices, params, class_mask, boxes))
    max_count, kept_count = min(len(keys), params.max_det), np.int64(0)
    # Corners, rotation, NMS group, and the circumscribed circle.
    kept = np.empty((max_count, 10), np.float32)
    for key in keys:
        if kept_count == max_count:
            break
        global_cell, class_id = decode.decode_key_position(key, params.class_span)
        anchor_slice, box = (
            find_anchor_slice(get_address(anchor_slices), len(anchor_slices), global_cell),
            decode.get_box(boxes, global_cell),
        )
        angle = decode.read_angle(anchor_slice, params, global_cell - anchor_slice.first_cell)
        rotation, group = (cos(angle), sin(angle)), np.float32(0 if params.agnostic else class_id)
        x, y = (box[0] + box[2]) * HALF, (box[1] + box[3]) * HALF
        radius, is_suppressed = np.hypot(box[2] - x, box[3] - y), False
        for other in range(kept_count if params.suppress else 0):
            dx, dy, radius_sum = (
                kept[other, 7] - x,
                kept[other, 8] - y,
                kept[other, 9] + radius,
            )
            if kept[other, 6] == group and dx * dx + dy * dy < radius_sum * radius_sum:
                other_box, other_rotation = (
                    decode.get_box(kept, other),
                    (kept[other, 4], kept[other, 5]),
                )
                if is_rotated_iou_above(other_box, other_rotation, box, rotation, params.iou):
                    is_suppressed = True
                    break
        if not is_suppressed:
            for side in range(4):
                kept[kept_count, side] = box[side]
            kept[kept_count, 4], kept[kept_count, 5], kept[kept_count, 6] = (
                rotation[0],
                rotation[1],
                group,
            )
            kept[kept_count, 7], kept[kept_count, 8], kept[kept_count, 9] = (
                x,
                y,
                radius,
            )
            keys[kept_count], kept_count = key, kept_count + 1
    return gather_detections(keys, kept_count, boxes, params, inverse_transform)


@cpu_kernel
def decode_extras(
    anchor_slices: Any, param_records: Any, global_cells: Any, inverse_transform: Any
) -> Any:
    """Return float32 [len(global_cells), extra_columns], with rows as in `write_extras`."""
    params = param_records[0]
    rows = np.empty((len(global_cells), params.extra_columns), np.float32)
    for index, global_cell in enumerate(global_cells):
        anchor_slice = find_anchor_slice(
            get_address(anchor_slices), len(anchor_slices), global_cell
        )
        out = get_address(rows) + 4 * index * params.extra_columns
        write_extras(
            anchor_slice, params, global_cell - anchor_slice.first_cell, inverse_transform, out
        )
    return rows


@cpu_kernel
def compute_mask_logits(prototypes: Any, weights: Any, windows: Any, logits: Any) -> None:
    anchor_slice, weight_count = prototypes[0], weights.shape[1]
    is_planar = (
        anchor_slice.dtype_code[MASK_WEIGHTS] == FLOAT32
        and anchor_slice.cell_step[MASK_WEIGHTS] == 1
    )
    for index, window in enumerate(windows):
        mask_weights, width = (
            as_pointer(get_address(weights) + 4 * index * weight_count, np.float32),
            window.width,
        )
        for y in range(window.height):
            first_cell = (window.top + y) * anchor_slice.grid_width + window.left
            out = as_pointer(get_address(logits) + 4 * (window.start + y * width), np.float32)
            for x in range(width):
                out[x] = (
                    ZERO
                    if is_planar
                    else compute_mask_logit(
                        anchor_slice, mask_weights, weight_count, first_cell + x
                    )
                )
            for plane in range(weight_count if is_planar else 0):
                start = first_cell + plane * anchor_slice.column_step[MASK_WEIGHTS]
                row, weight = (
                    as_pointer(anchor_slice.address[MASK_WEIGHTS] + 4 * start, np.float32),
                    mask_weights[plane],
                )
                for x in range(width):
                    out[x] += weight * row[x]
    keep_alive(weights, logits)
