"""Color conversion and pyramid sampling on CUDA, shared by the cascade and HOG kernels.

In those kernels, the grid's y index selects a band, and x is a grid-stride loop over it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from boxwright.kernels.cuda.letterbox import read_channel
from boxwright.kernels.cuda.tables import SCAN_TASK
from boxwright.kernels.jit import as_pointer, device_function, get_record
from boxwright.kernels.pyramid import (
    compute_level_taps,
    convert_pixel,
    interpolate,
    round_interpolated,
)


def planes(table: Any) -> None:
    image = get_record(table, 0, SCAN_TASK).image
    for index in range(cuda.grid(1), image.plane_bytes, cuda.gridsize(1)):
        x, y, frame = index % image.width, index // image.width, image.frame
        first, second = read_channel(frame, 0, x, y), read_channel(frame, 1, x, y)
        third = read_channel(frame, 2, x, y)
        for plane in range(image.planes):
            value = convert_pixel(first, second, third, image.weights[plane])
            as_pointer(image.address, np.uint8)[plane * image.plane_bytes + index] = value


@device_function
def sample_level(image: Any, band: Any, plane: Any, x: Any, y: Any) -> Any:
    left, right, x_weight = compute_level_taps(band.left + x, image.width, band.width)
    top, bottom, y_weight = compute_level_taps(band.top + y, image.height, band.height)
    start = image.address + plane * image.plane_bytes
    upper = as_pointer(start + top * image.pitch, np.uint8)
    lower = as_pointer(start + bottom * image.pitch, np.uint8)
    above = interpolate(np.int64(upper[left]), np.int64(upper[right]), x_weight)
    return round_interpolated(
        interpolate(
            above, interpolate(np.int64(lower[left]), np.int64(lower[right]), x_weight), y_weight
        )
    )
