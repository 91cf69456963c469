"""A CUDA driver whose device memory is host memory, and whose kernels run in Numba's simulator.

Queued work runs at once, so it checks what is computed and copied, but not ordering. It logs
the calls, from which tests check that. As on a GPU, synchronizing a stream aborts its capture.
"""

import ctypes
import itertools
import time
from types import SimpleNamespace

import numpy as np

from boxwright.kernels.cuda import compiler

OK = 0
INVALID = SimpleNamespace(name="CUDA_ERROR_INVALID_VALUE")
INVALIDATED = SimpleNamespace(name="CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")


class Names:
    def __getattr__(self, name):
        return name


class FakeDriver:
    CUpointer_attribute = CUdevice_attribute = CUstreamCaptureMode = CUgraphNodeType = Names()
    _PLAIN = (
        "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuDeviceGetAttribute cuCtxPushCurrent "
        "cuCtxPopCurrent cuStreamCreate cuStreamDestroy cuStreamWaitEvent "
        "cuEventCreate cuEventDestroy cuEventRecord cuEventSynchronize cuGraphDestroy "
        "cuGraphExecDestroy"
    ).split()

    def __init__(self):
        self.calls, self._blocks, self._recording = [], {}, {}
        self._handles = itertools.count(100)
        self._timestamps, self._invalidated = {}, set()

    def __getattr__(self, name):
        if name not in self._PLAIN and not hasattr(type(self), f"_{name}"):
            raise AttributeError(name)

        def call(*arguments):
            self.calls.append((name, *arguments))
            if name in self._PLAIN:
                return OK, next(self._handles)
            return getattr(self, f"_{name}")(*arguments)

        return call

    def queue(self, stream, work):
        self._recording[stream].append(work) if stream in self._recording else work()
        return (OK,)

    def _cuDeviceGetCount(self):
        return OK, 1

    def _cuDeviceGetName(self, length, device):
        return OK, b"Simulated GPU".ljust(length, b"\0")

    def _cuDriverGetVersion(self):
        return OK, 13000

    def _cuStreamSynchronize(self, stream):
        if stream in self._recording:
            self._invalidated.add(stream)
            return (INVALIDATED,)
        return (OK,)

    def _cuEventRecordWithFlags(self, event, stream, flags):
        assert flags == (stream in self._recording), "only an external event is recorded by replays"
        return self.queue(stream, lambda: self._timestamps.update({event: time.perf_counter()}))

    def _cuEventElapsedTime(self, start, end):
        return OK, (self._timestamps[end] - self._timestamps[start]) * 1e3

    def _cuGraphGetNodes(self, graph, count=0):
        return OK, graph[:count], len(graph)

    def _cuGraphNodeGetType(self, node):
        return OK, "CU_GRAPH_NODE_TYPE_KERNEL"

    def _cuMemsetD32Async(self, address, value, count, stream):
        words = np.full(count, value, np.uint32)
        return self.queue(stream, lambda: ctypes.memmove(address, words.ctypes.data, words.nbytes))

    def _cuMemAlloc(self, size, flags=0):
        block = np.full(size, 0xAB, np.uint8)
        self._blocks[block.ctypes.data] = block
        return OK, block.ctypes.data

    def _cuMemFree(self, address):
        del self._blocks[address]
        return (OK,)

    _cuMemHostAlloc, _cuMemFreeHost = _cuMemAlloc, _cuMemFree

    def _cuPointerGetAttribute(self, attribute, address):
        known = any(
            0 <= address - start < len(block) for start, block in list(self._blocks.items())
        )
        return (OK, 0) if known else (INVALID, None)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream=None):
        return self.queue(stream, lambda: ctypes.memmove(target, source, size))

    _cuMemcpyDtoH = _cuMemcpyDtoHAsync = _cuMemcpyHtoDAsync

    def _cuMemsetD8Async(self, address, value, size, stream):
        return self.queue(stream, lambda: ctypes.memset(address, value, size))

    def _cuStreamBeginCapture(self, stream, mode):
        self._recording[stream] = []
        return (OK,)

    def _cuStreamEndCapture(self, stream):
        graph = self._recording.pop(stream)
        if stream in self._invalidated:
            self._invalidated.remove(stream)
            return INVALIDATED, None
        return OK, graph

    def _cuGraphInstantiate(self, graph, flags):
        return OK, graph

    def _cuGraphLaunch(self, graph, stream):
        assert stream not in self._recording, "a graph launch cannot be captured"
        for work in graph:
            work()
        return (OK,)

    def _cuLaunchKernel(self, kernel, *rest):
        grid, block, (_, stream, (values, _), _) = rest[:3], rest[3:6], rest[6:]
        return self.queue(stream, lambda: kernel[grid, block](*values))


def install(monkeypatch):
    from numba import cuda

    from boxwright.kernels.cuda import tables
    from boxwright.runtime import cuda as core

    driver = FakeDriver()
    monkeypatch.setattr(core, "load_driver", lambda: driver)
    monkeypatch.setattr(
        compiler, "load_kernel", lambda name, gpu: cuda.jit(compiler.get_kernel_function(name))
    )
    monkeypatch.setattr(tables, "SUPPRESS_LANES", 2)  # Each simulated thread is a real one.
    monkeypatch.setattr(tables, "SCAN_THREADS", 4)
    monkeypatch.setattr(tables, "SCAN_BLOCKS", 2)
    monkeypatch.setattr(tables, "EXTRAS_THREADS", 4)
    monkeypatch.setattr(tables, "MASK_BLOCKS", 2)
    core.get_gpu.cache_clear()
    return driver
