"""Runs a serialized TensorRT engine on device memory."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxwright.backends.tensorrt_builder import TensorRt
from boxwright.core.errors import Error
from boxwright.core.protocols import Binding
from boxwright.core.tensor_view import TensorView, compute_contiguous_strides
from boxwright.runtime import cache
from boxwright.runtime.cuda import DeviceArray, Gpu, check_status


class InputPort(NamedTuple):
    dtype: np.dtype[Any]
    min_shape: tuple[int, ...]
    max_shape: tuple[int, ...]


class TensorRtPlan:
    """A deserialized engine. TensorRT-RTX keeps the kernels that it compiles in `jit_entry`."""

    name = "tensorrt"

    def __init__(self, tensorrt: TensorRt, plan: bytes, gpu: Gpu, jit_entry: Path | None) -> None:
        self.tensorrt, self._jit_entry, api = tensorrt, jit_entry, tensorrt.api
        with gpu:
            self._runtime = api.Runtime(tensorrt.logger)
            self.engine = engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise Error(
                    f"{tensorrt.label} on {gpu.name} cannot load the engine: "
                    f"{tensorrt.pop_errors()}."
                )
            # A context then takes the memory that its own shape needs, not the largest shape's.
            self._context_config = api.ExecutionContextAllocationStrategy.USER_MANAGED
            if tensorrt.is_rtx:
                config = engine.create_runtime_config()
                config.set_execution_context_allocation_strategy(self._context_config)
                self._jit_cache, self._context_config = config.create_runtime_cache(), config
                if stored := cache.read_entry(jit_entry):
                    self._jit_cache.deserialize(stored)
                self._jit_size = len(stored or b"")
                config.set_runtime_cache(self._jit_cache)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.output_names = [
            name for name in names if engine.get_tensor_mode(name) == api.TensorIOMode.OUTPUT
        ]
        self.inputs = {n: self._describe_input(n) for n in names if n not in self.output_names}

    def _describe_input(self, name: str) -> InputPort:
        low = high = self.engine.get_tensor_shape(name)
        if -1 in tuple(low):
            low, _, high = self.engine.get_tensor_profile_shape(name, 0)
        return InputPort(self.get_dtype(name), tuple(low), tuple(high))

    def get_dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(self.tensorrt.api.nptype(self.engine.get_tensor_dtype(name)))

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        context = self.engine.create_execution_context(self._context_config)
        if context is None:
            raise Error(f"TensorRT cannot prepare the engine: {self.tensorrt.pop_errors()}.")
        return _TensorRtBinding(self, context, inputs)

    def save_jit_cache(self) -> None:
        serialized = self._jit_cache.serialize() if self.tensorrt.is_rtx else None
        if serialized is not None and serialized.nbytes > self._jit_size:
            self._jit_size = serialized.nbytes
            cache.write_entry(self._jit_entry, bytes(serialized))


class _TensorRtBinding:
    """Queues the engine on its inputs' stream."""

    def __init__(self, plan: TensorRtPlan, context: Any, inputs: Mapping[str, DeviceArray]) -> None:
        self._plan, self._context, self._inputs = plan, context, inputs
        first = next(iter(inputs.values()))
        gpu, self._stream = first.gpu, first.stream
        for name, tensor in inputs.items():
            port = plan.inputs[name]
            if not context.set_input_shape(name, tensor.shape):
                plan.tensorrt.pop_errors()
                raise Error(
                    f"The input {name} has shape {list(tensor.shape)}; the engine expects "
                    f"{list(port.min_shape)} to {list(port.max_shape)}. Correct the input size."
                )
            context.set_tensor_address(name, tensor.address)
        self._outputs: dict[str, TensorView] = {}
        self._allocators: dict[str, Any] = {}
        for name in plan.output_names:
            shape, dtype = tuple(context.get_tensor_shape(name)), plan.get_dtype(name)
            if -1 in shape:  # The data decides its length, as after NMS.
                self._allocators[name] = _create_allocator(plan.tensorrt.api, gpu, self._stream)
                context.set_output_allocator(name, self._allocators[name])
            else:
                self._outputs[name] = DeviceArray(gpu, shape, dtype, self._stream).to_view()
                context.set_tensor_address(name, self._outputs[name].address)
        self._workspace = DeviceArray(gpu, (context.update_device_memory_size_for_shapes(),), "u1")
        context.set_device_memory(self._workspace.address, self._workspace.nbytes)
        # Only an engine with one shape has its final kernels from the start.
        is_static = all(port.min_shape == port.max_shape for port in plan.inputs.values())
        self.is_capturable = not self._allocators and (is_static or not plan.tensorrt.is_rtx)
        self()
        check_status(gpu.api.cuStreamSynchronize(self._stream))
        plan.save_jit_cache()

    def __call__(self) -> dict[str, TensorView]:
        if not self._context.execute_async_v3(self._stream):
            raise Error(f"TensorRT failed to run the model: {self._plan.tensorrt.pop_errors()}.")
        for name, allocator in self._allocators.items():
            shape, dtype = allocator.shape, self._plan.get_dtype(name)
            self._outputs[name] = allocator.buffer.to_view()._replace(
                shape=shape, strides=compute_contiguous_strides(shape, dtype.itemsize), dtype=dtype
            )
        return self._outputs


def _create_allocator(api: Any, gpu: Gpu, stream: int) -> Any:
    class OutputAllocator(api.IOutputAllocator):  # type: ignore[misc]
        buffer = DeviceArray(gpu, (0,), np.uint8, stream)

        def reallocate_output_async(self, name: str, memory: int, size: int, *_: Any) -> int:
            if size > self.buffer.nbytes:
                self.buffer = DeviceArray(gpu, (size,), np.uint8, stream)
            return self.buffer.address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return OutputAllocator()
