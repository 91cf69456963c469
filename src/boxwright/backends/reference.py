"""Sessions that run a model without optimizations, as a reference and as a fallback."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.backends.probe import REFERENCE_RUNNERS, Probe
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.protocols import Binding, SerializedModel, Session

Tensors = Mapping[str, np.ndarray]


class ReferenceSession:
    """One binding at a time, in float32, with the declared shapes and no optional optimizations.

    A backend with no reference runner of its own is compared with another runtime's.
    """

    def __init__(self, name: str, model: SerializedModel) -> None:
        self.name, self._model = name, model
        self._run: Any = None
        self._lock = threading.Lock()

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        def run_binding() -> Any:
            with self._lock:
                try:
                    self._run = self._run or REFERENCE_RUNNERS.get(self.name, Probe)(self._model)
                    return self._run(inputs)
                except RuntimeError as cause:
                    raise Error(
                        f"{self.name} failed to run the model: {summarize_exception(cause)}."
                    ) from cause

        return run_binding


@dataclass
class ChannelsLastAdapter:
    """Adapts `session`, whose tensors are NCHW, to the NHWC inputs or outputs of a tuned model."""

    name: str
    session: Session
    transposes_inputs: bool
    transposes_outputs: bool

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        views = transpose_to_nchw(inputs) if self.transposes_inputs else inputs
        buffers = {name: view.copy() for name, view in views.items()}
        binding = self.session.bind(buffers, static_shape)

        def run_binding() -> Any:
            for name, view in views.items():
                buffers[name][...] = view
            outputs = binding()
            if not self.transposes_outputs:
                return outputs
            return {name: tensor.transpose(0, 2, 3, 1) for name, tensor in outputs.items()}

        return run_binding


def transpose_to_nchw(tensors: Tensors) -> Tensors:
    return {name: tensor.transpose(0, 3, 1, 2) for name, tensor in tensors.items()}
