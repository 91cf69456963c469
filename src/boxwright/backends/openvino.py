"""OpenVINO, on the CPU or an Intel GPU or NPU."""

from __future__ import annotations

import functools
import hashlib
import io
import threading
import weakref
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from boxwright.core.device import Device
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.protocols import Binding, Capabilities, SerializedModel, Session, SessionOptions
from boxwright.runtime import cache, vendor_imports

# Past this, the CPU compiles a model sooner than it loads a compiled one.
_MAX_CACHED_BYTES = 50_000_000
_LAYOUT_LAYER_TYPES = ("Const", "Reshape", "Reorder")


@functools.cache
def get_core() -> Any:
    return vendor_imports.import_openvino().Core()


def read_model(serialized: SerializedModel) -> Any:
    if serialized.weights is not None:
        return get_core().read_model(serialized.content, serialized.weights)
    if not serialized.external_weights:
        return get_core().read_model(serialized.content)
    from boxwright.runtime.onnx_weights import convert_weights_to_inputs

    model = get_core().read_model(convert_weights_to_inputs(serialized))
    for parameter in model.get_parameters():
        if (values := serialized.external_weights.get(parameter.get_friendly_name())) is not None:
            constant = vendor_imports.import_openvino().op.Constant(values, shared_memory=True)
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    return model


def select_device_name(device: Device) -> str:
    name = device.name.upper().replace(":", ".")
    if name == "CPU":  # Listing devices loads every plugin, which slows the start.
        return name
    present = get_core().available_devices
    if name.endswith(".0") and name[:-2] in present:
        return name[:-2]
    if not any(name in (item, item.partition(".")[0]) for item in present):
        raise Error(
            f"OpenVINO finds no device {device.name!r}, only {', '.join(present).lower()}. "
            "Check its driver, or choose one of those."
        )
    return name


def create_config(device: str, precision: str) -> dict[str, str]:
    exact = precision == "float32" and not device.startswith("NPU")  # An NPU has no float32.
    return {"PERFORMANCE_HINT": "LATENCY", **({"INFERENCE_PRECISION_HINT": "f32"} if exact else {})}


def _has_chained_constant_layers(compiled_model: Any) -> bool:
    """Whether the CPU plugin computes a weight in two or more layers, such as Convert and Multiply.

    Streams share those layers' buffers and initialize them concurrently. On OpenVINO 2026.5 this
    data race corrupts the weights in some compilations only, so a test inference can miss it.
    """
    depths: dict[str, int] = {}
    for node in compiled_model.get_runtime_model().get_ordered_ops():
        layer_type = node.get_rt_info()["layerType"].astype(str)
        sources = [value.get_node().get_name() for value in node.input_values()]
        if layer_type == "Const" or (sources and all(name in depths for name in sources)):
            depth = max((depths[name] for name in sources), default=0)
            depths[node.get_name()] = depth + (layer_type not in _LAYOUT_LAYER_TYPES)
    return max(depths.values(), default=0) > 1


def _fold_constants(model: Any) -> None:
    from openvino.passes import ConstantFolding, Manager

    manager = Manager()
    manager.register_pass(ConstantFolding())
    manager.run_passes(model)


class OpenVinoBackend:
    name = "openvino"

    def is_installed(self) -> bool:
        return find_spec("openvino") is not None

    def get_capabilities(self, model_format: str, device: Device) -> Capabilities | None:
        if model_format not in ("ONNX", "OpenVINO IR") or not (device.is_cpu or device.is_intel):
            return None
        passes = {"cpu": ["cpu_tuning"], "gpu": ["static_fusion"]}.get(device.kind, [])
        return Capabilities(supports_streams=device.is_cpu, passes=frozenset(passes))

    def create_session(self, model: SerializedModel, options: SessionOptions) -> Session:
        return OpenVinoSession(model, options)


class OpenVinoSession:
    name = OpenVinoBackend.name

    def __init__(self, serialized: SerializedModel, options: SessionOptions) -> None:
        get_core()  # An import holds the interpreter, so only compiling can overlap other work.
        self._model, self._device = serialized, select_device_name(options.device)
        self._config = create_config(self._device, options.precision)
        if (stream_count := options.stream_count) > 1:
            self._config |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(stream_count)}
            # A stream that is tied to a core would wait there for the video's decoder.
            self._config |= {"ENABLE_CPU_PINNING": "NO"}
        # A model compiled for one shape lives as long as a binding uses it.
        self._compiled: Any = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._dynamic_model: _CompiledModel | None = None

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        shapes = tuple((name, tensor.shape) for name, tensor in inputs.items())
        shape = shapes if static_shape or self._device != "CPU" else None
        try:
            with self._lock:
                compiled = self._compiled.get(shape) or _CompiledModel(self._compile(shape))
                self._compiled[shape] = compiled
                self._dynamic_model = compiled if shape is None else self._dynamic_model
            return _OpenVinoBinding(compiled, inputs)
        except RuntimeError as cause:
            raise Error(
                f"OpenVINO cannot compile this model: {summarize_exception(cause)}."
            ) from cause

    def _compile(self, shape: tuple[tuple[str, tuple[int, ...]], ...] | None) -> Any:
        entry, size = None, sum(item.nbytes for item in self._model.external_weights.values())
        if self._model.cache_directory is not None and (
            self._device != "CPU" or size < _MAX_CACHED_BYTES
        ):
            traits = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
            properties = [get_core().get_property(self._device, trait) for trait in traits]
            key = repr(
                (vendor_imports.import_openvino().__version__, properties, self._config, shape)
            )
            entry = (
                self._model.cache_directory
                / f"openvino-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
            )
        blob = cache.read_entry(entry)
        if blob is not None:
            return get_core().import_model(io.BytesIO(blob), self._device, self._config)
        model = read_model(self._model)
        if shape is not None:
            model.reshape({name: list(axes) for name, axes in shape})
        compiled = get_core().compile_model(model, self._device, self._config)
        is_multi_stream = self._device == "CPU" and "NUM_STREAMS" in self._config
        # Not the default, because folding also turns INT8 convolutions into float32 ones.
        if is_multi_stream and _has_chained_constant_layers(compiled):
            _fold_constants(model)
            compiled = get_core().compile_model(model, self._device, self._config)
        if entry is not None:
            cache.write_entry(entry, compiled.export_model().getvalue())
        return compiled


def create_reference_runner(serialized: SerializedModel) -> Any:
    """A function from named inputs to named outputs, in float32 on the CPU."""
    config = {"INFERENCE_PRECISION_HINT": "f32", "SNIPPETS_MODE": "DISABLE"}
    model = read_model(serialized)
    output_names = [port.get_names() for port in model.outputs]  # Compilation may lose some.
    compiled = get_core().compile_model(model, "CPU", config)

    def run_model(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        # The runtime may drop an input that it folds away.
        used = {n: feeds[n] for port in compiled.inputs for n in port.get_names() if n in feeds}
        results = compiled(used)
        return {
            name: results[port]
            for port, names in zip(compiled.outputs, output_names, strict=True)
            for name in names | port.get_names()
        }

    return run_model


class _CompiledModel:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.names = [port.get_names() for port in model.outputs]
        self.is_static = all(port.get_partial_shape().is_static for port in model.outputs)


class _OpenVinoBinding:
    def __init__(self, compiled: _CompiledModel, inputs: Mapping[str, np.ndarray]) -> None:
        self._compiled, self._inputs = compiled, inputs
        self._infer_request = compiled.model.create_infer_request()
        for name, tensor in inputs.items():
            self._infer_request.set_tensor(
                name, vendor_imports.import_openvino().Tensor(tensor, shared_memory=True)
            )
        self._outputs: dict[str, np.ndarray] = {}

    def __call__(self) -> Mapping[str, np.ndarray]:
        try:
            self._infer_request.infer(share_outputs=True)
        except RuntimeError as cause:
            raise Error(
                f"OpenVINO failed to run the model: {summarize_exception(cause)}."
            ) from cause
        if not (self._outputs and self._compiled.is_static):
            tensors = zip(self._compiled.names, self._infer_request.output_tensors, strict=True)
            self._outputs = {name: tensor.data for names, tensor in tensors for name in names}
        return self._outputs
