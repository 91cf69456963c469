"""Decodes video on NVDEC through FFmpeg, and wraps the decoded frames without a copy."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from boxwright.core.errors import summarize_exception
from boxwright.core.tensor_view import DEFAULT_STREAM, TensorView
from boxwright.runtime.cuda import Gpu

_log = logging.getLogger("boxwright")
_SAMPLE_BYTES = {"nv12": 1, "p010le": 2, "p012le": 2, "p016le": 2}
_UINT8 = np.dtype(np.uint8)
# FFmpeg rejects a primary context that another library has already activated with other flags.
_DEVICE_OPTIONS: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}


def open_with_nvdec(open_container: Callable[..., Any], gpu: Gpu, name: str) -> Any:
    """Return a container whose decoders use NVDEC if it supports their codec."""
    hwaccel = HWAccel("cuda", gpu.ordinal, options=_DEVICE_OPTIONS, is_hw_owned=True)
    try:
        with gpu:
            hwaccel.create(av.Codec("h264", "r"))  # Separates device from source errors.
    except (av.FFmpegError, NotImplementedError) as cause:
        _log.debug("FFmpeg cannot use %s for %s: %s.", gpu.name, name, summarize_exception(cause))
        return open_container()
    with gpu:
        return open_container(hwaccel=hwaccel)


def is_on_gpu(av_frame: Any) -> bool:
    return av_frame.format.name == "cuda"


def describe_nv12_planes(av_frame: Any) -> list[TensorView] | None:
    """Return the planes of a 4:2:0 frame on the GPU, or None for other subsampling.

    P010 and P016 keep each sample's top 8 bits in its second byte, so they are NV12 with strides.
    FFmpeg writes on the default stream, and reuses the memory only once `av_frame` is released.
    """
    if not (sample_bytes := _SAMPLE_BYTES.get(av_frame.sw_format.name)):
        return None
    return [
        TensorView(
            plane.buffer_ptr + sample_bytes - 1,
            (plane.height, plane.width, channel_count),
            (plane.line_size, channel_count * sample_bytes, sample_bytes),
            _UINT8,
            DEFAULT_STREAM,
            av_frame,
        )
        for channel_count, plane in enumerate(av_frame.planes, 1)
    ]


def download_frame(av_frame: Any) -> Any:
    return av_frame.reformat(format=av_frame.sw_format.name)
