"""The ONNX Runtime backend."""

from __future__ import annotations

from importlib.util import find_spec

from boxwright.backends.onnxruntime_cuda import OnnxRuntimeCudaSession
from boxwright.backends.onnxruntime_host import OnnxRuntimeSession
from boxwright.core.device import Device
from boxwright.core.protocols import Capabilities, SerializedModel, Session, SessionOptions


class OnnxRuntimeBackend:
    name = "onnxruntime"

    def is_installed(self) -> bool:
        return find_spec("onnxruntime") is not None

    def get_capabilities(self, model_format: str, device: Device) -> Capabilities | None:
        """Any other device is taken for a provider. The session checks that this build has it."""
        if model_format != "ONNX":
            return None
        return Capabilities("cuda" if device.is_cuda else "host", supports_streams=device.is_cpu)

    def create_session(self, model: SerializedModel, options: SessionOptions) -> Session:
        session_class = OnnxRuntimeCudaSession if options.device.is_cuda else OnnxRuntimeSession
        return session_class(model, options)
