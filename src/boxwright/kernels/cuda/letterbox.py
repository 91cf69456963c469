"""The letterbox kernel for CUDA: one thread per pixel of the network input."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from boxwright.core.formulas import (
    HALF,
    ZERO,
    compute_resize_taps,
    convert_color,
    interpolate_bilinear,
)
from boxwright.kernels.cuda.tables import PREPROCESS_TASK
from boxwright.kernels.jit import as_pointer, device_function, float_to_bits, get_record

_FLOAT_TO_HALF = np.float32(2.0**-112)  # The difference between the two exponent biases.


@device_function
def read_channel(job: Any, channel: int, x: Any, y: Any) -> Any:
    row = job.address[channel] + (y >> job.shift_y[channel]) * job.pitch[channel]
    return np.int32(as_pointer(row, np.uint8)[(x >> job.shift_x[channel]) * job.step[channel]])


@device_function
def _sample_channel(job: Any, channel: int, columns: Any, rows: Any) -> Any:
    (left, right, x_weight), (top, bottom, y_weight) = columns, rows
    upper = (read_channel(job, channel, left, top), read_channel(job, channel, right, top))
    lower = (read_channel(job, channel, left, bottom), read_channel(job, channel, right, bottom))
    return interpolate_bilinear(upper + lower, x_weight, y_weight)


@device_function
def _float_to_half_bits(value: Any) -> Any:
    bits = float_to_bits(value * _FLOAT_TO_HALF)
    magnitude = bits & 0x7FFFFFFF
    return (bits >> 16 & 0x8000) | (magnitude + 0xFFF + (magnitude >> 13 & 1)) >> 13


def letterbox(table: Any) -> None:
    task = get_record(table, cuda.blockIdx.z, PREPROCESS_TASK)
    x = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    y = cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    if x >= task.width or y >= task.height:
        return
    job = task.job
    is_inside = job.left <= x < job.left + job.width and job.top <= y < job.top + job.height
    first = second = third = ZERO
    if is_inside:
        columns = compute_resize_taps(x - job.left, job.frame_width, job.width)
        rows = compute_resize_taps(y - job.top, job.frame_height, job.height)
        if task.rows_per_sample:
            row = (y - job.top) * task.rows_per_sample
            rows = (row, row + task.rows_per_sample - 1, rows[2])
        first, second = (
            _sample_channel(job, 0, columns, rows),
            _sample_channel(job, 1, columns, rows),
        )
        third = _sample_channel(job, 2, columns, rows)
    for plane in range(task.planes):
        value = job.pad[plane]
        if is_inside:
            color = convert_color(first, second, third, job.weights[plane])
            value = color * job.gain[plane] + job.bias[plane]
        index = plane * task.plane_step + (y * task.width + x) * task.pixel_step
        if task.element_bytes == 4:
            as_pointer(task.out, np.float32)[index] = value
        elif task.element_bytes == 2:
            as_pointer(task.out, np.uint16)[index] = _float_to_half_bits(value)
        else:
            as_pointer(task.out, np.uint8)[index] = np.int32(value + HALF)
