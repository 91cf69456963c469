"""Runs a slot's preprocessing, network and postprocessing as one CUDA graph."""

from __future__ import annotations

import itertools
import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from boxwright.core.detections import Detections
from boxwright.core.errors import Error
from boxwright.core.frame import Frame
from boxwright.core.protocols import Session
from boxwright.runtime.cuda import CudaGraph, DeviceArray, Gpu, Stream, TimingEvent, check_status

_log = logging.getLogger("boxwright")
# Runtimes allocate and select kernels in their first runs, which a capture does not allow.
_WARM_UP_RUNS = 2


class CudaSlot:
    """Has a stream of its own, so that its upload overlaps another slot's inference.

    With `is_timed`, CUDA events separate the stages, for `get_stage_seconds`.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._owned_stream = gpu, Stream(gpu)
        self._stream = self._owned_stream.handle
        self._events = [TimingEvent(gpu) for _ in range(4)]
        self._graphs: dict[bool, CudaGraph] = {}  # By `is_timed`.
        self._frames: Sequence[Frame] = ()
        self._run_count, self.is_timed, self.completed_at = 0, False, 0.0

    def _allocate_input(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        tensor = DeviceArray(self._gpu, shape, dtype, self._stream)
        check_status(self._gpu.api.cuMemsetD8Async(tensor.address, 0, tensor.nbytes, self._stream))
        return tensor

    def _bind(
        self, session: Session, inputs: Mapping[str, DeviceArray], static_shape: bool
    ) -> None:
        self._binding = session.bind(inputs, static_shape)
        self._is_capturable: bool = getattr(self._binding, "is_capturable", False)

    @abstractmethod
    def _stage(self, frames: Sequence[Frame]) -> int:
        """Upload the frames and update the kernels' tables. Return the bytes uploaded."""

    @abstractmethod
    def _enqueue_preprocess(self) -> None: ...

    @abstractmethod
    def _enqueue_postprocess(self, outputs: Any) -> None: ...

    @abstractmethod
    def _read_results(self) -> list[Detections]:
        """Called once the stream is idle."""

    def preprocess(self, frames: Sequence[Frame]) -> int:
        self._frames = frames  # The device reads them after this returns.
        with self._gpu:
            return self._stage(frames)

    def infer(self) -> None:
        with self._gpu:
            graph = self._graphs.get(self.is_timed) or self._capture()
            if graph:
                graph.launch(self._stream)
            else:
                self._enqueue(self._stream)
                self._run_count += 1

    def postprocess(self) -> list[Detections]:
        with self._gpu:
            check_status(self._gpu.api.cuStreamSynchronize(self._stream))
            self.completed_at = perf_counter()
            detections = self._read_results()
        self._frames = ()
        return detections

    def get_stage_seconds(self) -> list[float]:
        """Return the GPU time of preprocessing, the network and postprocessing in the last run."""
        with self._gpu:
            pairs = itertools.pairwise(self._events)
            return [end.get_seconds_since(start) for start, end in pairs]

    def _enqueue(self, stream: int) -> None:
        self._record_time(0)
        self._enqueue_preprocess()
        self._record_time(1)
        outputs = self._binding()
        self._record_time(2)
        self._enqueue_postprocess(outputs)
        self._record_time(3)

    def _record_time(self, index: int) -> None:
        if self.is_timed:
            self._events[index].record(self._stream)

    def _capture(self) -> CudaGraph | None:
        if not self._is_capturable or self._run_count < _WARM_UP_RUNS:
            return None
        try:
            graph = self._graphs[self.is_timed] = CudaGraph(self._gpu, self._stream, self._enqueue)
        except Error as error:
            _log.info("The network's kernels are launched one by one, not as a graph. %s", error)
            self._is_capturable = False
            return None
        return graph
