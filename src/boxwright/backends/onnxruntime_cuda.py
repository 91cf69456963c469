"""ONNX Runtime on device memory, through I/O binding."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from boxwright.backends.onnxruntime_host import Provider, SessionCache, select_provider_chain
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.protocols import Binding, SerializedModel, SessionOptions
from boxwright.core.tensor_view import TensorView, compute_contiguous_strides
from boxwright.runtime import vendor_imports
from boxwright.runtime.cuda import DeviceArray, Event, Stream, select_gpu

_ELEMENTS = {"float": "float32", "double": "float64"}


class OnnxRuntimeCudaSession:
    """Runs on the CUDA or TensorRT provider.

    A static shape gets a session for each slot, on the slot's stream: a captured graph keeps
    using that session's arena. Other shapes share sessions, on one stream.
    """

    name = "onnxruntime"

    def __init__(self, model: SerializedModel, options: SessionOptions) -> None:
        with select_gpu(options.device) as gpu:
            self._stream = Stream(gpu)
        self._model, self._precision, self._gpu = model, options.precision, gpu
        self._names = [name for name, _ in select_provider_chain(options.device)]
        self._sessions = self._create_sessions(self._stream.handle)

    def _create_sessions(self, stream: int) -> SessionCache:
        return SessionCache(self._model, functools.partial(self._create_providers, stream))

    def _create_providers(self, stream: int, shape: tuple[int, ...] | None) -> list[Provider]:
        native = self._precision == "native"
        common = {"device_id": str(self._gpu.ordinal), "user_compute_stream": str(stream)}
        cuda = {**common, "use_tf32": str(int(native))}
        tensorrt = {**common, "trt_fp16_enable": str(native)}
        if self._model.cache_directory is not None:
            # TensorRT names an engine after its graph alone, so weights and shape are in the path.
            directory = self._model.cache_directory / f"tensorrt-{'x'.join(map(str, shape or ()))}"
            directory.mkdir(parents=True, exist_ok=True)
            tensorrt |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(directory)}
        return [(name, tensorrt if name.startswith("Tensorrt") else cuda) for name in self._names]

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        first = next(iter(inputs.values()))
        stream = first.stream if static_shape else self._stream.handle
        sessions = self._create_sessions(stream) if static_shape else self._sessions
        return _CudaBinding(sessions.get_session(first.shape), inputs, stream)


class _CudaBinding:
    def __init__(self, session: Any, inputs: Mapping[str, DeviceArray], stream: int) -> None:
        first = next(iter(inputs.values()))
        self._session, self._inputs, self._stream = session, inputs, stream
        self._location, self._event = ("cuda", first.gpu.ordinal), Event(first.gpu)
        self._slot_stream, self._binding = first.stream, session.io_binding()
        for name, tensor in inputs.items():
            self._binding.bind_input(
                name, *self._location, tensor.dtype.type, tensor.shape, tensor.address
            )
        self._options = vendor_imports.import_onnxruntime().RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        ports = session.get_outputs()
        self._names = [port.name for port in ports]
        # Outputs of a known size are allocated by the first run, and written again by later ones.
        self._is_static = all(p.shape and all(isinstance(n, int) for n in p.shape) for p in ports)
        self.is_capturable = self._is_static and stream == first.stream
        self._outputs: dict[str, TensorView] = {}

    def __call__(self) -> dict[str, TensorView]:
        reuse = self._is_static and self._outputs
        self._event.order_streams([self._slot_stream], self._stream)
        try:
            for name in () if reuse else self._names:
                self._binding.bind_output(name, *self._location)
            self._session.run_with_iobinding(self._binding, self._options)
        except Exception as cause:  # Its exceptions share no base class.
            raise Error(
                f"ONNX Runtime failed to run the model: {summarize_exception(cause)}."
            ) from cause
        self._event.order_streams([self._stream], self._slot_stream)
        if not reuse:
            values = zip(self._names, self._binding.get_outputs(), strict=True)
            self._outputs = {name: self._create_view(value) for name, value in values}
        return self._outputs

    def _create_view(self, value: Any) -> TensorView:
        element = value.data_type().removeprefix("tensor(").removesuffix(")")
        shape, dtype = tuple(value.shape()), np.dtype(_ELEMENTS.get(element, element))
        address = value.data_ptr() if all(shape) else 0
        strides = compute_contiguous_strides(shape, dtype.itemsize)
        return TensorView(address, shape, strides, dtype, self._slot_stream, value)
