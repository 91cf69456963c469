"""LiteRT, which runs a TFLite file unmodified, on the CPU or through a delegate."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from boxwright.core.device import Device
from boxwright.core.errors import Error, format_install_hint, import_optional, summarize_exception
from boxwright.core.protocols import Binding, Capabilities, SerializedModel, SessionOptions
from boxwright.runtime.cpu import get_core_count

_log = logging.getLogger("boxwright")
TFLITE_FORMAT, EDGE_TPU_FORMAT = "TFLite", "TFLite for the Edge TPU"
DELEGATE_VARIABLE = "BOXWRIGHT_LITERT_DELEGATE"
LITERT_DEVICES = ("edgetpu", "delegate")
_DEVICE_KINDS = {TFLITE_FORMAT: ("cpu", "delegate"), EDGE_TPU_FORMAT: LITERT_DEVICES}
EDGE_TPU_LIBRARY = {"darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}.get(
    sys.platform, "libedgetpu.so.1"
)


def get_port_names(names: Sequence[str], prefix: str) -> list[str]:
    """TFLite allows empty and repeated tensor names. If there are any, number all the ports."""
    if all(names) and len(set(names)) == len(names):
        return list(names)
    return [f"{prefix}_{index}" for index in range(len(names))]


class LiteRtBackend:
    name = "litert"

    def is_installed(self) -> bool:
        return find_spec("ai_edge_litert") is not None

    def get_capabilities(self, model_format: str, device: Device) -> Capabilities | None:
        if device.kind not in _DEVICE_KINDS.get(model_format, ()):
            return None
        return Capabilities(thread_safe=device.is_cpu, supports_streams=device.is_cpu)

    def create_session(self, model: SerializedModel, options: SessionOptions) -> LiteRtSession:
        return LiteRtSession(model, options)


class LiteRtSession:
    """Each binding has its own interpreter. Quantized outputs stay integers.

    `quantization` holds their (scale, zero point).
    """

    name = LiteRtBackend.name

    def __init__(self, model: SerializedModel, options: SessionOptions) -> None:
        self._litert = import_optional("ai_edge_litert.interpreter", format_install_hint("litert"))
        self._model, self._device, self._lock = model, options.device, threading.Lock()
        self._thread_count = max(get_core_count() // options.stream_count, 1)
        self._delegates = [] if self._device.is_cpu else [self._load_delegate()]
        interpreter = self._unused_interpreter = self._create_interpreter()
        if self._delegates:
            self._validate_delegation(interpreter)
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        if len(inputs) != 1:
            raise Error(f"{model.path} has {len(inputs)} inputs; the engine litert expects 1.")
        self._input = inputs[0]
        names = get_port_names([output["name"] for output in outputs], "output")
        self._outputs = dict(zip(names, outputs, strict=True))
        self.quantization = {
            name: output["quantization"]
            for name, output in self._outputs.items()
            if output["quantization"][0] and np.dtype(output["dtype"]).kind in "iu"
        }

    def _load_delegate(self) -> Any:
        if self._device.kind == "edgetpu":
            library, ordinal = EDGE_TPU_LIBRARY, self._device.ordinal
            options = {} if ordinal is None else {"device": f":{ordinal}"}
            remedy = "Install a libedgetpu that matches this LiteRT, and connect the Edge TPU."
        else:
            library, *entries = os.environ.get(DELEGATE_VARIABLE, "").split(";")
            options = dict(entry.partition("=")[::2] for entry in entries)
            remedy = f"Set {DELEGATE_VARIABLE} to LIBRARY or LIBRARY;KEY=VALUE;KEY=VALUE."
            if not library:
                raise Error(f"device is 'delegate', but no library is named. {remedy}")
        try:
            ctypes.CDLL(library)  # If this fails inside LiteRT, its finalizer prints a traceback.
            return self._litert.load_delegate(library, options)
        except (OSError, ValueError, AttributeError, RuntimeError) as cause:
            raise Error(
                f"LiteRT cannot load the delegate {library} for the device {self._device}: "
                f"{summarize_exception(cause)}. {remedy}"
            ) from cause

    def _create_interpreter(self, input_shape: tuple[int, ...] | None = None) -> Any:
        resolvers = self._litert.OpResolverType
        try:
            interpreter = self._litert.Interpreter(
                model_content=self._model.content,
                experimental_delegates=self._delegates,
                num_threads=self._thread_count,
                # XNNPACK would take, unreported, the operators that the delegate rejects.
                experimental_op_resolver_type=(
                    resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
                    if self._delegates
                    else resolvers.AUTO
                ),
            )
            if input_shape:
                interpreter.resize_tensor_input(self._input["index"], input_shape, strict=True)
            if input_shape or -1 not in interpreter.get_input_details()[0]["shape_signature"][1:]:
                interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as cause:
            raise Error(
                f"LiteRT cannot load {self._model.path} on the device {self._device}: "
                f"{summarize_exception(cause)}. Check the file and input_size."
            ) from cause
        return interpreter

    def _validate_delegation(self, interpreter: Any) -> None:
        """LiteRT runs on the CPU whatever a delegate rejects, even the entire model."""
        operators = interpreter._get_ops_details()  # There is no public equivalent.
        partition_count = sum(operator["op_name"] == "DELEGATE" for operator in operators)
        if not partition_count:
            raise Error(
                f"The delegate of the device {self._device} accepts no operator of "
                f"{self._model.path}, so it would run on the CPU. Compile the model for that "
                "delegate, or pass device='cpu'."
            )
        _log.info(
            "The delegate runs %d partition(s) of the model. Any other operator runs on the CPU.",
            partition_count,
        )

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        (tensor,) = inputs.values()
        if tensor.shape != tuple(self._input["shape"]):
            interpreter = self._create_interpreter(tensor.shape)
        else:
            with self._lock:
                interpreter, self._unused_interpreter = self._unused_interpreter, None
            interpreter = interpreter or self._create_interpreter()
        write_input = _create_input_writer(tensor, self._input)
        get_input = interpreter.tensor(self._input["index"])

        def run_binding() -> dict[str, np.ndarray]:
            try:
                write_input(get_input())
                interpreter.invoke()
            except (ValueError, RuntimeError) as cause:
                raise Error(
                    f"LiteRT failed to run the model: {summarize_exception(cause)}."
                ) from cause
            # Copies, since `invoke` refuses to run while a view of its memory exists.
            return {
                name: interpreter.get_tensor(output["index"])
                for name, output in self._outputs.items()
            }

        return run_binding


def _create_input_writer(tensor: np.ndarray, details: dict[str, Any]) -> Callable[[Any], Any]:
    """`tensor` holds uint8 pixels or real values, and the target has the dtype in `details`."""
    dtype, (scale, zero_point) = np.dtype(details["dtype"]), details["quantization"]
    if tensor.dtype == dtype or (tensor.dtype.kind == dtype.kind == "f"):
        return lambda target: np.copyto(target, tensor)
    if tensor.dtype == np.uint8 and dtype == np.int8:  # Subtracts 128.
        return lambda target: np.bitwise_xor(tensor, 128, out=target.view(np.uint8))
    if tensor.dtype.kind != "f" or not scale:
        raise Error(
            f"spec.input.dtype is {tensor.dtype}; expected {dtype}, the model's input. Correct it."
        )
    limits = np.iinfo(dtype)
    return lambda target: np.copyto(
        target, (np.rint(tensor / scale) + zero_point).clip(limits.min, limits.max), "unsafe"
    )
