"""Describes a host or CUDA array by address and strides, without copying it."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from boxwright.core.errors import Error, format_install_hint, import_optional, summarize_exception

DEFAULT_STREAM = 1  # The legacy default stream, as DLPack and the CUDA driver number it.
_DLPACK_CUDA = (2, 13)  # Device and managed memory.


class TensorView(NamedTuple):
    """`strides` are in bytes. `owner` keeps the memory alive; on the host it is a NumPy array.

    `stream` is the CUDA stream that may still be writing it, or None on the host.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int | None
    owner: Any

    @property
    def on_gpu(self) -> bool:
        return self.stream is not None

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides, self.dtype.itemsize)

    def to_numpy(self) -> np.ndarray:
        """Return a read-only view of host memory, which keeps `owner` alive."""
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
        }
        return np.asarray(_HostView(interface, self.owner))


class _HostView:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self.owner = interface, owner


def compute_contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * extent)
    return tuple(strides[::-1][: len(shape)])


@functools.lru_cache(maxsize=256)
def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    axes = zip(shape, strides, compute_contiguous_strides(shape, itemsize), strict=True)
    return all(extent <= 1 or stride == expected for extent, stride, expected in axes)


def as_tensor_view(array: Any) -> TensorView:
    """Wrap a NumPy array, a byte buffer, or a DLPack or CUDA array interface object."""
    if isinstance(array, np.ndarray):
        return TensorView(array.ctypes.data, array.shape, array.strides, array.dtype, None, array)
    if isinstance(array, TensorView):
        return array
    try:
        return _wrap_foreign_array(array)
    except (TypeError, ValueError, BufferError, RuntimeError) as cause:
        raise Error(
            f"Cannot read a {type(array).__name__} as an array: {summarize_exception(cause)}."
        ) from cause


def _wrap_foreign_array(array: Any) -> TensorView:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return (
            _wrap_torch_tensor(array, torch)
            if array.is_cuda
            else as_tensor_view(array.numpy(force=True))
        )
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is not None:
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = tuple(
            interface.get("strides") or compute_contiguous_strides(shape, dtype.itemsize)
        )
        stream = interface.get("stream") or DEFAULT_STREAM
        return TensorView(interface["data"][0], shape, strides, dtype, stream, array)
    if hasattr(array, "__dlpack_device__"):
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_CUDA
        return _wrap_dlpack(array) if on_gpu else as_tensor_view(np.from_dlpack(array))
    return as_tensor_view(
        np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.asarray(array)
    )


def _wrap_torch_tensor(tensor: Any, torch: Any) -> TensorView:
    # PyTorch's array interface names no stream, and its DLPack export costs more than our kernels.
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    stream = torch.cuda.current_stream(tensor.get_device()).cuda_stream or DEFAULT_STREAM
    return TensorView(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, stream, tensor)


def _wrap_dlpack(array: Any) -> TensorView:
    utils = import_optional("cuda.core.utils", format_install_hint("cuda"))
    # The producer orders `stream_ptr` after its own stream.
    view = utils.StridedMemoryView.from_dlpack(array, stream_ptr=DEFAULT_STREAM)
    shape, dtype = tuple(view.shape), np.dtype(view.dtype)
    strides = compute_contiguous_strides(shape, dtype.itemsize)
    if view.strides:
        strides = tuple(stride * dtype.itemsize for stride in view.strides)
    return TensorView(view.ptr, shape, strides, dtype, DEFAULT_STREAM, (array, view))
