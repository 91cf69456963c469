"""Generates the frames, videos and classic detectors that the checks run on."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from boxwright.core.frame import Frame
from boxwright.core.pixel_formats import FORMATS, compute_color_matrix, compute_rgb_matrix
from boxwright.kernels.cuda.upload import Uploader
from boxwright.runtime.cuda import Gpu, Stream, check_status

PATTERN_BOX = (160, 96, 256, 240)
_BACKGROUND_LEVEL = 128
# One stump, which passes a window whose left half is darker than its right half.
CASCADE_XML = """<?xml version="1.0"?>
<opencv_storage><cascade><stageType>BOOST</stageType><featureType>HAAR</featureType>
<height>24</height><width>24</width><featureParams><maxCatCount>0</maxCatCount></featureParams>
<stages><_><stageThreshold>0</stageThreshold><weakClassifiers><_>
<internalNodes>0 -1 0 0.8</internalNodes><leafValues>-1 1</leafValues>
</_></weakClassifiers></_></stages>
<features><_><rects><_>0 0 24 24 -1</_><_>12 0 12 24 2</_></rects></_></features>
</cascade></opencv_storage>
"""


def create_frame(rgb: np.ndarray, pixel_format: str) -> Frame:
    """`rgb` has an even width and height."""
    layout, (height, width) = FORMATS[pixel_format], rgb.shape[:2]
    values = rgb.astype(np.float32)
    if layout.is_yuv:
        weights = compute_rgb_matrix("bt601", "limited")
        values = (values - weights[:, 3]) @ np.linalg.inv(weights[:, :3]).T
    elif pixel_format == "grey":
        values = values @ compute_color_matrix(None, "full", "grey")[:, :3].T
    planes = [
        np.full((height >> is_subsampled, width >> is_subsampled, depth), 255, np.uint8)
        for depth, is_subsampled in layout.planes
    ]
    for index, (plane, byte, is_paired, first_pixel) in enumerate(layout.channels):
        step = 1 + layout.planes[plane].is_subsampled
        samples = values[::step, :: max(step, 1 + is_paired), index].round().clip(0, 255)
        planes[plane][:, first_pixel :: 1 + is_paired, byte] = samples
    return Frame(planes, pixel_format)


def upload_frame(frame: Frame, gpu: Gpu) -> Frame:
    with gpu:
        uploader, stream = Uploader(gpu), Stream(gpu)
        planes = uploader(frame, stream.handle).planes
        check_status(gpu.api.cuStreamSynchronize(stream.handle))
    return frame.with_planes([plane._replace(owner=(uploader, stream)) for plane in planes])


def create_pattern_frame() -> Frame:
    """A flat frame, with vertical stripes 12 pixels wide inside `PATTERN_BOX`."""
    left, top, right, bottom = PATTERN_BOX
    pixels = np.full((360, 480, 3), _BACKGROUND_LEVEL, np.uint8)
    pixels[top:bottom, left:right] = np.where(np.arange(right - left) // 12 % 2, 220, 30)[:, None]
    return Frame(pixels)


def create_hog_coefficients() -> np.ndarray:
    """A 64x128 detector of vertical edges, whose gradients fall in the first and the last bin."""
    weights = np.tile([1, 0, 0, 0, 0, 0, 0, 0, 1], 420) / 420
    return np.append(weights, -0.45)


def write_video(path: Path, rgb: np.ndarray, codec: str, pixel_format: str, length: int) -> Path:
    import av

    options = {"crf": "12", "preset": "ultrafast"}
    options |= {"x265-params": "log-level=none"} if codec == "libx265" else {}
    video_frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format=pixel_format)
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec, 30, options=options)
        context = stream.codec_context
        context.width, context.height = video_frame.width, video_frame.height
        context.pix_fmt = pixel_format
        for video_frame.pts in range(length):
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    return path
