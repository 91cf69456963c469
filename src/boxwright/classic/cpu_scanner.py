"""Scans a frame's bands on a CPU thread pool."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from boxwright.classic.scan_plan import ScanPlan
from boxwright.core.errors import Error
from boxwright.core.frame import Frame
from boxwright.kernels.cpu import cascade, hog
from boxwright.kernels.cpu.pyramid import HostImage
from boxwright.kernels.pyramid import HIT

_KERNELS = {"cascade": cascade, "hog": hog}
_MIN_PIXELS_PER_THREAD = 60_000  # With fewer pixels, waking a thread costs more than it saves.


class HostScanner:
    """Not thread-safe. Reuses its buffers between frames."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = self.parallelism = thread_count
        self._image, self._plan = HostImage(), None
        self._scratch_buffers: dict[int, np.ndarray] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._hits: list[bytes] = []
        self._tables: list[np.ndarray] = []

    def preprocess(self, frame: Frame, plan: ScanPlan) -> int:
        if frame.on_gpu:
            raise Error(
                "This frame is on a GPU, but the detector is on the CPU. Load it with "
                'device="cuda" if that is an NVIDIA GPU, or copy the frame to the host.'
            )
        if plan is not self._plan:
            self._set_plan(plan, frame.width)
        return self._image.set_frame(frame, plan.kind == "hog")

    def _retain_table(self, table: np.ndarray) -> int:
        self._tables.append(table)
        return table.ctypes.data

    def _set_plan(self, plan: Any, source_width: int) -> None:
        self._tables, bands = [], plan.bands
        self._params = plan.create_params(self._retain_table)
        band_sizes = _KERNELS[plan.kind].compute_scratch_sizes(source_width, bands, self._params[0])
        sizes = [int(np.max(band_size, initial=0)) for band_size in band_sizes]
        sizes.append(
            HIT.itemsize * int((bands["window_columns"] * bands["window_rows"]).max(initial=0))
        )
        self._scratch_offsets = list(
            itertools.accumulate((-(-size // 64) * 64 for size in sizes), initial=0)
        )
        pixels = bands["columns"] * bands["rows"]
        self._band_order = np.argsort(-pixels, kind="stable").tolist()
        self._max_workers = min(int(pixels.sum()) // _MIN_PIXELS_PER_THREAD + 1, len(bands))
        self._plan = plan

    def scan(self) -> None:
        band_indices, extra_workers = (
            iter(self._band_order),
            min(self._max_workers, self.thread_count) - 1,
        )
        self._hits = [b""] * len(self._band_order)
        futures = [
            self._get_pool().submit(self._scan_bands, n + 1, band_indices)
            for n in range(extra_workers)
        ]
        try:
            self._scan_bands(0, band_indices)
        finally:
            for future in futures:
                future.result()

    def _get_pool(self) -> ThreadPoolExecutor:
        """Return this process's pool: a forked process has none of its parent's threads."""
        if (pid := os.getpid()) not in self._pools:
            self._pools = {pid: ThreadPoolExecutor(self.thread_count - 1)}
        return self._pools[pid]

    def _get_scratch(self, worker: int) -> np.ndarray:
        if len(self._scratch_buffers.get(worker, ())) < self._scratch_offsets[-1] + 64:
            self._scratch_buffers[worker] = np.zeros(self._scratch_offsets[-1] + 64, np.uint8)
        scratch = self._scratch_buffers[worker]
        return scratch[-scratch.ctypes.data % 64 :]

    def _scan_bands(self, worker: int, band_indices: Iterator[int]) -> None:
        assert self._plan is not None
        scratch, kernel = self._get_scratch(worker), _KERNELS[self._plan.kind].scan_band
        image, bands = self._image.record.ctypes.data, self._plan.bands.ctypes.data
        *buffers, hits, _ = (scratch.ctypes.data + start for start in self._scratch_offsets)
        params, hit_bytes = self._params.ctypes.data, scratch[self._scratch_offsets[-2] :]
        for index in band_indices:
            if count := kernel(image, bands, index, params, tuple(buffers), hits):
                self._hits[index] = hit_bytes[: count * HIT.itemsize].tobytes()

    def get_hits(self) -> np.ndarray:
        """Return HIT records, ordered by band, row and column."""
        return np.frombuffer(b"".join(self._hits), HIT)

    def compute_blocks(self, index: int) -> np.ndarray:
        """Return a view [row, feature, column] of a band's blocks, for a HOG without weights."""
        assert self._plan is not None
        self._scan_bands(0, iter([index]))
        shape = (-1, int(self._params[0]["features"]), int(self._plan.bands[index]["phase_length"]))
        values = self._get_scratch(0)[self._scratch_offsets[-3] : self._scratch_offsets[-2]].view(
            np.float32
        )
        return values[: len(values) - len(values) % (shape[1] * shape[2])].reshape(shape)
