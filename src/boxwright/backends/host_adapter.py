"""Lets an engine that works on device memory take and return host arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from boxwright.core.protocols import Binding, Session
from boxwright.runtime.cuda import DeviceArray, Gpu, Stream, check_status


class HostAdapter:
    def __init__(self, session: Session, gpu: Gpu) -> None:
        self.name, self._session, self._gpu = session.name, session, gpu

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        with self._gpu as gpu, gpu.setup_lock:
            stream = Stream(gpu)
            tensors = {
                name: DeviceArray(gpu, array.shape, array.dtype, stream.handle)
                for name, array in inputs.items()
            }
            binding = self._session.bind(tensors, static_shape)

        def run_binding() -> dict[str, np.ndarray]:
            with gpu:
                for name, array in inputs.items():
                    arguments = (tensors[name].address, array.ctypes.data, array.nbytes)
                    check_status(gpu.api.cuMemcpyHtoDAsync(*arguments, stream.handle))
                return {name: gpu.download(view) for name, view in binding().items()}

        return run_binding
