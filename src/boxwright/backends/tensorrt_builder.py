"""Imports TensorRT or TensorRT-RTX, and builds an engine from ONNX."""

from __future__ import annotations

import functools
import logging
import time
from collections import deque
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from boxwright.core.errors import Error, format_install_hint, import_optional
from boxwright.core.protocols import SerializedModel

Shapes = Mapping[str, tuple[int, ...]]

_log = logging.getLogger("boxwright")
LIBRARIES = ("tensorrt", "tensorrt_rtx")  # In order of preference.
_MIN_VERSION = 10
_PROGRESS_INTERVAL_SECONDS = 5


class TensorRt:
    """One of the two libraries, which share an API, with its logger."""

    def __init__(self, name: str) -> None:
        self.api = api = import_optional(name, format_install_hint("tensorrt"))
        self.is_rtx = name == "tensorrt_rtx"
        self.name, self.label = name, f"TensorRT{'-RTX' * self.is_rtx} {api.__version__}"
        if not self.is_rtx and int(api.__version__.partition(".")[0]) < _MIN_VERSION:
            raise Error(
                f"{self.label} is installed; expected version {_MIN_VERSION} or later. Upgrade "
                'it, or pass engine="onnxruntime".'
            )
        self._errors = errors = deque[str](maxlen=3)

        class Logger(api.ILogger):  # type: ignore[name-defined, misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(message)
                elif severity == api.ILogger.Severity.WARNING:
                    _log.info("TensorRT: %s", message.strip())

        self.logger = Logger()
        api.init_libnvinfer_plugins(self.logger, "")

    def pop_errors(self) -> str:
        """Return the library's latest error messages. Its calls return only None or False."""
        messages = [" ".join(message.split()).rstrip(".") for message in self._errors]
        self._errors.clear()
        return "; ".join(dict.fromkeys(messages))[:600] or "it gave no reason"


@functools.cache
def load_tensorrt(preferred: str | None = None) -> TensorRt:
    installed = [name for name in LIBRARIES if find_spec(name)] or LIBRARIES[-1:]
    return _load_library(preferred if preferred in installed else installed[0])


_load_library = functools.cache(TensorRt)


def build_plan(
    tensorrt: TensorRt,
    model: SerializedModel,
    shapes: Shapes,
    min_shapes: Shapes | None = None,
    *,
    allow_tf32: bool = False,
    for_current_gpu: bool = True,
) -> bytes:
    """Return a serialized engine for inputs of `shapes`, or of `min_shapes` up to `shapes`.

    The precision is the ONNX's own. TensorRT-RTX needs no GPU unless `for_current_gpu` is set.
    """
    from boxwright.backends.tensorrt_onnx import serialize_for_parser

    api = tensorrt.api
    builder = api.Builder(tensorrt.logger)
    definition = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(definition, tensorrt.logger)
    if not parser.parse(serialize_for_parser(model, shapes, min_shapes or shapes)):
        tensorrt.pop_errors()
        reason = " ".join(str(parser.get_error(0)).split())[:600]
        raise Error(
            f'{tensorrt.label} cannot parse this model: {reason}. Try device="cuda", or a float '
            "export without NMS."
        )
    config = builder.create_builder_config()
    if not allow_tf32:
        config.clear_flag(api.BuilderFlag.TF32)
    if tensorrt.is_rtx and for_current_gpu:
        config.num_compute_capabilities = 1
        config.set_compute_capability(api.ComputeCapability.CURRENT, 0)
    if min_shapes and min_shapes != shapes:
        profile = builder.create_optimization_profile()
        for name, shape in shapes.items():
            profile.set_shape(name, min_shapes[name], (min_shapes[name][0], *shape[1:]), shape)
        config.add_optimization_profile(profile)
    config.progress_monitor = monitor = _create_progress_monitor(api)
    plan = builder.build_serialized_network(definition, config)
    del monitor  # It had to outlive the build.
    if plan is None:
        raise Error(f"{tensorrt.label} cannot build this model: {tensorrt.pop_errors()}.")
    return bytes(plan)


def _create_progress_monitor(api: Any) -> Any:
    step_counts: dict[str, int] = {}
    started = reported = time.monotonic()

    class ProgressMonitor(api.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent_phase: str | None, step_count: int) -> None:
            step_counts[phase] = step_count

        def step_complete(self, phase: str, step: int) -> bool:
            nonlocal reported
            if (now := time.monotonic()) - reported >= _PROGRESS_INTERVAL_SECONDS:
                reported, progress = now, f"step {step + 1} of {step_counts.get(phase, '?')}"
                _log.warning("TensorRT build, %.0f s: %s, %s.", now - started, phase, progress)
            return True

        def phase_finish(self, phase: str) -> None:
            pass

    return ProgressMonitor()
