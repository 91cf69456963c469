"""The host's side of the CUDA kernels: their buffers, and their launches as replayable graphs.

Each object serves one thread at a time, with its GPU current.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxwright.core.geometry import LetterboxTransform
from boxwright.core.tensor_view import TensorView
from boxwright.kernels.cuda import compiler, tables
from boxwright.kernels.head_plan import ANCHOR_SLICE, HeadPlan, compute_inverse_transform
from boxwright.runtime.cuda import CudaGraph, DeviceArray, Event, Gpu, Stream, check_status

Launch = tuple[str, tuple[int, int, int], tuple[int, int, int]]  # Kernel, grid and block.


class KernelGraph:
    """Uploads `table` and runs some kernels on it, for the cost of one launch."""

    def __init__(self, gpu: Gpu, table_bytes: int, launches: Sequence[Launch]) -> None:
        self._gpu = gpu
        self.table, self._device_copy = (
            gpu.allocate_pinned(table_bytes),
            DeviceArray(gpu, (table_bytes,), np.uint8),
        )
        self.address = self._device_copy.address
        self._launches = [(compiler.load_kernel(name, gpu), *rest) for name, *rest in launches]
        capture_stream = Stream(gpu)
        self._graph = CudaGraph(gpu, capture_stream.handle, self._enqueue)

    def _enqueue(self, stream: int) -> None:
        api, table, arguments = self._gpu.api, self.table, ((self.address,), (ctypes.c_int64,))
        check_status(api.cuMemcpyHtoDAsync(self.address, table.ctypes.data, table.nbytes, stream))
        for kernel, grid, block in self._launches:
            check_status(api.cuLaunchKernel(kernel, *grid, *block, 0, stream, arguments, 0))

    def __call__(self, stream: int) -> None:
        if stream == self._gpu.capturing_stream:  # A graph launch cannot be captured.
            self._enqueue(stream)
        else:
            self._graph.launch(stream)

    def download_table(self, stream: int) -> np.ndarray:
        """Return the table as the kernels left it."""
        return self._gpu.download(self._device_copy.to_view()._replace(stream=stream))


class DevicePostprocess:
    """From a head's tensors on the GPU to final boxes, which the kernel writes to the host."""

    def __init__(self, gpu: Gpu, plan: HeadPlan, batch_size: int) -> None:
        self._gpu, self._plan, self._event = gpu, plan, Event(gpu)
        params, slice_count = plan.params[0], plan.slice_count
        max_det, cells = int(params["max_det"]), plan.cell_count
        max_key_count = cells * (int(params["score_columns"]) if params["multi_label"] else 1)
        select_grid = (max(-(-cells // tables.SELECT_CELLS), 1), batch_size, 1)
        launches: list[Launch] = [
            ("select", select_grid, (tables.SELECT_CELLS, tables.SELECT_LANES, 1)),
            ("suppress", (batch_size, 1, 1), (tables.NMS_TILE_SIZE, tables.SUPPRESS_LANES, 1)),
        ]
        if plan.extra_columns:
            launches.append(("extras", (batch_size, 1, 1), (tables.EXTRAS_THREADS, 1, 1)))
        tasks_end = batch_size * tables.POSTPROCESS_TASK.itemsize
        slices_end = tasks_end + batch_size * slice_count * ANCHOR_SLICE.itemsize
        self._kernel_graph = kernel_graph = KernelGraph(
            gpu, slices_end + len(plan.class_mask), launches
        )
        tasks, frame_indices = (
            kernel_graph.table[:tasks_end].view(tables.POSTPROCESS_TASK),
            np.arange(batch_size),
        )
        self._anchor_slices = (
            kernel_graph.table[tasks_end:slices_end].view(np.int64).reshape(batch_size, -1)
        )
        kernel_graph.table[slices_end:] = plan.class_mask
        tasks["rules"], tasks["slice_count"] = params, slice_count
        tasks["anchor_slices"] = (
            kernel_graph.address + tasks_end + frame_indices * slice_count * ANCHOR_SLICE.itemsize
        )
        tasks["allowed"] = kernel_graph.address + slices_end

        self._scratch = []
        sizes = {"keys": 8 * max_key_count, "boxes": tables.BOX_BYTES * cells}
        for field, size in (
            sizes | {"kept": tables.KEPT_BYTES * max_det, "slots": 4 * max_det}
        ).items():
            self._scratch.append(DeviceArray(gpu, (batch_size, size), np.uint8))
            tasks[field] = self._scratch[-1].address + frame_indices * size
        words = 1 + (6 + plan.extra_columns) * max_det
        results = gpu.allocate_pinned(4 * batch_size * words).view(np.int32).reshape(batch_size, -1)
        parts = np.split(results, [1, 1 + 4 * max_det, 1 + 5 * max_det, 1 + 6 * max_det], 1)
        counts, boxes, scores, classes, extras = parts
        names = ("out_count", "out_boxes", "out_scores", "out_classes", "out_extras")
        outputs = dict(zip(names, parts, strict=True))
        for field, part in outputs.items():
            tasks[field] = part.ctypes.data + frame_indices * results.strides[0]
        self._results = [
            (
                boxes[i].view(np.float32).reshape(-1, 4),
                scores[i].view(np.float32),
                classes[i],
                extras[i].view(np.float32).reshape(max_det, plan.extra_columns),
            )
            for i in range(batch_size)
        ]
        self._counts, self._producers = counts[:, 0], set[int | None]()
        self._inverse_transforms = tasks["inverse_transform"]
        self._addresses: Sequence[int] = ()
        self._transforms: Sequence[LetterboxTransform] = ()

    def set_inputs(self, views: Sequence[TensorView]) -> None:
        """Point the table at the head's tensors."""
        addresses = [view.address for view in views]
        if addresses != self._addresses:
            for view in views:
                if view.address:  # An empty tensor has none.
                    self._gpu.validate_residency(view, "An output")
            self._anchor_slices[:] = self._plan.get_anchor_slices(addresses)[
                : len(self._anchor_slices)
            ].view(np.int64)
            self._addresses = addresses
        self._producers = {view.stream for view in views}

    def set_placements(self, transforms: Sequence[LetterboxTransform]) -> None:
        if transforms != self._transforms:
            self._inverse_transforms[:] = [
                compute_inverse_transform(transform) for transform in transforms
            ]
            self._transforms = transforms

    def enqueue(self, stream: int) -> None:
        self._event.order_streams(self._producers, stream)
        self._kernel_graph(stream)

    def read_results(self) -> list[list[np.ndarray]]:
        """Return each frame's boxes, scores, class ids and extras. The stream must be idle."""
        counts = self._counts.tolist()
        return [
            [part[:count].copy() for part in parts]
            for count, parts in zip(counts, self._results, strict=True)
        ]


class DeviceMasks:
    """Computes the logits inside each box from prototypes that stay on the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        grid, block = (tables.MASK_BLOCKS, 1, 1), (tables.EXTRAS_THREADS, 1, 1)
        self._kernel_graph = KernelGraph(
            gpu, tables.MASK_TASK.itemsize, [("extras.masks", grid, block)]
        )
        self._gpu, self._staging = gpu, np.empty(0, np.uint8)

    def __call__(
        self, stream: int, prototypes: Any, weights: np.ndarray, windows: np.ndarray, area: int
    ) -> np.ndarray:
        arguments = np.frombuffer(windows.tobytes() + weights.tobytes(), np.uint8)
        gpu, size, task = (
            self._gpu,
            len(arguments) + 4 * area,
            self._kernel_graph.table.view(tables.MASK_TASK),
        )
        if len(self._staging) < size:
            self._staging, self._device_copy = (
                gpu.allocate_pinned(2 * size),
                DeviceArray(gpu, (2 * size,), np.uint8),
            )
        if area:
            self._staging[: len(arguments)], address = arguments, self._staging.ctypes.data
            check_status(
                gpu.api.cuMemcpyHtoDAsync(
                    self._device_copy.address, address, len(arguments), stream
                )
            )
            task["prototypes"], (task["count"], task["weight_count"]) = prototypes, weights.shape
            task["windows"], task["logits"] = self._device_copy.address, address + len(arguments)
            task["weights"] = self._device_copy.address + windows.nbytes
            self._kernel_graph(stream)
            check_status(gpu.api.cuStreamSynchronize(stream))
        return self._staging[len(arguments) : size].view(np.float32).copy()
