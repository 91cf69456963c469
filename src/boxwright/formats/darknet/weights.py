"""Reads a .weights file: a header, then each convolution's float32 values, with no shapes."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from boxwright.core.errors import Error, summarize_exception
from boxwright.formats.darknet.network import Network

type ConvolutionWeights = tuple[np.ndarray, np.ndarray]  # Kernels and biases.

_VERSION = struct.Struct("<3i")
_MAX_VERSION = 1000
_ITEM_BYTES = 4
_BATCH_NORM_EPSILON = 1e-5


def count_stored_weights(path: Path) -> float:
    """The result is fractional if the file is truncated within a value."""
    try:
        with path.open("rb") as stream:
            _skip_header(stream, path)
            return (os.fstat(stream.fileno()).st_size - stream.tell()) / _ITEM_BYTES
    except OSError as cause:
        raise Error(f"Cannot read the weights {path}: {summarize_exception(cause)}.") from cause


def validate_weight_count(path: Path, network: Network) -> None:
    """Darknet itself accepts any length, and runs with the wrong weights."""
    if (stored_count := count_stored_weights(path)) != network.weight_count:
        is_short = stored_count < network.weight_count
        raise Error(
            f"{path} has {max(int(stored_count), 0):,} weights, but "
            f"{network.layers[0].section.path} describes {network.weight_count:,}. "
            f"{'Download it again if it is truncated, or use' if is_short else 'Use'} the cfg that "
            "it was trained with, which has the same classes and filters."
        )


def read_weights(path: Path, network: Network) -> dict[int, ConvolutionWeights]:
    """Return each convolution's weights by layer index, with batch normalization folded in."""
    validate_weight_count(path, network)
    weights = {}
    try:
        with path.open("rb") as stream, np.errstate(all="ignore"):
            _skip_header(stream, path)
            for index, layer in enumerate(network.layers):
                if not layer.weight_count:
                    continue
                filter_count, vector_count = layer.shape[0], 4 if layer.has_batch_norm else 1
                vectors = np.fromfile(stream, "<f4", vector_count * filter_count)
                values = np.fromfile(stream, "<f4", layer.weight_count - vectors.size)
                kernels = values.reshape(filter_count, -1, layer.size, layer.size)
                biases, *statistics = vectors.reshape(vector_count, filter_count)
                if statistics:
                    scales, means, variances = statistics
                    gains = scales / np.sqrt(variances + _BATCH_NORM_EPSILON)
                    kernels *= gains[:, None, None, None]
                    biases = biases - means * gains
                if not (np.isfinite(kernels).all() and np.isfinite(biases).all()):
                    raise Error(
                        f"{path} has NaN, infinity or a negative variance in layer {index - 1}. "
                        "Training diverged, or the file is damaged or belongs to another cfg."
                    )
                weights[index] = kernels, biases
    except (OSError, ValueError) as cause:
        raise Error(f"Cannot read the weights {path}: {summarize_exception(cause)}.") from cause
    return weights


def _skip_header(stream: BinaryIO, path: Path) -> None:
    prefix = stream.read(_VERSION.size)
    if prefix.startswith(b"version http"):
        raise Error(f"{path} is a Git LFS pointer. Fetch the weights with git lfs pull.")
    major, minor, _ = _VERSION.unpack(prefix) if len(prefix) == _VERSION.size else (-1, -1, -1)
    if not (0 <= major < _MAX_VERSION and 0 <= minor < _MAX_VERSION):
        raise Error(f"{path} has no Darknet weights header. Download it again.")
    # The count of training images has 64 bits from version 0.2 on.
    stream.seek(8 if major * 10 + minor >= 2 else 4, os.SEEK_CUR)
