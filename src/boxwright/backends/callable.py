"""The user's own function, from the model's input to its outputs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from boxwright.core.device import Device
from boxwright.core.errors import validate_choice
from boxwright.core.protocols import Binding, Capabilities, SerializedModel, Session, SessionOptions
from boxwright.core.tensor_view import DEFAULT_STREAM, as_tensor_view
from boxwright.runtime.cuda import DeviceArray, Event


def get_torch_for_module(function: Any) -> Any:
    """PyTorch, if `function` is one of its modules."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(function, torch.nn.Module) else None


class CallableBackend:
    """It is its own session, as the function already holds the model."""

    name = "callable"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def is_installed(self) -> bool:
        return True

    def get_capabilities(self, model_format: str, device: Device) -> Capabilities | None:
        validate_choice("The device of your own engine", device.provider, ["cpu", "cuda"])
        # The function may not be thread-safe, and may reuse its output buffers.
        return Capabilities("cuda" if device.is_cuda else "host", thread_safe=False)

    def create_session(self, model: SerializedModel, options: SessionOptions) -> Session:
        return self

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        (tensor,) = inputs.values()
        if isinstance(tensor, DeviceArray):
            return self._bind_on_gpu(tensor)
        torch = get_torch_for_module(self._function)
        if torch is None:
            return lambda: self._function(tensor)
        shared, function = torch.from_numpy(tensor), torch.inference_mode()(self._function)
        return lambda: function(shared)

    def _bind_on_gpu(self, tensor: DeviceArray) -> Binding:
        torch, argument, function = sys.modules.get("torch"), tensor, self._function
        is_module, event = get_torch_for_module(function) is not None, Event(tensor.gpu)
        stream = None
        if torch is not None and torch.cuda.is_available():
            device = torch.device("cuda", tensor.gpu.ordinal)
            stream = torch.cuda.ExternalStream(tensor.stream, device)
            if is_module:
                argument, function = (
                    torch.as_tensor(tensor, device=device),
                    torch.inference_mode()(function),
                )

        def binding() -> Any:
            if not is_module:  # A library that ignores the tensor's stream uses the default one.
                event.order_streams([tensor.stream], DEFAULT_STREAM)
            with nullcontext() if stream is None or torch is None else torch.cuda.stream(stream):
                outputs = function(argument)
                return outputs if stream is None else _to_views(outputs)

        return binding


def _to_views(outputs: Any) -> Any:
    """PyTorch's tensors do not name the stream that wrote them, so record the current one."""
    if isinstance(outputs, dict):
        return {name: _to_views(value) for name, value in outputs.items()}
    if isinstance(outputs, list | tuple):
        return [_to_views(value) for value in outputs]
    return as_tensor_view(outputs.contiguous()) if hasattr(outputs, "contiguous") else outputs
