"""The few CUDA driver calls that Boxwright makes, and the resources that they own."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from boxwright.core.device import Device
from boxwright.core.errors import Error, format_install_hint, import_optional, summarize_exception
from boxwright.core.tensor_view import TensorView, compute_contiguous_strides

_NON_BLOCKING, _NO_TIMING, _PORTABLE_AND_MAPPED = 1, 2, 3
_RECORD_EXTERNAL = 1  # A captured event becomes a node, which each replay records.


@functools.cache
def load_driver() -> Any:
    bindings = import_optional("cuda.bindings.driver", format_install_hint("cuda13"))
    try:
        check_status(bindings.cuInit(0))
    except (Error, RuntimeError, OSError) as cause:
        raise Error(
            f"CUDA finds no device ({summarize_exception(cause)}). Check the NVIDIA driver with "
            "nvidia-smi, or choose the device cpu."
        ) from cause
    return bindings


def check_status(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, if it has one, or raise its error."""
    if result[0]:
        raise Error(f"The CUDA driver returned {result[0].name}.")
    return result[-1]


@functools.cache
def get_gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def select_gpu(device: Device) -> Gpu:
    count, index = check_status(load_driver().cuDeviceGetCount()), device.ordinal or 0
    if index >= count:
        raise Error(f"There is no device {device.name!r}. CUDA finds {count}, numbered from 0.")
    return get_gpu(index)


def find_owner_gpu(view: TensorView) -> Gpu:
    api = load_driver()
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = api.cuPointerGetAttribute(attribute, view.address)
    if status:
        raise Error(f"The address {view.address:#x} is not CUDA memory. Has it been freed?")
    return get_gpu(ordinal)


class Gpu:
    """One device's primary context, which PyTorch and CuPy share. `with gpu:` makes it current."""

    def __init__(self, ordinal: int) -> None:
        self.api = api = load_driver()
        self.ordinal, device = ordinal, check_status(api.cuDeviceGet(ordinal))
        self._context = check_status(api.cuDevicePrimaryCtxRetain(device))
        names = [f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR")]
        attributes = [getattr(api.CUdevice_attribute, name) for name in names]
        major, minor = (check_status(api.cuDeviceGetAttribute(each, device)) for each in attributes)
        self.capability = (major, minor)
        self.name = check_status(api.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        # Held by set-up work that may synchronize the whole device, which would abort a capture.
        self.setup_lock = threading.RLock()
        self.capturing_stream: int | None = None

    def __enter__(self) -> Gpu:
        check_status(self.api.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, *_: Any) -> None:
        self.api.cuCtxPopCurrent()

    def register_finalizer(self, owner: Any, release: Callable[[Any], Any], handle: Any) -> Any:
        """Release `handle` when `owner` is collected. At exit, the driver does that itself."""

        def release_handle() -> None:
            self.api.cuCtxPushCurrent(self._context)
            release(handle)
            self.api.cuCtxPopCurrent()

        weakref.finalize(owner, release_handle).atexit = False
        return handle

    def validate_residency(self, view: TensorView, description: str) -> None:
        owner_gpu = find_owner_gpu(view)
        if owner_gpu is not self:
            raise Error(
                f"{description} is on GPU {owner_gpu.ordinal}, but is needed on GPU {self.ordinal}."
            )

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Return zeroed bytes that the device can reach at the same address."""
        address = int(check_status(self.api.cuMemHostAlloc(max(size, 1), _PORTABLE_AND_MAPPED)))
        ctypes.memset(address, 0, size)
        block: Any = (ctypes.c_uint8 * size).from_address(address)
        self.register_finalizer(block, self.api.cuMemFreeHost, address)
        return np.frombuffer(block, np.uint8)

    def download(self, view: TensorView) -> np.ndarray:
        """Return a host copy of `view` with the same strides, once its stream has written it."""
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        spans = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        offset = -sum(span for span in spans if span < 0)
        buffer = np.empty(sum(map(abs, spans)) + view.dtype.itemsize, np.uint8)
        check_status(self.api.cuStreamSynchronize(view.stream))
        check_status(
            self.api.cuMemcpyDtoH(buffer.ctypes.data, view.address - offset, buffer.nbytes)
        )
        return np.ndarray(view.shape, view.dtype, buffer, offset, view.strides)


class Stream:
    def __init__(self, gpu: Gpu) -> None:
        created = check_status(gpu.api.cuStreamCreate(_NON_BLOCKING))
        self.handle = int(gpu.register_finalizer(self, gpu.api.cuStreamDestroy, created))


class Event:
    def __init__(self, gpu: Gpu) -> None:
        self._api = api = gpu.api
        self._handle = gpu.register_finalizer(
            self, api.cuEventDestroy, check_status(api.cuEventCreate(_NO_TIMING))
        )

    def order_streams(self, earlier: Iterable[int | None], later: int) -> None:
        """Make the stream `later` wait for what the others hold now. The host does not wait."""
        for stream in earlier:
            if stream is not None and stream != later:
                self.record(stream)
                check_status(self._api.cuStreamWaitEvent(later, self._handle, 0))

    def record(self, stream: int) -> None:
        check_status(self._api.cuEventRecord(self._handle, stream))

    def synchronize(self) -> None:
        check_status(self._api.cuEventSynchronize(self._handle))


class TimingEvent:
    """A timestamp on a stream or in a captured graph."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handle = gpu.register_finalizer(
            self, gpu.api.cuEventDestroy, check_status(gpu.api.cuEventCreate(0))
        )

    def record(self, stream: int) -> None:
        flags = _RECORD_EXTERNAL if stream == self._gpu.capturing_stream else 0
        check_status(self._gpu.api.cuEventRecordWithFlags(self._handle, stream, flags))

    def get_seconds_since(self, earlier: TimingEvent) -> float:
        return check_status(self._gpu.api.cuEventElapsedTime(earlier._handle, self._handle)) / 1e3


class CudaGraph:
    """Captures what `enqueue(stream)` queues, and replays it for the cost of one launch.

    Raises an Error if that work synchronizes or calls back to the host.
    """

    def __init__(self, gpu: Gpu, stream: int, enqueue: Callable[[int], Any]) -> None:
        self._api = api = gpu.api
        # Relaxed, because a garbage collection or another thread may free device memory meanwhile.
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with gpu.setup_lock, ExitStack() as stack:
            check_status(api.cuStreamBeginCapture(stream, mode))
            gpu.capturing_stream = stream
            try:
                enqueue(stream)
            finally:
                gpu.capturing_stream = None
                status, graph = api.cuStreamEndCapture(stream)
                if not status:
                    stack.callback(api.cuGraphDestroy, graph)
            check_status((status,))
            nodes = api.cuGraphGetNodes(graph, check_status(api.cuGraphGetNodes(graph)))[1]
            node_types = {check_status(api.cuGraphNodeGetType(node)) for node in nodes}
            if api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_HOST in node_types:
                raise Error("The captured work has a host callback, which is unsafe to replay.")
            executable = check_status(api.cuGraphInstantiate(graph, 0))
        self._executable = gpu.register_finalizer(self, api.cuGraphExecDestroy, executable)

    def launch(self, stream: int) -> None:
        check_status(self._api.cuGraphLaunch(self._executable, stream))


class DeviceArray:
    """Packed device memory. `torch.as_tensor` and `cupy.asarray` wrap it without a copy.

    Attributes:
        address: Its device pointer, for a TensorRT binding.
        stream: The stream that writes it. Work queued there sees its values.
    """

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: Any, stream: int = 1) -> None:
        self.gpu, self.shape, self.dtype, self.stream = gpu, shape, np.dtype(dtype), stream
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        allocated = check_status(gpu.api.cuMemAlloc(max(self.nbytes, 1)))
        self.address = int(gpu.register_finalizer(self, gpu.api.cuMemFree, allocated))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "stream": self.stream,
        }

    def to_view(self) -> TensorView:
        strides = compute_contiguous_strides(self.shape, self.dtype.itemsize)
        return TensorView(self.address, self.shape, strides, self.dtype, self.stream, self)
