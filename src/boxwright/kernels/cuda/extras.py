"""Angles, keypoints and masks of the kept detections, on CUDA."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from boxwright.kernels.cuda.tables import MASK_TASK, POSTPROCESS_TASK
from boxwright.kernels.extras import (
    MASK_WINDOW,
    compute_mask_logit,
    find_anchor_slice,
    write_extras,
)
from boxwright.kernels.jit import as_pointer, get_record


def extras(table: Any) -> None:
    """One block per frame, and one thread per detection."""
    task = get_record(table, cuda.blockIdx.x, POSTPROCESS_TASK)
    for index in range(cuda.threadIdx.x, as_pointer(task.out_count, np.int32)[0], cuda.blockDim.x):
        global_cell = np.int64(as_pointer(task.slots, np.int32)[index])
        anchor_slice = find_anchor_slice(task.anchor_slices, task.slice_count, global_cell)
        out = task.out_extras + 4 * index * task.rules.extra_columns
        write_extras(
            anchor_slice,
            task.rules,
            global_cell - anchor_slice.first_cell,
            task.inverse_transform,
            out,
        )


def masks(table: Any) -> None:
    """One block per detection, and one thread per logit."""
    task = get_record(table, 0, MASK_TASK)
    for index in range(cuda.blockIdx.x, task.count, cuda.gridDim.x):
        window, anchor_slice = get_record(task.windows, index, MASK_WINDOW), task.prototypes
        weights = as_pointer(task.weights + 4 * index * task.weight_count, np.float32)
        for offset in range(cuda.threadIdx.x, window.width * window.height, cuda.blockDim.x):
            x, y = window.left + offset % window.width, window.top + offset // window.width
            logit = compute_mask_logit(
                anchor_slice, weights, task.weight_count, y * anchor_slice.grid_width + x
            )
            as_pointer(task.logits, np.float32)[window.start + offset] = logit
