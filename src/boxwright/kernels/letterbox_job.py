"""The record that describes a letterbox kernel's source and destination, on any device."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from boxwright.core.frame import Frame
from boxwright.core.geometry import LetterboxTransform
from boxwright.core.input_spec import InputSpec
from boxwright.core.pixel_formats import FORMATS, compute_color_matrix

# Channel c of pixel (x, y) is at address[c] + (y >> shift_y[c]) * pitch[c] + (x >> shift_x[c]) *
# step[c]. Input plane p is convert_color(channels, weights[p]) * gain[p] + bias[p]. If the weights
# are a permutation, channel c goes to plane[c]; otherwise plane[c] is -1.
LETTERBOX_JOB = np.dtype(
    [
        (pixel_format, "i8", 3)
        for pixel_format in ("address", "pitch", "step", "shift_x", "shift_y", "plane")
    ]
    + [
        (pixel_format, "i8")
        for pixel_format in ("frame_width", "frame_height", "width", "height", "left", "top")
    ]
    + [("weights", "f4", (3, 4)), ("gain", "f4", 3), ("bias", "f4", 3), ("pad", "f4", 3)],
    align=True,
)


def create_letterbox_job(
    frame: Frame, transform: LetterboxTransform, input_spec: InputSpec
) -> np.ndarray:
    """Return one LETTERBOX_JOB record. It holds addresses, so `frame` must outlive it."""
    strides = tuple([plane.strides for plane in frame.planes])
    template, offsets = create_job_template(
        frame.format, frame.matrix, frame.range, strides, transform, input_spec
    )
    words = template.copy()
    for channel, (plane, offset) in enumerate(offsets):
        words[channel] = frame.planes[plane].address + offset
    return words.view(LETTERBOX_JOB)


@functools.lru_cache(maxsize=256)
def create_job_template(
    pixel_format: str,
    matrix: str | None,
    value_range: str,
    strides: tuple[tuple[int, ...], ...],
    transform: LetterboxTransform,
    input_spec: InputSpec,
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return the record without addresses, as int64, and each channel's (plane, byte offset)."""
    jobs = np.zeros(1, LETTERBOX_JOB)
    job: Any = jobs[0]
    layout, offsets = FORMATS[pixel_format], []
    for index, channel in enumerate(layout.channels):
        pitch, step, byte_step = strides[channel.plane]
        is_subsampled = layout.planes[channel.plane].is_subsampled
        offsets.append((channel.plane, channel.first_pixel * step + channel.byte * byte_step))
        job["pitch"][index], job["step"][index] = pitch, step * (1 + channel.is_paired)
        job["shift_x"][index], job["shift_y"][index] = (
            is_subsampled or channel.is_paired,
            is_subsampled,
        )
    job["frame_width"], job["frame_height"] = transform.frame_size
    job["width"], job["height"] = transform.resized_size
    job["left"], job["top"] = transform.offset

    job["weights"] = compute_color_matrix(matrix, value_range, input_spec.channels)
    job["plane"] = (
        {"rgb": (0, 1, 2), "bgr": (2, 1, 0)}.get(input_spec.channels, -1) if not matrix else -1
    )
    job["gain"], job["bias"] = input_spec.compute_gain_and_bias()
    job["pad"] = input_spec.pad * job["gain"] + job["bias"]
    return jobs.view(np.int64), offsets
