"""Parses the main subgraph of a TFLite file. Field indices are those of TFLite's schema."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.backends.litert import get_port_names
from boxwright.core.errors import Error, summarize_exception
from boxwright.formats.tflite.flatbuffer import Table

MAX_FILE_BYTES = 500_000_000  # Dequantized, int8 weights then reach ONNX's limit of 2 GB.
FILE_IDENTIFIER = b"TFL3"
_PARSING_ERRORS = (ValueError, LookupError, TypeError, ArithmeticError, AssertionError, MemoryError)
_DTYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
    10: "float64",
}
_BUILTIN_NAMES = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN
""".split()
# Quantizing one of these ranges to 8 bits gives back the pixel.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))


class UnsupportedOperatorError(Exception):
    """The argument names the operator, or the variant of it, that has no conversion."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """`scale` is empty unless the tensor is quantized. `data` is None unless it is a constant.

    `signature` is `shape` with None for each dynamic dimension. `dtype` is None if unsupported.
    """

    index: int
    name: str
    shape: tuple[int, ...]
    signature: tuple[int | None, ...]
    dtype: str | None
    data: np.ndarray | None
    scale: np.ndarray
    zero_point: np.ndarray
    quantized_axis: int

    @property
    def is_quantized(self) -> bool:
        return bool(self.scale.size)

    @property
    def real_range(self) -> tuple[float, float]:
        """The real values of a quantized activation's lowest and highest integers."""
        limits, zero_point = np.iinfo(str(self.dtype)), int(self.zero_point[0])
        scale = float(self.scale[0])
        return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale

    @property
    def input_dtype(self) -> str:
        """What Boxwright feeds to this input: uint8 pixels if they are its integers, or reals."""
        if self.dtype is None:
            raise UnsupportedOperatorError(f"an input, {self.name}, of an unsupported type")
        if not self.is_quantized:
            return "float32" if "float" in self.dtype else self.dtype
        holds_pixels = self.dtype in ("int8", "uint8") and any(
            np.allclose(self.real_range, bounds, 0, 0.02 * np.ptp(bounds))
            for bounds in _PIXEL_RANGES
        )
        return "uint8" if holds_pixels else "float32"

    def dequantize(self) -> np.ndarray:
        """Return the constant's values, with every real number as float32."""
        assert self.data is not None
        if not self.is_quantized:
            return self.data.astype(np.float32) if self.data.dtype.kind == "f" else self.data
        shape = [-1 if axis == self.quantized_axis else 1 for axis in range(self.data.ndim)]
        scale, zero_point = (
            values.astype(np.float32).reshape(shape) for values in (self.scale, self.zero_point)
        )
        return np.asarray((self.data.astype(np.float32) - zero_point) * scale)


class Operator(NamedTuple):
    """None in `inputs` is an omitted optional input.

    `dilation` is (dilations, ONNX pads) for a convolution that `fold_dilations` has rewritten.
    """

    name: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Table
    custom_options: bytes
    dilation: tuple[list[int], list[int]] | None = None


class TfliteModel(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    content: bytes

    @property
    def input_names(self) -> list[str]:
        return get_port_names([tensor.name for tensor in self.inputs], "input")

    @property
    def output_names(self) -> list[str]:
        return get_port_names([tensor.name for tensor in self.outputs], "output")


@contextmanager
def report_malformed_file(path: Path) -> Iterator[None]:
    """Convert the exceptions that inconsistent offsets, indices and shapes raise to Error."""
    try:
        yield
    except Error:
        raise
    except UnsupportedOperatorError as cause:
        raise Error(
            f"{path} uses {cause}, which Boxwright cannot convert. Export the model to ONNX or "
            "without that, or pass a complete --spec with --engine litert."
        ) from cause
    except _PARSING_ERRORS as cause:
        raise Error(
            f"{path} is truncated or malformed: {summarize_exception(cause)}. Export or download "
            "it again."
        ) from cause


def read_content(path: Path) -> bytes:
    try:
        if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
            raise Error(
                f"{path} is {size_bytes / 1e6:.0f} MB; expected at most "
                f"{MAX_FILE_BYTES / 1e6:.0f} MB for a TFLite model. Export it to ONNX."
            )
        content = path.read_bytes()
    except OSError as cause:
        raise Error(f"Cannot read the model {path}: {summarize_exception(cause)}.") from cause
    if content.startswith(b"PK"):
        raise Error(f"{path} is a ZIP archive; expected a TFLite model. Extract the model from it.")
    if content[4:8] != FILE_IDENTIFIER:
        raise Error(
            f"{path} is not a TFLite model: it lacks the file identifier TFL3. Export or download "
            "it again."
        )
    return content


def read_tflite(path: Path) -> TfliteModel:
    with report_malformed_file(path):
        return parse_tflite(read_content(path))


def parse_tflite(content: bytes) -> TfliteModel:
    root = Table.read_root(content)
    names = read_operator_names(content)
    buffers = [read_buffer(buffer, content) for buffer in root.get_tables(4)]
    subgraph = root.get_tables(2)[0]
    tensors = {
        index: _read_tensor(index, table, buffers)
        for index, table in enumerate(subgraph.get_tables(0))
    }

    def get_tensors(table: Table, field: int) -> list[Tensor]:
        return [tensors[index] for index in table.get_array(field).tolist()]

    operators = [
        Operator(
            names[table.get_scalar(0, "I")],
            [None if index == -1 else tensors[index] for index in table.get_array(1).tolist()],
            get_tensors(table, 2),
            table.get_table(4),
            table.get_bytes(5),
        )
        for table in subgraph.get_tables(3)
    ]
    inputs, outputs = get_tensors(subgraph, 1), get_tensors(subgraph, 2)
    if not (inputs and outputs):
        raise ValueError("the main subgraph has no input or no output")
    return TfliteModel(inputs, outputs, operators, content)


def read_operator_names(content: bytes) -> list[str]:
    return [_read_operator_name(code) for code in Table.read_root(content).get_tables(1)]


def _read_operator_name(table: Table) -> str:
    code = max(table.get_scalar(0, "b"), table.get_scalar(3))  # The 8-bit field is deprecated.
    name = _BUILTIN_NAMES[code] if 0 <= code < len(_BUILTIN_NAMES) else f"builtin {code}"
    return table.get_string(1) if name == "CUSTOM" else name


def read_buffer(table: Table, content: bytes) -> np.ndarray:
    offset, size = table.get_scalar(1, "Q"), table.get_scalar(2, "Q")
    if offset > 1:  # The data follows the FlatBuffer.
        return np.frombuffer(content, np.uint8, size, offset)
    return table.get_array(0, np.uint8)


def _read_tensor(index: int, table: Table, buffers: list[np.ndarray]) -> Tensor:
    shape, dtype = tuple(table.get_array(0).tolist()), _DTYPES.get(table.get_scalar(1, "b"))
    signature = tuple(None if dim < 0 else dim for dim in table.get_array(7).tolist()) or shape
    buffer, data = buffers[table.get_scalar(2, "I")], None
    if dtype and (buffer.size or 0 in shape):
        data = buffer.view(dtype)
        sparsity = table.get_table(6)
        data = _densify(data, shape, sparsity) if sparsity else data.reshape(shape)
    quantization = table.get_table(4)
    scale, zero_point = quantization.get_array(2, np.float32), quantization.get_array(3, np.int64)
    if "int" not in (dtype or "") or not scale.any():
        scale = scale[:0]
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise ValueError(f"tensor {index} has a negative or non-finite quantization scale")
    zero_point = np.broadcast_to(zero_point if zero_point.size * scale.size else 0, scale.shape)
    # Some converters give a depthwise convolution's bias the axis of its weights.
    axis = quantization.get_scalar(6) if len(shape) > 1 else 0
    return Tensor(
        index, table.get_string(3), shape, signature, dtype, data, scale, zero_point, axis
    )


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Table) -> np.ndarray:
    """Expand a tensor whose dimensions, in traversal order, are each dense or CSR."""
    if math.prod(shape) > MAX_FILE_BYTES:
        raise ValueError(f"a sparse tensor has the shape {list(shape)}")
    order, block_axes = (sparsity.get_array(field).tolist() for field in (0, 1))
    dimensions = sparsity.get_tables(2)
    block_shape = [
        dimensions[order.index(len(shape) + index)].get_scalar(1)
        for index in range(len(block_axes))
    ]
    sizes = [*shape, *block_shape]
    for axis, block_size in zip(block_axes, block_shape, strict=True):
        sizes[axis] //= block_size

    def read_indices(dimension: Table, field: int) -> np.ndarray:
        dtype = (np.int32, np.uint16, np.uint8)[dimension.get_scalar(field, "B") - 1]
        return dimension.get_table(field + 1).get_array(0, dtype).astype(np.int64)

    offsets = np.zeros(1, np.int64)
    for axis, dimension in zip(order, dimensions, strict=True):
        if dimension.get_scalar(0, "b"):
            counts = np.diff(read_indices(dimension, 2)).clip(0, sizes[axis])
            offsets = offsets.repeat(counts) * sizes[axis] + read_indices(dimension, 4)
        else:
            offsets = (offsets[:, None] * sizes[axis] + np.arange(sizes[axis])).ravel()
    dense = np.zeros([sizes[axis] for axis in order], values.dtype)
    dense.reshape(-1)[offsets] = values
    owners = [*range(len(shape)), *block_axes]  # Each block axis follows the axis that it divides.
    permutation = sorted(range(len(order)), key=lambda index: (owners[order[index]], order[index]))
    return dense.transpose(permutation).reshape(shape)
