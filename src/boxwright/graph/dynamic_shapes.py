"""Derives a static body's shapes as functions of its input shape, so that it runs at any size.

Each axis is propagated through the graph as a list of factors, some of which are proportional to an
input axis. This identifies every constant in a Reshape or Resize, even where height and width are
equal. An operator that ties the body to one size raises `FixedShapeError`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from boxwright.graph.base import (
    CONVOLUTION_OPS,
    QUANTIZATION_OPS,
    Graph,
    Node,
    ShapeRewrite,
    SymbolicDim,
)

Shape = tuple[int, ...]
_BATCH_AXIS = 0

_RESHAPE_OPS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_WINDOW_OPS = CONVOLUTION_OPS | {"MaxPool", "AveragePool", "Pad", "SpaceToDepth", "DepthToSpace"}
_RESIZE_OPS = frozenset({"Resize", "Upsample"})
_REDUCE_OPS = frozenset({"GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"})
_BROADCAST_OPS = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "PRelu"})
_SHAPE_PRESERVING_OPS = QUANTIZATION_OPS | {
    *("Identity", "Cast", "DynamicQuantizeLinear", "Dropout", "Concat", "Split", "Softmax"),
    *("BatchNormalization", "InstanceNormalization", "Clip", "Exp", "Log", "Sqrt", "Neg", "Abs"),
    *("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "Swish", "HardSwish", "Mish", "Softplus"),
    *("Tanh", "Elu", "Selu", "Gelu", "Erf", "QuickGelu"),
}


class FixedShapeError(Exception):
    """The body supports only its exported size. The message gives the reason."""


class Factor(NamedTuple):
    """A factor of a dimension. It is proportional to `input_axis`, or constant if that is None."""

    size: Fraction
    input_axis: int | None = None


Axis = tuple[Factor, ...]


class DynamicShapes(NamedTuple):
    """`size_multiple` is the body's largest stride, which must divide the input's sides."""

    rewrites: list[ShapeRewrite]
    size_multiple: int


def derive_dynamic_shapes(
    graph: Graph, outputs: Sequence[str], shapes: Mapping[str, Shape], spatial_axes: Sequence[int]
) -> DynamicShapes:
    """`shapes` maps every tensor to its shape at the exported size."""
    input_name = graph.inputs[0].name
    input_shape = shapes[input_name]
    dynamic_axes = (_BATCH_AXIS, *spatial_axes)
    axes: dict[str, list[Axis]] = {
        input_name: [
            (Factor(Fraction(size), i if i in dynamic_axes else None),)
            for i, size in enumerate(input_shape)
        ]
    }
    rewrites, size_multiple = [], 1
    for node in graph.find_upstream_nodes(outputs):
        for tensor in node.outputs:
            if tensor in graph.activations and tensor in shapes:
                axes[tensor] = _infer_axes(graph, node, shapes[tensor], axes, shapes)
        output_axes = axes.get(node.outputs[0])
        if output_axes is None:
            continue
        if node.op in CONVOLUTION_OPS:
            factors = (axis[0] for axis in output_axes if len(axis) == 1 and _is_spatial(axis))
            for size, input_axis in factors:
                size_multiple = max(size_multiple, round(input_shape[input_axis or 0] / size))
        sizes_input = graph.get_resize_sizes_input(node) if node.op == "Resize" else None
        if node.op == "Reshape" or sizes_input:
            input_index, axis_indices = sizes_input or (1, None)
            selected_axes = [
                output_axes[index] for index in axis_indices or range(len(output_axes))
            ]
            rewrites.append(
                ShapeRewrite(
                    node,
                    input_index,
                    tuple(_to_symbolic_dim(axis, input_shape) for axis in selected_axes),
                )
            )
    return DynamicShapes(rewrites, size_multiple)


def _get_size(axis: Axis) -> Fraction:
    return math.prod((factor.size for factor in axis), start=Fraction(1))


def _get_input_axes(axis: Axis) -> tuple[int, ...]:
    return tuple(factor.input_axis for factor in axis if factor.input_axis is not None)


def _is_spatial(axis: Axis) -> bool:
    return any(_get_input_axes(axis))


def _create_static_axis(size: int) -> Axis:
    return (Factor(Fraction(size)),)


def _to_symbolic_dim(axis: Axis, input_shape: Shape) -> SymbolicDim:
    ratio = _get_size(axis) / math.prod(input_shape[index] for index in _get_input_axes(axis))
    return SymbolicDim(ratio.numerator, _get_input_axes(axis), ratio.denominator)


def _infer_axes(
    graph: Graph,
    node: Node,
    shape: Shape,
    axes: Mapping[str, list[Axis]],
    shapes: Mapping[str, Shape],
) -> list[Axis]:
    def get_operand_axes(name: str) -> list[Axis]:
        constant = graph.get_stored_value(name)
        return axes.get(name) or [
            _create_static_axis(size)
            for size in (shapes[name] if constant is None else constant.shape)
        ]

    input_axes = axes[graph.get_activation_inputs(node)[0]]
    if node.op in _RESHAPE_OPS:
        return _infer_reshape(input_axes, shape)
    if node.op == "Transpose":
        return [
            input_axes[index]
            for index in node.attributes.get("perm") or range(len(input_axes))[::-1]
        ]
    if node.op in _BROADCAST_OPS:
        return _infer_broadcast([get_operand_axes(name) for name in node.inputs], node)
    if node.op == "MatMul":
        return _infer_matmul(
            get_operand_axes(node.inputs[0]), get_operand_axes(node.inputs[1]), node
        )
    if node.op in _REDUCE_OPS and len(shape) == 2 < len(input_axes):
        return [input_axes[0], _create_static_axis(shape[1])]
    if node.op == "Gemm" and not any(map(_is_spatial, input_axes)):
        return [input_axes[0], _create_static_axis(shape[1])]
    supported_ops = _WINDOW_OPS | _RESIZE_OPS | _REDUCE_OPS | _SHAPE_PRESERVING_OPS | {"Slice"}
    if node.op not in supported_ops or len(input_axes) != len(shape):
        raise FixedShapeError(f"its {node.op} operator may depend on the input size")
    if node.op == "Concat":
        if len(graph.get_activation_inputs(node)) < len(node.inputs):
            raise FixedShapeError("it concatenates a fixed-size constant with a feature map")
        input_axes = [
            max(group, key=_get_input_axes)
            for group in zip(*map(get_operand_axes, node.inputs), strict=True)
        ]
    return [
        _infer_resized_axis(axis, size, node) for axis, size in zip(input_axes, shape, strict=True)
    ]


def _infer_resized_axis(axis: Axis, size: int, node: Node) -> Axis:
    input_size = _get_size(axis)
    if input_size == size:
        return axis
    if not _get_input_axes(axis) or (node.op in _REDUCE_OPS and _is_spatial(axis)):
        if node.op in _RESIZE_OPS and input_size == 1:
            raise FixedShapeError("it upsamples a pooled value to a fixed size")
        return _create_static_axis(size)
    # A Slice with step 2 is a stride. A pool over the whole map hard-codes the map's size.
    is_strided = node.op in _WINDOW_OPS | _RESIZE_OPS or (
        node.op == "Slice" and size * 2 == input_size
    )
    if (
        not is_strided
        or len(axis) > 1
        or not _is_spatial(axis)
        or (size == 1 and node.op == "AveragePool")
    ):
        raise FixedShapeError(f"its {node.op} operator hard-codes the input size")
    return (Factor(Fraction(size), axis[0].input_axis),)


def _infer_broadcast(operands: Sequence[list[Axis]], node: Node) -> list[Axis]:
    output_axes = []
    for index in range(-max(map(len, operands)), 0):
        aligned_axes = [operand[index] for operand in operands if len(operand) >= -index]
        non_unit_axes = [axis for axis in aligned_axes if _get_size(axis) > 1] or [
            max(aligned_axes, key=_get_input_axes)
        ]
        if len({_get_input_axes(axis) for axis in non_unit_axes}) > 1:
            raise FixedShapeError(f"its {node.op} operator uses a constant with spatial dimensions")
        output_axes.append(non_unit_axes[0])
    return output_axes


def _infer_matmul(left: list[Axis], right: list[Axis], node: Node) -> list[Axis]:
    if min(len(left), len(right)) < 2:
        raise FixedShapeError("it has a MatMul with a one-dimensional operand")
    rows, left_inner = left[-2:][:: -1 if node.attributes.get("transpose_a") else 1]
    right_inner, columns = right[-2:][:: -1 if node.attributes.get("transpose_b") else 1]
    if _get_input_axes(left_inner) != _get_input_axes(right_inner):
        raise FixedShapeError("it has a MatMul with position-dependent weights")
    return [*_infer_broadcast([left[:-2], right[:-2]], node), rows, columns]


def _infer_reshape(input_axes: list[Axis], shape: Shape) -> list[Axis]:
    """A reshape preserves the order of the factors, and moves only the boundaries between axes."""
    stack = [
        factor
        for axis in input_axes
        for factor in axis
        if factor.size > 1 or factor.input_axis is not None
    ][::-1]
    if any(factor.size == 1 and factor.input_axis for factor in stack):
        raise FixedShapeError("it reshapes a feature map with a spatial dimension of 1")
    output_axes = []
    for size in shape:
        axis: list[Factor] = []
        remaining_size = Fraction(size)
        while stack and (remaining_size > 1 or (stack[-1].size == 1 and not axis)):
            factor = stack.pop()
            if factor.size > remaining_size:
                # Area attention moves a fixed number of bands of a map into the batch axis. Any
                # other split of a dynamic axis is ambiguous: fixed window size or fixed count.
                if factor.input_axis is not None and _get_input_axes(tuple(axis)) != (_BATCH_AXIS,):
                    raise FixedShapeError("it partitions its feature maps into windows")
                stack.append(Factor(factor.size / remaining_size, factor.input_axis))
                factor = Factor(remaining_size)
            axis.append(factor)
            remaining_size /= factor.size
        output_axes.append(tuple(axis) or _create_static_axis(1))
    return output_axes
