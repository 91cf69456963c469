"""Candidate selection and decoding on CUDA.

Several threads split a cell's classes, and four split its box values.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from boxwright.core.formulas import ZERO
from boxwright.kernels import decode
from boxwright.kernels.cuda.tables import BOX_BYTES, POSTPROCESS_TASK, SELECT_CELLS, SELECT_LANES
from boxwright.kernels.extras import find_anchor_slice
from boxwright.kernels.head_plan import SCORES
from boxwright.kernels.jit import as_pointer, get_record


def select(table: Any) -> None:
    """Append each candidate's key, in any order, and store its cell's box."""
    best_values = cuda.shared.array((SELECT_LANES, SELECT_CELLS), np.float32)
    best_columns = cuda.shared.array((SELECT_LANES, SELECT_CELLS), np.int32)
    pass_counts = cuda.shared.array((SELECT_LANES, SELECT_CELLS), np.int32)
    box_values = cuda.shared.array((SELECT_CELLS, 4), np.float32)

    task = get_record(table, cuda.blockIdx.y, POSTPROCESS_TASK)
    params, class_mask = task.rules, as_pointer(task.allowed, np.uint8)
    x, lane, column_count = cuda.threadIdx.x, cuda.threadIdx.y, params.score_columns
    global_cell = cuda.blockIdx.x * SELECT_CELLS + x
    anchor_slice = find_anchor_slice(task.anchor_slices, task.slice_count, global_cell)
    cell = global_cell - anchor_slice.first_cell
    objectness = decode.read_objectness(anchor_slice, cell) if cell < anchor_slice.cells else ZERO

    raw_value, column, pass_count = decode.NEGATIVE_INFINITY, 0, 0
    if objectness > ZERO and params.multi_label:
        for column in range(lane, column_count, SELECT_LANES):
            raw_value = decode.read_value(anchor_slice, SCORES, cell, column)
            key = decode.compute_candidate_key(
                anchor_slice, params, class_mask, cell, column, raw_value, objectness
            )
            pass_count += key != decode.NO_KEY
    elif objectness > ZERO:
        raw_value, column = decode.find_best_column(
            anchor_slice, cell, lane, column_count, SELECT_LANES
        )
    best_values[lane, x], best_columns[lane, x], pass_counts[lane, x] = (
        raw_value,
        column,
        pass_count,
    )
    cuda.syncthreads()

    is_active = 0
    for other_lane in range(SELECT_LANES):
        is_active += pass_counts[other_lane, x]
        if best_values[other_lane, x] > raw_value or (
            best_values[other_lane, x] == raw_value and best_columns[other_lane, x] < column
        ):
            raw_value, column = best_values[other_lane, x], best_columns[other_lane, x]
    key = decode.NO_KEY
    if objectness > ZERO and not params.multi_label:
        key = decode.compute_candidate_key(
            anchor_slice, params, class_mask, cell, column, raw_value, objectness
        )
        is_active = key != decode.NO_KEY
    if is_active and lane < 4:
        box_values[x, lane] = decode.read_box_value(anchor_slice, params, cell, lane)
    cuda.syncthreads()

    if not is_active:
        return
    box = decode.decode_box(anchor_slice, params, cell, decode.get_box(box_values, x))
    if not decode.is_finite_box(box):
        return
    keys, counter = as_pointer(task.keys, np.int64), task.counter
    if lane == 0:
        boxes = as_pointer(task.boxes + BOX_BYTES * global_cell, np.float32)
        boxes[0], boxes[1], boxes[2], boxes[3] = box
        boxes[4] = decode.read_angle(anchor_slice, params, cell)
        if not params.multi_label:
            keys[cuda.atomic.add(counter, 0, 1)] = key
    for column in range(lane, column_count if pass_count else 0, SELECT_LANES):
        raw_value = decode.read_value(anchor_slice, SCORES, cell, column)
        key = decode.compute_candidate_key(
            anchor_slice, params, class_mask, cell, column, raw_value, objectness
        )
        if key != decode.NO_KEY:
            keys[cuda.atomic.add(counter, 0, 1)] = key
