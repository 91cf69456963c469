"""Copies host frames to a CUDA device through pinned memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.formulas import compute_resize_taps
from boxwright.core.frame import Frame
from boxwright.core.pixel_formats import FORMATS
from boxwright.core.tensor_view import TensorView, compute_contiguous_strides
from boxwright.runtime.cuda import DeviceArray, Gpu, check_status


@functools.lru_cache(maxsize=256)
def select_rows(pixel_format: str, height: int, resized_height: int) -> list[np.ndarray] | None:
    """Return each plane's rows that a resize reads, or None if that saves no bytes.

    They are one or two for each resized row. 1080p to 360 rows reads a third of the frame.
    """
    near, far, weights = compute_resize_taps(np.arange(resized_height), height, resized_height)
    rows = np.column_stack([near, far]).ravel() if weights.any() else near
    planes = FORMATS[pixel_format].planes
    selected_size = sum(len(rows) * depth / (1 + is_subsampled) for depth, is_subsampled in planes)
    full_size = sum(height * depth / (1 + is_subsampled) ** 2 for depth, is_subsampled in planes)
    return (
        [rows >> is_subsampled for _, is_subsampled in planes]
        if selected_size < full_size
        else None
    )


class Uploader:
    """Owns the buffers of one frame. The previous upload must have completed before the next."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._capacity = gpu, 0

    def __call__(
        self, frame: Frame, stream: int, rows: Sequence[np.ndarray] | None = None
    ) -> Frame:
        """Return the frame on this GPU. With `rows`, its planes hold only those rows."""
        if frame.remote:
            raise Error('This frame is on an Intel GPU. Load a network with device="gpu".')
        if frame.on_gpu:
            for plane in frame.planes:
                self._gpu.validate_residency(plane, "The frame")
            return frame
        shapes = [
            (len(rows[index]), *plane.shape[1:]) if rows else plane.shape
            for index, plane in enumerate(frame.planes)
        ]
        size = sum(map(math.prod, shapes))
        if size > self._capacity:
            self._staging, self._capacity = self._gpu.allocate_pinned(size), size
            self._device = DeviceArray(self._gpu, (size,), np.uint8)
        planes, offset, address = [], 0, self._device.address
        for index, (pixels, shape) in enumerate(zip(frame.to_numpy(), shapes, strict=True)):
            staged = self._staging[offset : offset + math.prod(shape)].reshape(shape)
            if rows and pixels.flags.c_contiguous:  # `take` would copy any other array whole.
                pixels.take(rows[index], 0, staged, "clip")
            else:
                staged[...] = pixels[rows[index]] if rows else pixels
            strides = compute_contiguous_strides(shape, 1)
            planes.append(TensorView(address + offset, shape, strides, pixels.dtype, stream, None))
            offset += staged.size
        check_status(
            self._gpu.api.cuMemcpyHtoDAsync(address, self._staging.ctypes.data, size, stream)
        )
        return frame.with_planes(planes)
