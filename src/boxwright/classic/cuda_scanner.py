"""Scans a frame's bands on a CUDA device. Only the ungrouped hits are downloaded."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from boxwright.classic.scan_plan import ScanPlan
from boxwright.core.frame import Frame
from boxwright.kernels.cuda import tables
from boxwright.kernels.cuda.launch import KernelGraph, Launch
from boxwright.kernels.cuda.upload import Uploader
from boxwright.kernels.pyramid import HIT, create_image_record
from boxwright.runtime.cuda import DeviceArray, Event, Gpu, Stream, check_status

_MAX_SCRATCH_BYTES = 192 << 20  # Bands that need more are split into several passes.
_MAX_BANDS_PER_PASS = 4096
INITIAL_HIT_CAPACITY = 16_384


class CudaScanner:
    """Owns a CUDA stream and the buffers of one plan. Not thread-safe."""

    parallelism = 16

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._plan = gpu, None
        with gpu:
            self._stream, self._event, self._uploader = Stream(gpu), Event(gpu), Uploader(gpu)

    def preprocess(self, frame: Frame, plan: ScanPlan) -> int:
        self._frame, stream = frame, self._stream.handle  # The device reads it after this returns.
        with self._gpu:
            if plan is not self._plan:
                self._set_plan(plan, frame)
            if self._passes:
                device_frame = self._uploader(frame, stream)
                self._event.order_streams({plane.stream for plane in device_frame.planes}, stream)
                image = create_image_record(device_frame, plan.kind == "hog", self._planes.address)
                for _, task in self._passes:
                    task["image"] = image
        return 0 if frame.on_gpu else sum(math.prod(plane.shape) for plane in frame.planes)

    def _upload_table(self, table: np.ndarray) -> int:
        self._tables.append(device_table := DeviceArray(self._gpu, (table.nbytes,), np.uint8))
        api, stream = self._gpu.api, self._stream.handle
        check_status(
            api.cuMemcpyHtoDAsync(device_table.address, table.ctypes.data, table.nbytes, stream)
        )
        check_status(api.cuStreamSynchronize(stream))
        return device_table.address

    def _set_plan(self, plan: Any, frame: Frame) -> None:
        self._tables, self._passes = list[DeviceArray](), list[tuple[KernelGraph, np.ndarray]]()
        self._plan = None
        if len(plan.bands):
            params, bands = plan.create_params(self._upload_table), plan.bands.copy()
            first_bands, max_bytes = _assign_scratch_offsets(plan.kind, bands, params)
            self._scratch = DeviceArray(self._gpu, (max_bytes,), np.uint8)
            self._planes = DeviceArray(self._gpu, (3, frame.height, frame.width), np.uint8)
            addresses = self._upload_table(params), self._upload_table(bands), self._scratch.address
            for first, end in zip(first_bands, [*first_bands[1:], len(bands)], strict=True):
                graph = KernelGraph(
                    self._gpu, tables.SCAN_TASK.itemsize, _create_launches(plan.kind, first, end)
                )
                task = graph.table.view(tables.SCAN_TASK)
                task["params"], task["bands"], task["scratch"] = addresses
                task["first_band"] = first
                self._passes.append((graph, task))
            self._hit_buffers = [
                self._allocate_hits(task, INITIAL_HIT_CAPACITY) for _, task in self._passes
            ]
        self._plan = plan

    def _allocate_hits(self, task: np.ndarray, capacity: int) -> np.ndarray:
        hits = self._gpu.allocate_pinned(capacity * HIT.itemsize)
        task["hits"], task["capacity"] = hits.ctypes.data, capacity
        return hits

    def scan(self) -> None:
        self._hit_bytes, stream = list[bytes](), self._stream.handle
        with self._gpu:
            for index, (graph, task) in enumerate(self._passes):
                while True:
                    graph(stream)
                    count = int(
                        graph.download_table(stream).view(tables.SCAN_TASK)["counter"][0, 0]
                    )
                    if count <= task["capacity"][0]:
                        break
                    self._hit_buffers[index] = self._allocate_hits(task, 2 * count)
                self._hit_bytes.append(self._hit_buffers[index][: count * HIT.itemsize].tobytes())

    def get_hits(self) -> np.ndarray:
        """Return HIT records, ordered by band, row and column."""
        hits = np.frombuffer(b"".join(self._hit_bytes), HIT)
        return hits[np.lexsort([hits["x"], hits["y"], hits["band"]])]


def _assign_scratch_offsets(
    kind: str, bands: np.ndarray, params: np.ndarray
) -> tuple[list[int], int]:
    """Set each band's `scratch_offset`. Return each pass's first band, and the scratch size."""
    if kind == "hog":
        sizes = tables.compute_hog_layout(0, bands.view(np.recarray), params.view(np.recarray)[0])[
            -1
        ]
    else:
        sizes = 4 * (bands["rows"] + 1) * params["row_pitch"]
    first_bands, end, max_bytes = [0], 0, 0
    for index, size in enumerate(sizes.tolist()):
        if end and (
            end + size > _MAX_SCRATCH_BYTES or index - first_bands[-1] == _MAX_BANDS_PER_PASS
        ):
            first_bands.append(index)
            end = 0
        bands["scratch_offset"][index], end = end, end + size
        max_bytes = max(max_bytes, end)
    return first_bands, max_bytes


def _create_launches(kind: str, first: int, end: int) -> list[Launch]:
    block, blocks = (tables.SCAN_THREADS, 1, 1), tables.SCAN_BLOCKS
    launches: list[Launch] = [] if first else [("pyramid.planes", (4 * blocks, 1, 1), block)]
    for step in tables.SCAN_STEPS[kind]:
        grid = (1 if step == "integrate" else blocks, end - first, 1)
        launches.append((f"{kind}.{step}", grid, block))
    return launches
