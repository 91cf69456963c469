"""Converts the operators that move, select or create elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from boxwright.formats.tflite.context import (
    TO_NCHW,
    Context,
    get_axis,
)
from boxwright.formats.tflite.reader import Operator, UnsupportedOperatorError
from boxwright.graph.builder import Value, concatenate

_UNBOUNDED = 2**31 - 1


def _convert_reshape(context: Context, operator: Operator) -> None:
    output = operator.outputs[0]
    if output.shape and None not in output.signature:
        shape = context.add_indices(output.shape)
    elif any(operator.inputs[1:]):
        shape = context.get_indices(operator.inputs[1])
    else:
        shape = context.add_indices(operator.options.get_array(0))
    context.set_value(output, context.get_value(operator.inputs[0]).apply("Reshape", shape))


def _convert_squeeze(context: Context, operator: Operator) -> None:
    if operator.name == "SQUEEZE":
        op, axes = "Squeeze", operator.options.get_array(0)
    else:
        op, axes = "Unsqueeze", context.get_constant(operator, 1).ravel()
    operands = [context.add_indices(axes)] if axes.size else []
    context.set_value(
        operator.outputs[0], context.get_value(operator.inputs[0]).apply(op, *operands)
    )


def _convert_transpose(context: Context, operator: Operator) -> None:
    """A transpose between NHWC and NCHW only changes the layout that the value is recorded in."""
    source, output = operator.inputs[0], operator.outputs[0]
    is_nchw = context.is_nchw(source)
    value = context.get_value(source, is_nchw)
    permutation = [get_axis(axis, is_nchw) for axis in context.get_constant(operator, 1)]
    identity = list(range(len(permutation)))
    yields_nchw = len(permutation) == 4 and [permutation[axis] for axis in TO_NCHW] == identity
    if yields_nchw or permutation == identity:
        context.set_value(output, value, yields_nchw)
    else:
        context.set_value(output, value.transpose(*permutation))


def _convert_concatenation(context: Context, operator: Operator) -> None:
    is_nchw = context.is_nchw(*operator.inputs)
    values = [context.get_value(tensor, is_nchw) for tensor in operator.inputs]
    value = concatenate(values, get_axis(operator.options.get_scalar(0), is_nchw))
    activation = operator.options.get_scalar(1, "b")
    context.set_activated_value(operator.outputs[0], value, activation, is_nchw)


def _convert_pack(context: Context, operator: Operator) -> None:
    axis = operator.options.get_scalar(1)
    axes = context.add_indices([axis])
    values = [context.get_value(tensor).apply("Unsqueeze", axes) for tensor in operator.inputs]
    context.set_value(operator.outputs[0], concatenate(values, axis))


def _convert_split(context: Context, operator: Operator) -> None:
    source = operator.inputs[operator.name == "SPLIT"]
    assert source is not None
    is_unpack, sizes = operator.name == "UNPACK", []
    if is_unpack:
        axis = operator.options.get_scalar(1)
    else:
        axis = context.get_constant(operator, 0 if operator.name == "SPLIT" else 2).item()
    if operator.name == "SPLIT_V":
        lengths = context.get_constant(operator, 1)
        remainder = source.shape[axis] - lengths.clip(0).sum()
        sizes = [context.add_indices(np.where(lengths < 0, remainder, lengths))]
    is_nchw = context.is_nchw(source) and not is_unpack
    value = context.get_value(source, is_nchw)
    dtypes = [value.dtype] * len(operator.outputs)
    parts = context.builder.add_node("Split", [value, *sizes], dtypes, axis=get_axis(axis, is_nchw))
    for output, part in zip(operator.outputs, parts, strict=True):
        value = part.apply("Squeeze", context.add_indices([axis])) if is_unpack else part
        context.set_value(output, value, is_nchw)


def _get_elements(context: Context, operator: Operator, index: int) -> list[Any]:
    """Return an index vector's elements, as integers if it is constant and otherwise as Values."""
    tensor = operator.inputs[index]
    if tensor is None or context.get_stored_tensor(tensor):
        return context.get_constant(operator, index).tolist()
    vector = context.get_indices(tensor)
    return [vector.slice(0, position, position + 1) for position in range(tensor.shape[0])]


def _apply_slices(
    context: Context, value: Value, slices: list[tuple[Any, Any, int, int]], is_nchw: bool
) -> Value:
    """Each of `slices` is (start, end, axis, step)."""
    slices = [
        (start, end, get_axis(axis, is_nchw), step)
        for start, end, axis, step in slices
        if Value in (type(start), type(end)) or (start, end, step) != (0, _UNBOUNDED, 1)
    ]
    operands = map(context.builder.add_int64_vector, zip(*slices, strict=True))
    return value.apply("Slice", *operands) if slices else value


def _convert_slice(context: Context, operator: Operator) -> None:
    starts, sizes = (_get_elements(context, operator, index) for index in (1, 2))
    source, slices = operator.inputs[0], []
    is_nchw = context.is_nchw(source)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if isinstance(size, Value):
            end = (size < 0).where(context.add_indices([_UNBOUNDED]), size + start)
        else:
            end = _UNBOUNDED if size < 0 else start + size
        slices.append((start, end, axis, 1))
    value = _apply_slices(context, context.get_value(source, is_nchw), slices, is_nchw)
    context.set_value(operator.outputs[0], value, is_nchw)


def _convert_strided_slice(context: Context, operator: Operator) -> None:
    source, output = operator.inputs[0], operator.outputs[0]
    assert source is not None
    starts, ends = (_get_elements(context, operator, index) for index in (1, 2))
    steps = context.get_constant(operator, 3).tolist()
    masks = [operator.options.get_scalar(field) for field in range(5)]
    ellipsis_rank = len(source.shape) - len(steps) + 1 + masks[3].bit_count()
    slices, new_axes, removed_axes, axis = [], list[int](), list[int](), 0
    for index, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        omits_start, omits_end, is_ellipsis, is_new, is_removed = (m >> index & 1 for m in masks)
        if is_ellipsis:
            axis += ellipsis_rank
            continue
        if is_new:
            new_axes.append(axis - len(removed_axes) + len(new_axes))
            continue
        end = start + end if operator.options.get_scalar(5, "?") else end  # offset
        start = (0 if step > 0 else -1) if omits_start else start
        end = (_UNBOUNDED if step > 0 else -_UNBOUNDED) if omits_end else end
        if is_removed:
            end, step = _UNBOUNDED if isinstance(start, int) and start == -1 else start + 1, 1
            removed_axes.append(axis)
        slices.append((start, end, axis, step))
        axis += 1
    is_nchw = context.is_nchw(source) and not (new_axes or removed_axes)
    value = _apply_slices(context, context.get_value(source, is_nchw), slices, is_nchw)
    for op, axes in (("Squeeze", removed_axes), ("Unsqueeze", new_axes)):
        value = value.apply(op, context.add_indices(axes)) if axes else value
    context.set_value(output, value, is_nchw)


def _convert_reverse(context: Context, operator: Operator) -> None:
    is_nchw = context.is_nchw(operator.inputs[0])
    slices = [(-1, -_UNBOUNDED, axis, -1) for axis in context.get_constant(operator, 1).ravel()]
    value = _apply_slices(context, context.get_value(operator.inputs[0], is_nchw), slices, is_nchw)
    context.set_value(operator.outputs[0], value, is_nchw)


def _convert_gather(context: Context, operator: Operator) -> None:
    source, index_tensor = operator.inputs
    assert source is not None
    axis, batch_rank = operator.options.get_scalar(0), operator.options.get_scalar(1)
    value, indices = context.get_value(source), context.get_indices(index_tensor)
    if operator.name == "GATHER_ND":
        value = value.apply("GatherND", indices)
    elif not batch_rank:
        value = value.apply("Gather", indices, axis=axis)
    elif batch_rank == axis % len(source.shape):
        indices = indices.apply("Unsqueeze", context.add_indices([-1]))
        value = value.apply("GatherND", indices, batch_dims=batch_rank)
    else:
        raise UnsupportedOperatorError(f"GATHER with axis {axis} and batch_dims {batch_rank}")
    context.set_value(operator.outputs[0], value)


def _convert_repetition(context: Context, operator: Operator) -> None:
    source, shape = operator.inputs[:: -1 if operator.name == "FILL" else 1]
    op = "Tile" if operator.name == "TILE" else "Expand"
    value = context.get_value(source).apply(op, context.get_indices(shape))
    context.set_value(operator.outputs[0], value)


def _convert_shape(context: Context, operator: Operator) -> None:
    source, output = operator.inputs[0], operator.outputs[0]
    if source and source.shape and None not in source.signature:
        data = np.array(source.shape, output.dtype)
        context.constants[output] = dataclasses.replace(output, data=data)
    else:
        shape = context.get_value(source).apply("Shape", dtype=np.int64)
        context.set_value(output, shape.astype(output.dtype))


def _convert_zeros_like(context: Context, operator: Operator) -> None:
    value = context.get_value(operator.inputs[0])
    zero = context.builder.add_constant(0, value.dtype)
    shape = value.apply("Shape", dtype=np.int64)
    context.set_value(operator.outputs[0], zero.apply("Expand", shape))


def _convert_range(context: Context, operator: Operator) -> None:
    start, *others = map(context.get_value, operator.inputs)
    context.set_value(operator.outputs[0], start.apply("Range", *others))


def _convert_where(context: Context, operator: Operator) -> None:
    indices = context.get_value(operator.inputs[0]).apply("NonZero", dtype=np.int64)
    context.set_value(operator.outputs[0], indices.transpose(1, 0))


SHAPE_CONVERTERS: dict[str, Callable[[Context, Operator], None]] = {
    **dict.fromkeys(("SQUEEZE", "EXPAND_DIMS"), _convert_squeeze),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _convert_split),
    **dict.fromkeys(("GATHER", "GATHER_ND"), _convert_gather),
    **dict.fromkeys(("TILE", "BROADCAST_TO", "FILL"), _convert_repetition),
    "RESHAPE": _convert_reshape,
    "TRANSPOSE": _convert_transpose,
    "CONCATENATION": _convert_concatenation,
    "PACK": _convert_pack,
    "SLICE": _convert_slice,
    "STRIDED_SLICE": _convert_strided_slice,
    "REVERSE_V2": _convert_reverse,
    "SHAPE": _convert_shape,
    "ZEROS_LIKE": _convert_zeros_like,
    "RANGE": _convert_range,
    "WHERE": _convert_where,
}
