"""Runs an ONNX network on TensorRT, building and caching an engine for each input shape."""

from __future__ import annotations

import hashlib
import logging
import weakref
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from boxwright.backends.tensorrt_builder import (
    LIBRARIES,
    Shapes,
    TensorRt,
    build_plan,
    load_tensorrt,
)
from boxwright.backends.tensorrt_runtime import TensorRtPlan
from boxwright.core.device import Device
from boxwright.core.protocols import Binding, Capabilities, SerializedModel, Session, SessionOptions
from boxwright.runtime import cache
from boxwright.runtime.cuda import Gpu, select_gpu

_log = logging.getLogger("boxwright")
_RTX_MAGIC = b"vtrt"


def _get_cache_entry(
    directory: Path | None, tensorrt: TensorRt, gpu: Gpu, *key: Any
) -> Path | None:
    """`directory` is specific to the weights and their precision."""
    identity = repr((tensorrt.label, gpu.name, gpu.capability, key)).encode()
    return directory and directory / f"tensorrt-{hashlib.sha256(identity).hexdigest()[:24]}"


class TensorRtBackend:
    name = "tensorrt"

    def is_installed(self) -> bool:
        return any(map(find_spec, LIBRARIES))

    def get_capabilities(self, model_format: str, device: Device) -> Capabilities | None:
        is_supported = device.is_cuda and model_format in ("ONNX", "a TensorRT engine")
        return Capabilities("cuda", passes=frozenset({"float16"})) if is_supported else None

    def create_session(self, model: SerializedModel, options: SessionOptions) -> Session:
        gpu = select_gpu(options.device)
        if not model.compiled_format:
            return TensorRtSession(model, options.precision, gpu)
        # Neither library reads the other's plans.
        tensorrt = load_tensorrt(LIBRARIES[model.content.startswith(_RTX_MAGIC)])
        jit_entry = _get_cache_entry(model.cache_directory, tensorrt, gpu)
        return TensorRtPlan(tensorrt, model.content, gpu, jit_entry)


class TensorRtSession:
    """Shapes that do not recur share one engine for the model's whole `input_range`.

    A directory of mixed image sizes would otherwise take dozens of builds.
    """

    name = TensorRtBackend.name

    def __init__(self, model: SerializedModel, precision: str, gpu: Gpu) -> None:
        self._tensorrt, self._model, self._gpu = load_tensorrt(), model, gpu
        self._allow_tf32 = precision == "native"
        self._plans = weakref.WeakValueDictionary[str, TensorRtPlan]()

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        min_shapes = max_shapes = {name: tensor.shape for name, tensor in inputs.items()}
        entry, input_range = self._get_entry(min_shapes, max_shapes), self._model.input_range
        if not static_shape and input_range and not (entry and entry.exists()):
            min_shapes, max_shapes = (dict.fromkeys(inputs, shape) for shape in input_range)
        key = repr((min_shapes, max_shapes))
        plan = self._plans[key] = self._plans.get(key) or self._load_plan(min_shapes, max_shapes)
        return plan.bind(inputs, static_shape)

    def _get_entry(self, min_shapes: Shapes, max_shapes: Shapes) -> Path | None:
        key = (min_shapes, max_shapes, self._allow_tf32)
        return _get_cache_entry(self._model.cache_directory, self._tensorrt, self._gpu, *key)

    def _load_plan(self, min_shapes: Shapes, max_shapes: Shapes) -> TensorRtPlan:
        entry, tensorrt = self._get_entry(min_shapes, max_shapes), self._tensorrt
        if (plan := cache.read_entry(entry)) is None:
            shape = "x".join(map(str, next(iter(max_shapes.values()))))
            limit = "up to " * (min_shapes != max_shapes)
            _log.warning(
                "%s is building for %s%s. This is done once.", tensorrt.label, limit, shape
            )
            plan = build_plan(
                tensorrt, self._model, max_shapes, min_shapes, allow_tf32=self._allow_tf32
            )
            cache.write_entry(entry, plan)
        return TensorRtPlan(tensorrt, plan, self._gpu, entry and entry.with_suffix(".jit"))
