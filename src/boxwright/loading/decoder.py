"""Pre- and post-processing for users who run the network themselves."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Unpack, cast

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.files import PathLike
from boxwright.core.frame import Frame
from boxwright.core.geometry import LetterboxTransform, Size, compute_letterbox, validate_size
from boxwright.core.options import Classes, create_postprocess_options
from boxwright.core.spec import Spec
from boxwright.core.split import Split
from boxwright.core.tensor_view import as_tensor_view
from boxwright.formats.base import ModelSource
from boxwright.formats.split_directory import SPLIT_DIRECTORY
from boxwright.inference.exported_postprocessor import map_transform_to_head
from boxwright.inference.npu_comparison import Comparison, compare_tensors
from boxwright.inference.npu_outputs import NpuOutputAdapter, NpuOutputFormat, SplitPostprocessor
from boxwright.inference.pipelines.cuda import CudaDecoder
from boxwright.inference.pipelines.host import create_input, fill_input
from boxwright.inference.postprocessor import Postprocessor, Quantization
from boxwright.loading.model import Model, ModelOverrides
from boxwright.loading.resolve import resolve_model
from boxwright.media.images import convert_to_frame


class Decoder:
    """Turns a network's outputs into detections. It is safe to share between threads.

    Args:
        model: A model, a Spec, a saved Spec or a split directory.
        layout: nhwc where feature maps arrive channels-last.
        quantization: {output name: (scale, zero point)} for outputs that arrive as integers.
        mapping: {the NPU's name: the body's}, where shapes do not identify a split's outputs.
        chip_sigmoid: True if the NPU applies a sigmoid to the scores, or the tensors that get one.
        tail: Run a split directory's tail.onnx, in place of Boxwright's own decoding.

    The remaining options are those of `load`.
    """

    def __init__(
        self,
        model: Spec | PathLike,
        *,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        classes: Classes | None = None,
        agnostic: bool | None = None,
        multi_label: bool | None = None,
        layout: str = "nchw",
        quantization: Quantization | None = None,
        mapping: Mapping[Any, str] | None = None,
        chip_sigmoid: bool | Collection[str] = False,
        tail: bool = False,
        **overrides: Unpack[ModelOverrides],
    ) -> None:
        output_format = NpuOutputFormat(layout, quantization, mapping, chip_sigmoid)
        self._npu_outputs: NpuOutputAdapter | None = None
        self._postprocessor: Postprocessor | None = None
        resolved = model if isinstance(model, Spec) else resolve_model(model)
        is_split = not isinstance(resolved, Spec) and resolved.format is SPLIT_DIRECTORY
        if (
            is_split
            and (split := Split.load(path := cast(ModelSource, resolved).path)).spec is None
        ):
            self._npu_outputs, self._input_spec = (
                NpuOutputAdapter(split, path.parent, output_format),
                split.input,
            )
            self._cuda = CudaDecoder(None, self._input_spec)
            return
        loaded_model = Model(resolved, **overrides)
        self.spec, self._input_spec = loaded_model.spec, loaded_model.spec.input
        if self.spec.fusion:
            raise Error("A fused model's outputs are final boxes. Read them, or run it with load.")
        options = create_postprocess_options(
            self.spec, conf, iou, max_det, classes, agnostic, multi_label
        )
        if loaded_model.split is not None:
            self._npu_outputs = NpuOutputAdapter(
                loaded_model.split, loaded_model.directory, output_format
            )
            self._postprocessor = SplitPostprocessor(self.spec, options, self._npu_outputs, tail)
        elif mapping or chip_sigmoid or tail:
            raise Error("mapping, chip_sigmoid and tail need a directory from boxwright split.")
        else:
            self._postprocessor = Postprocessor(
                self.spec, options, layout=layout, quantization=quantization
            )
        self._cuda = CudaDecoder(self._postprocessor, self._input_spec)

    def pixels(self, frame: Any) -> np.ndarray:
        """Return uint8 [1, height, width, channel], for an NPU that normalizes its own input."""
        return create_input([convert_to_frame(frame)], self._input_spec.to_uint8_nhwc())

    def run_tail(self, outputs: Any) -> dict[str, np.ndarray]:
        """Return the original model's outputs, from an NPU's."""
        return self._get_npu_outputs().run_tail(outputs)

    def compare(self, outputs: Any, frame: Any) -> list[Comparison]:
        """Return the error of each NPU output for `frame` against the float body, and its cause."""
        npu_outputs = self._get_npu_outputs()
        tensor = self.prepare([frame] * (self._input_spec.batch or 1))
        return compare_tensors(
            npu_outputs.dequantize_outputs(outputs), npu_outputs.run_body(tensor)
        )

    def _get_npu_outputs(self) -> NpuOutputAdapter:
        if self._npu_outputs is None:
            raise Error("This needs a Decoder of a directory from boxwright split.")
        return self._npu_outputs

    def prepare(self, frame: Any, out: Any = None, input_size: Size | None = None) -> Any:
        """Return the network's input for a frame or a list, on the GPU if they or `out` are.

        Args:
            out: A contiguous array to fill, in place of a new one.
            input_size: The (width, height) to prepare for, if not the Spec's.
        """
        input_spec, frames = self._input_spec, _to_frames(frame)
        tensor_size, transforms = self._compute_transforms(
            [item.size for item in frames], input_size
        )
        shape, view = (
            input_spec.get_shape(tensor_size, len(frames)),
            None if out is None else as_tensor_view(out),
        )
        if view and (view.shape, view.dtype, view.is_contiguous) != (
            shape,
            np.dtype(input_spec.dtype),
            True,
        ):
            raise Error(
                f"out is {view.dtype} {list(view.shape)}, but must be contiguous "
                f"{input_spec.dtype} {list(shape)}."
            )
        if frames and (view.on_gpu if view else any(f.on_gpu and f.planes for f in frames)):
            tensor = self._cuda.prepare(frames, transforms, view)
        else:
            tensor = np.empty(shape, input_spec.dtype) if view is None else view.owner
            if not tensor.flags.writeable:
                raise Error("out is read-only. Pass an array that can be written.")
            fill_input(tensor, frames, transforms, input_spec)
        return tensor if out is None else out

    def inputs(self, frame: Any, input_size: Size | None = None) -> dict[str, Any]:
        """Every input by name: `prepare`'s, and any sizes, scales or mask that the model takes."""
        frames = _to_frames(frame)
        tensor_size, _ = self._compute_transforms([item.size for item in frames], input_size)
        sides = self._input_spec.side_inputs
        # Paddle divides its size input by its scales, so beside them it is the resized size.
        has_scales = any(side.holds == "scales_yx" for side in sides)
        inputs = {self._input_spec.name: self.prepare(frames, input_size=input_size)}
        for side in sides:
            is_resized = has_scales and side.holds != "scales_yx"
            sizes = [tensor_size if is_resized else item.size for item in frames]
            inputs[side.name] = np.array([side.compute_value(size, tensor_size) for size in sizes])
        return inputs

    def _compute_transforms(
        self, sizes: list[Size], input_size: Size | None
    ) -> tuple[Size, list[LetterboxTransform]]:
        size, resize = self._input_spec.exported_size, self._input_spec.graph_resize
        if input_size is not None:
            size = validate_size(input_size, "input_size")
        if resize and resize.input_size not in (None, size):
            raise Error(
                f"input_size is {size}; expected {resize.input_size}, for which the resize inside "
                "this model is known. Leave it out."
            )
        transforms = [compute_letterbox(item, size, self._input_spec.fit) for item in sizes]
        if len(sizes) > 1 and len({placement.input_size for placement in transforms}) > 1:
            raise Error("This model takes no padding, so a batch's frames must have one shape.")
        return transforms[0].input_size if transforms else size, transforms

    def __call__(
        self,
        outputs: Mapping[str, Any] | Sequence[Any] | Any,
        frame_size: Size | Sequence[Size],
        input_size: Size | None = None,
    ) -> Any:
        """`Detections` in the pixels of a frame of `frame_size`. A batch returns a list.

        A split directory whose head is not recognized returns the outputs of its tail instead.

        Args:
            outputs: Tensors by name, or in the model's order.
            frame_size: (width, height), or a list with one for each frame.
            input_size: The (width, height) that the network was fed, if not the Spec's.
        """
        if self._postprocessor is None:
            return self.run_tail(outputs)
        has_size_list = _is_list_of_sizes(frame_size)
        sizes: Any = frame_size if has_size_list else [frame_size]
        tensor_size, transforms = self._compute_transforms(
            [validate_size(s, "frame_size") for s in sizes], input_size
        )
        resize = self._input_spec.graph_resize
        tensors = self._postprocessor.match_outputs(
            outputs, resize.network_size if resize else tensor_size
        )
        if resize or self._input_spec.side_inputs:
            transforms = [
                map_transform_to_head(item, self._input_spec, tensors.head) for item in transforms
            ]
        if not has_size_list:
            transforms *= tensors.batch_size or 1
        if tensors.batch_size not in (None, len(transforms)):
            raise Error(
                f"The outputs hold {tensors.batch_size} frame(s), but {len(transforms)} frame "
                "sizes were given. Give one size, or one for each frame."
            )
        on_gpu = any(view.on_gpu for view in tensors.views)
        detections = (self._cuda if on_gpu else self._postprocessor).postprocess(
            tensors, transforms
        )
        return detections if has_size_list or len(detections) > 1 else detections[0]


def _to_frames(frame_or_list: Any) -> list[Frame]:
    return [
        convert_to_frame(item)
        for item in (frame_or_list if isinstance(frame_or_list, list | tuple) else [frame_or_list])
    ]


def _is_list_of_sizes(value: Any) -> bool:
    nested = (list, tuple, np.ndarray)
    return isinstance(value, nested) and len(value) > 0 and isinstance(value[0], nested)
