"""The pipeline of a fused model on a CUDA device, for frames on that device or the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.core.detections import Detections
from boxwright.core.frame import Frame
from boxwright.core.fused import NETWORK_INPUT, Fusion
from boxwright.core.geometry import Size, compute_letterbox
from boxwright.core.input_spec import InputSpec
from boxwright.core.pixel_formats import FORMATS, compute_color_matrix, compute_rgb_matrix
from boxwright.core.tensor_view import TensorView
from boxwright.inference.pipelines.cuda_slot import CudaSlot
from boxwright.inference.pipelines.fused import FusedPipeline, create_identity_transform
from boxwright.kernels.cuda.preprocess import DeviceLetterbox
from boxwright.runtime.cuda import Gpu, check_status


@dataclass(frozen=True)
class FusedCudaPipeline(FusedPipeline):
    gpu: Gpu

    def create_slot(self, shape: Size, frames: int, static_shape: bool) -> Any:
        with self.gpu, self.gpu.setup_lock:
            return _FusedCudaSlot(self, shape, frames, static_shape)


def _get_color_matrices(fusion: Fusion) -> Iterator[np.ndarray]:
    """Yield a matrix for each plane of the model's frame format, from (R, G, B, 1) to its bytes."""
    if fusion.frame_format == "nv12":
        to_rgb = np.vstack([compute_rgb_matrix(fusion.matrix, fusion.range), [0, 0, 0, 1]])
        yield from np.split(np.linalg.inv(to_rgb)[:3], [1])
    elif fusion.frame_format == "grey":
        yield compute_color_matrix(None, "full", "grey")[:1]
    else:
        channels = FORMATS[fusion.frame_format or ""].channels
        yield np.eye(3, 4)[np.argsort([channel.byte for channel in channels])]


class _FusedCudaSlot(CudaSlot):
    """The letterbox kernel fills the inputs, and so converts any pixel format and pitch."""

    def __init__(
        self, pipeline: FusedCudaPipeline, size: Size, frame_count: int, static_shape: bool
    ) -> None:
        super().__init__(gpu := pipeline.gpu)
        self._parser, self._size = pipeline.parser, size
        fusion, input_spec = pipeline.parser.fusion, pipeline.parser.spec.input
        batch_size = fusion.batch or frame_count
        shapes = {NETWORK_INPUT: input_spec.get_shape(size, batch_size)}
        matrices: Sequence[np.ndarray | None] = [None]
        if fusion.frame_format:
            input_spec = InputSpec("", (1, 1), divisor=1.0, layout="nhwc", dtype=fusion.input_dtype)
            shapes, matrices = (
                fusion.get_frame_shapes(batch_size, size),
                [*_get_color_matrices(fusion)],
            )
        inputs = {
            name: self._allocate_input(shape, input_spec.dtype) for name, shape in shapes.items()
        }
        self._letterboxes = [
            (DeviceLetterbox(gpu, input_spec, tensor.shape, frame_count, matrix), tensor)
            for tensor, matrix in zip(inputs.values(), matrices, strict=True)
        ]
        for name in fusion.threshold_inputs:
            inputs[name] = self._allocate_input((1,), np.float32)
            bits = int(np.float32(getattr(pipeline.parser.options, name)).view(np.uint32))
            check_status(gpu.api.cuMemsetD32Async(inputs[name].address, bits, 1, self._stream))
        self._outputs: dict[str, np.ndarray] = {}
        self._bind(pipeline.session, inputs, static_shape)

    def _stage(self, frames: Sequence[Frame]) -> int:
        fusion, input_spec, uploaded_bytes = self._parser.fusion, self._parser.spec.input, 0
        for letterbox, tensor in self._letterboxes:
            if fusion.frame_format:
                size = tensor.shape[2], tensor.shape[1]
                transforms = [compute_letterbox(frame.size, size, "stretch") for frame in frames]
            else:
                transforms = [
                    compute_letterbox(frame.size, input_spec.size, input_spec.fit, fusion.multiple)
                    for frame in frames
                ]
            uploaded_bytes += letterbox.stage(frames, transforms, tensor.address, self._stream)
        is_in_frame_pixels = fusion.frame_format or fusion.frame_size
        self._transforms = (
            [create_identity_transform(f.size) for f in frames]
            if is_in_frame_pixels
            else transforms
        )
        return uploaded_bytes

    def _enqueue_preprocess(self) -> None:
        for letterbox, _ in self._letterboxes:
            letterbox.enqueue(self._stream)

    def _enqueue_postprocess(self, outputs: dict[str, TensorView]) -> None:
        for name, view in outputs.items():
            array = self._outputs.get(name)
            if array is None or array.shape != view.shape:
                buffer = self._gpu.allocate_pinned(int(np.prod(view.shape)) * view.dtype.itemsize)
                array = self._outputs[name] = buffer.view(view.dtype).reshape(view.shape)
            arguments = (array.ctypes.data, view.address, array.nbytes, self._stream)
            check_status(self._gpu.api.cuMemcpyDtoHAsync(*arguments))

    def _read_results(self) -> list[Detections]:
        return self._parser(self._outputs, self._frames, self._transforms)
