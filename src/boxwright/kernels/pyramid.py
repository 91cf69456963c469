"""Image pyramid records, color conversion and resizing, shared by every device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from boxwright.core.frame import Frame
from boxwright.core.geometry import compute_letterbox
from boxwright.core.input_spec import InputSpec
from boxwright.core.pixel_formats import FORMATS, compute_rgb_matrix
from boxwright.kernels.elementwise import multiply_rounded
from boxwright.kernels.jit import device_function
from boxwright.kernels.letterbox_job import LETTERBOX_JOB, create_letterbox_job

# A frame and its converted uint8 planes: gray, or blue, green and red. On a GPU the planes are
# `plane_bytes` apart; on a CPU they are interleaved.
IMAGE = np.dtype(
    [("frame", LETTERBOX_JOB), ("weights", "i4", (3, 4))]
    + [(name, "i8") for name in ("address", "pitch", "plane_bytes", "width", "height", "planes")],
    align=True,
)
# A horizontal band of one pyramid level of size `width` x `height`. It covers `columns` x `rows`
# pixels from (`left`, `top`), and `window_columns` x `window_rows` windows. A row is stored as
# `phases` segments of `phase_length` elements: see `get_column_offset`. `scratch_offset` locates
# the band's intermediate results in device memory.
BAND = np.dtype(
    [(name, "i8") for name in ("level", "width", "height", "left", "top", "columns", "rows")]
    + [
        (name, "i8")
        for name in ("window_columns", "window_rows", "phases", "phase_length", "scratch_offset")
    ]
)
# An accepted window. `x` and `y` count window strides from the band's top left corner.
HIT = np.dtype([("band", "i4"), ("x", "i4"), ("y", "i4"), ("score", "f8")], align=True)

_COLOR_BITS = 15
_GRAY_WEIGHTS = (9798, 19235, 3735)  # OpenCV's weights of red, green and blue.
_PLACEHOLDER_INPUT_SPEC = InputSpec("", (1, 1))


def count_planes(frame: Frame, is_color: bool) -> int:
    return 3 if is_color and frame.format != "grey" else 1


def create_image_record(frame: Frame, is_color: bool, address: int) -> np.ndarray:
    """Return one IMAGE record whose planes are contiguous at `address`."""
    record, (width, height) = np.zeros(1, IMAGE), frame.size
    record["frame"] = create_letterbox_job(
        frame, compute_letterbox(frame.size, frame.size, "stretch"), _PLACEHOLDER_INPUT_SPEC
    )
    weights = compute_rgb_matrix(frame.matrix, frame.range)[::-1] * (1 << _COLOR_BITS)
    if not is_color and FORMATS[frame.format].is_yuv:
        gain, black_level = weights[0, 0], 16 * (frame.range == "limited")
        weights[0] = gain, 0, 0, -gain * black_level
    elif not is_color:
        weights[0] = *_GRAY_WEIGHTS, 0
    record["weights"] = np.rint(weights + np.array([0, 0, 0, 1 << _COLOR_BITS - 1]))
    plane_count = count_planes(frame, is_color)
    record.view(np.int64)[-6:] = address, width, width * height, width, height, plane_count
    return record


@device_function
def convert_pixel(first: Any, second: Any, third: Any, weights: Any) -> Any:
    weighted_sum = np.int32(
        first * weights[0] + second * weights[1] + third * weights[2] + weights[3]
    )
    return min(max(np.int32(weighted_sum >> _COLOR_BITS), np.int32(0)), np.int32(255))


@device_function
def get_column_offset(x: Any, band: Any) -> Any:
    """Polyphase layout: columns one stride apart are adjacent, and so are adjacent windows."""
    return x % band.phases * band.phase_length + x // band.phases


@device_function
def reflect_index(index: Any, extent: Any) -> Any:
    """Reflect an out-of-range index without repeating the edge (OpenCV's BORDER_REFLECT_101)."""
    if 0 <= index < extent:
        return index
    period = max(2 * extent - 2, 1)
    wrapped_index = abs(index) % period
    return min(wrapped_index, period - wrapped_index)


@device_function
def compute_level_taps(index: Any, source_extent: Any, extent: Any) -> tuple[Any, Any, Any]:
    """Return the two source indices of a level's pixel, and the second one's weight in 256ths."""
    scale = 1.0 / (extent / source_extent)
    position = max(multiply_rounded(scale, reflect_index(index, extent) + 0.5) - 0.5, 0.0)
    first = min(np.int64(math.floor(position)), source_extent - 1)
    weight = np.int64(round((position - first) * 256)) if first < source_extent - 1 else 0
    return first, min(first + 1, source_extent - 1), weight


@device_function
def interpolate(first: Any, second: Any, weight: Any) -> Any:
    """Return 256 times the result. Nothing is rounded, so the order of the axes is free."""
    return first * 256 + (second - first) * weight


@device_function
def round_interpolated(value: Any) -> Any:
    """Scale and round a value that `interpolate` produced along both axes."""
    return (value + 32768) >> 16
