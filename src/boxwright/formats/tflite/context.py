"""The state of a conversion: the ONNX value of each TFLite tensor, in each layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.formats.tflite.reader import Operator, Tensor, UnsupportedOperatorError
from boxwright.graph.builder import GraphBuilder, Value

OPSET = 17
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Context:
    """Tensors stay NCHW between convolutions, and are transposed only when an operator needs it.

    A quantized tensor becomes its real values, in float32.

    Attributes:
        constants: The tensors that resolve to a stored constant, through any DEQUANTIZE.
        paddings: For the output of a spatial PAD, its input and its ONNX `pads`.
        shapes: The shapes that a custom operator's outputs have, but that the file omits.
        candidates: The decoded boxes and the scores that NMS reads, and the scores' column count.
    """

    def __init__(self, clipped_tensors: set[Tensor]) -> None:
        self.builder, self._clipped_tensors = GraphBuilder("tflite", OPSET), clipped_tensors
        self.shapes: dict[Tensor, tuple[int, ...]] = {}
        self.candidates: tuple[str, str, int] | None = None
        self.constants: dict[Tensor, Tensor] = {}
        self.paddings: dict[Tensor, tuple[Tensor, list[int]]] = {}
        self._values: dict[Tensor, dict[bool, Value]] = {}

    def get_stored_tensor(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.data is not None:
            return tensor
        return self.constants.get(tensor)

    def get_constant(self, operator: Operator, index: int) -> np.ndarray:
        if (stored := self.get_stored_tensor(operator.inputs[index])) is None:
            raise UnsupportedOperatorError(f"{operator.name} with a non-constant input {index}")
        return stored.dequantize()

    def is_nchw(self, *tensors: Tensor | None) -> bool:
        """Whether the producer of any of `tensors` wrote it in NCHW."""
        return any(next(iter(self._values[item])) for item in tensors if item in self._values)

    def get_value(self, tensor: Tensor | None, is_nchw: bool = False) -> Value:
        """With `is_nchw`, a tensor of a lower rank is first extended to rank 4, to broadcast."""
        if tensor is None or not (self.get_stored_tensor(tensor) or tensor in self._values):
            raise ValueError("an operator reads a tensor that has no producer")
        if stored := self.get_stored_tensor(tensor):
            array = stored.dequantize()
            if is_nchw and array.ndim:
                array = array.reshape((1,) * (4 - array.ndim) + array.shape).transpose(TO_NCHW)
            return self.builder.add_constant(array, array.dtype)
        layouts = self._values[tensor]
        if is_nchw not in layouts:
            value = layouts[not is_nchw]
            if is_nchw and len(tensor.shape) < 4:
                value = value.apply("Unsqueeze", self.add_indices(range(4 - len(tensor.shape))))
            layouts[is_nchw] = value.transpose(*(TO_NCHW if is_nchw else TO_NHWC))
        return layouts[is_nchw]

    def get_indices(self, tensor: Tensor | None) -> Value:
        """Return an integer tensor as int64, which ONNX requires of shapes and bounds."""
        if stored := self.get_stored_tensor(tensor):
            return self.builder.add_constant(stored.data, np.int64)
        return self.get_value(tensor).astype(np.int64)

    def add_indices(self, indices: Any) -> Value:
        return self.builder.add_constant(list(indices), np.int64)

    def set_value(self, tensor: Tensor, value: Value, is_nchw: bool = False) -> None:
        self._values[tensor] = {is_nchw: value}

    def clip(self, value: Value, low: float, high: float) -> Value:
        bounds = (self.builder.add_constant(bound, value.dtype) for bound in (low, high))
        return value.apply("Clip", *bounds)

    def set_activated_value(self, tensor: Tensor, value: Value, code: int, is_nchw: bool) -> None:
        """`code` is a TFLite ActivationFunctionType."""
        if code == 0 and tensor in self._clipped_tensors:
            self.set_value(tensor, self.clip(value, *tensor.real_range), is_nchw)
        else:
            self.set_value(tensor, self._apply_activation(value, code), is_nchw)

    def _apply_activation(self, value: Value, code: int) -> Value:
        match code:
            case 0:
                return value
            case 1 | 4:
                return value.apply("Relu" if code == 1 else "Tanh")
            case 2 | 3:
                return self.clip(value, *((-1, 1) if code == 2 else (0, 6)))
        raise UnsupportedOperatorError(f"the fused activation {code}")


def get_axis(axis: Any, is_nchw: bool) -> int:
    """Return the position of a TFLite tensor's `axis` in its ONNX value."""
    return TO_NHWC[int(axis)] if is_nchw else int(axis)
