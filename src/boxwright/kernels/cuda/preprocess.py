"""The host's side of the CUDA letterbox kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from boxwright.core.frame import Frame
from boxwright.core.geometry import LetterboxTransform
from boxwright.core.input_spec import InputSpec
from boxwright.core.tensor_view import TensorView
from boxwright.kernels.cuda import tables
from boxwright.kernels.cuda.launch import KernelGraph
from boxwright.kernels.cuda.upload import Uploader, select_rows
from boxwright.kernels.letterbox_job import LETTERBOX_JOB, create_job_template
from boxwright.runtime.cuda import Event, Gpu

_JOB_WORDS = LETTERBOX_JOB.itemsize // 8


class DeviceLetterbox:
    """Fills the first `frame_count` images of a batch from frames on the GPU or the host.

    `shape` is the batch's, in the layout of `input_spec`. `color_matrix` [channels, 4] maps
    (R, G, B, 1) to its channels, overriding the Spec's. It serves one thread, with `gpu` current.
    """

    def __init__(
        self,
        gpu: Gpu,
        input_spec: InputSpec,
        shape: tuple[int, ...],
        frame_count: int,
        color_matrix: np.ndarray | None = None,
    ) -> None:
        self._event, self._uploaders = Event(gpu), [Uploader(gpu) for _ in range(frame_count)]
        is_nhwc = input_spec.layout == "nhwc"
        height, width, depth = shape[1:] if is_nhwc else (*shape[2:], shape[1])
        block = tables.LETTERBOX_BLOCK
        grid = (-(-width // block[0]), -(-height // block[1]), frame_count)
        table_bytes = frame_count * tables.PREPROCESS_TASK.itemsize
        self.enqueue = KernelGraph(gpu, table_bytes, [("letterbox", grid, block)])
        tasks = self.enqueue.table.view(tables.PREPROCESS_TASK)
        tasks["width"], tasks["height"], tasks["planes"] = width, height, min(depth, 3)
        tasks["plane_step"], tasks["pixel_step"] = (1, depth) if is_nhwc else (width * height, 1)
        tasks["element_bytes"] = element_bytes = np.dtype(input_spec.dtype).itemsize
        self._offsets = np.arange(frame_count) * math.prod(shape[1:]) * element_bytes
        self._outputs, self._output_address = tasks["out"], 0
        self._rows_per_sample = tasks["rows_per_sample"]
        self._jobs = list(tasks.view(np.int64).reshape(frame_count, -1)[:, :_JOB_WORDS])
        self._get_template = functools.lru_cache(maxsize=64)(
            functools.partial(_create_template, input_spec, color_matrix)
        )

    def stage(
        self,
        frames: Sequence[Frame],
        transforms: Sequence[LetterboxTransform],
        address: int,
        stream: int,
    ) -> int:
        """Upload host frames, and point the table at them and at the batch at `address`.

        The previous `enqueue` must have completed, and the frames must stay unchanged until the
        next one has. Returns the number of bytes uploaded.
        """
        producers, uploaded_bytes = set[int | None](), 0
        for index, (frame, transform) in enumerate(zip(frames, transforms, strict=True)):
            height, on_gpu = transform.resized_size[1], frame.on_gpu
            rows = None if on_gpu else select_rows(frame.format, frame.height, height)
            planes: Sequence[TensorView] = self._uploaders[index](frame, stream, rows).planes
            strides = tuple([plane.strides for plane in planes])
            job = self._jobs[index]
            job[:], offsets = self._get_template(
                rows is not None, frame.format, frame.matrix, frame.range, strides, transform
            )
            for channel, (plane, offset) in enumerate(offsets):
                job[channel] = planes[plane].address + offset
                producers.add(planes[plane].stream)
            self._rows_per_sample[index] = len(rows[0]) // height if rows else 0
            uploaded_bytes += 0 if on_gpu else sum(math.prod(plane.shape) for plane in planes)
        if address != self._output_address:
            self._outputs[:], self._output_address = address + self._offsets, address
        self._event.order_streams(producers, stream)
        return uploaded_bytes


def _create_template(
    input_spec: InputSpec,
    color_matrix: np.ndarray | None,
    has_selected_rows: bool,
    pixel_format: str,
    matrix: str | None,
    value_range: str,
    strides: tuple[tuple[int, ...], ...],
    transform: LetterboxTransform,
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    words, offsets = create_job_template(
        pixel_format, matrix, value_range, strides, transform, input_spec
    )
    job = words.copy().view(LETTERBOX_JOB)
    if has_selected_rows:
        job["shift_y"] = 0
    if color_matrix is not None:
        to_rgb = np.vstack([job["weights"][0], [0, 0, 0, 1]])
        job["weights"][0, : len(color_matrix)] = color_matrix @ to_rgb
    return job.view(np.int64), offsets
