"""Converts elementwise operators, reductions and matrix products."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from boxwright.formats.tflite.context import Context, get_axis
from boxwright.formats.tflite.reader import Operator
from boxwright.graph.builder import Value

_DIRECT_OPS = {
    **{name.upper(): name for name in "Abs Ceil Cos Elu Exp Floor Log Neg Relu Round".split()},
    **{name.upper(): name for name in "Sign Sin Sqrt Tanh Add Sub Mul Div Pow".split()},
    "LOGISTIC": "Sigmoid",
    "HARD_SWISH": "HardSwish",
    "PRELU": "PRelu",
    "ADD_N": "Sum",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
}
_BOOLEAN_OPS = {
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "LOGICAL_NOT": "Not",
}
_CLIP_BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_REDUCTION_OPS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
}


def _divide_with_floor(dividend: Value, divisor: Value) -> Value:
    if dividend.dtype.kind == "f":
        return (dividend / divisor).apply("Floor")
    return (dividend - dividend.apply("Mod", divisor)) / divisor


def _compute_gelu(value: Any, is_approximate: bool) -> Value:
    if is_approximate:
        gate = ((value + value * value * value * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh")
    else:
        gate = (value / math.sqrt(2)).apply("Erf")
    return value * (gate + 1) * 0.5


_COMPOSITE_OPS: dict[str, Callable[..., Value]] = {
    "RSQRT": lambda _, x: x.apply("Sqrt").apply("Reciprocal"),
    "SQUARE": lambda _, x: x * x,
    "SQUARED_DIFFERENCE": lambda _, x, y: (difference := x - y) * difference,
    "NOT_EQUAL": lambda _, x, y: ~(x == y),
    "FLOOR_DIV": lambda _, x, y: _divide_with_floor(x, y),
    "FLOOR_MOD": lambda _, x, y: x - _divide_with_floor(x, y) * y,
    "LEAKY_RELU": lambda options, x: x.apply("LeakyRelu", alpha=options.get_scalar(0, "f", 0.0)),
    "GELU": lambda options, x: _compute_gelu(x, options.get_scalar(0, "?")),
    **dict.fromkeys(("SELECT", "SELECT_V2"), lambda _, mask, x, y: mask.where(x, y)),
}


def _convert_elementwise(context: Context, operator: Operator) -> None:
    name, output = operator.name, operator.outputs[0]
    is_nchw = len(output.shape) == 4 and context.is_nchw(*operator.inputs)
    first, *others = (context.get_value(tensor, is_nchw) for tensor in operator.inputs)
    if name in _COMPOSITE_OPS:
        value = _COMPOSITE_OPS[name](operator.options, first, *others)
    elif name in _CLIP_BOUNDS:
        value = context.clip(first, *_CLIP_BOUNDS[name])
    elif name in _BOOLEAN_OPS:
        value = first.apply(_BOOLEAN_OPS[name], *others, dtype=bool)
    else:
        value = first.apply(_DIRECT_OPS[name], *others)
    activation = operator.options.get_scalar(0, "b") if name in ("ADD", "SUB", "MUL", "DIV") else 0
    context.set_activated_value(output, value, activation, is_nchw)


def _convert_type(context: Context, operator: Operator) -> None:
    source, output = operator.inputs[0], operator.outputs[0]
    is_real = output.is_quantized or "float" in (output.dtype or "")
    dtype = np.dtype(np.float32 if is_real else output.dtype)
    if stored := context.get_stored_tensor(source):
        if operator.name == "CAST":
            data = stored.dequantize().astype(dtype)
            stored = dataclasses.replace(output, data=data, scale=output.scale[:0])
        context.constants[output] = stored
        return
    is_nchw = context.is_nchw(source)
    context.set_value(output, context.get_value(source, is_nchw).astype(dtype), is_nchw)


def _convert_softmax(context: Context, operator: Operator) -> None:
    value: Any = context.get_value(operator.inputs[0])
    if operator.name == "SOFTMAX" and (beta := operator.options.get_scalar(0, "f")) != 1:
        value = value * beta
    op = "Softmax" if operator.name == "SOFTMAX" else "LogSoftmax"
    context.set_value(operator.outputs[0], value.apply(op, axis=-1))


def _convert_l2_normalization(context: Context, operator: Operator) -> None:
    value: Any = context.get_value(operator.inputs[0])
    norm = np.maximum(np.sqrt((value * value).sum(-1)), 1e-6)
    context.set_value(operator.outputs[0], value / norm)


def _convert_reduction(context: Context, operator: Operator) -> None:
    keeps_dims = operator.options.get_scalar(0, "?")
    is_nchw = bool(keeps_dims) and context.is_nchw(operator.inputs[0])
    value = context.get_value(operator.inputs[0], is_nchw)
    axes = [get_axis(axis, is_nchw) for axis in context.get_constant(operator, 1).ravel()]
    if operator.name == "SUM":
        value = value.apply("ReduceSum", context.add_indices(axes), keepdims=int(keeps_dims))
    else:
        value = value.apply(_REDUCTION_OPS[operator.name], axes=axes, keepdims=int(keeps_dims))
    context.set_value(operator.outputs[0], value, is_nchw)


def _convert_arg_extremum(context: Context, operator: Operator) -> None:
    indices = context.get_value(operator.inputs[0]).apply(
        "ArgMax" if operator.name == "ARG_MAX" else "ArgMin",
        dtype=np.int64,
        axis=context.get_constant(operator, 1).item(),
        keepdims=0,
    )
    context.set_value(operator.outputs[0], indices.astype(operator.outputs[0].dtype))


def _convert_top_k(context: Context, operator: Operator) -> None:
    value = context.get_value(operator.inputs[0])
    if context.get_stored_tensor(operator.inputs[1]):
        count = context.add_indices(context.get_constant(operator, 1).ravel())
    else:
        count = context.get_indices(operator.inputs[1]).reshape(1)
    values, indices = context.builder.add_node("TopK", [value, count], [value.dtype, np.int64])
    context.set_value(operator.outputs[0], values)
    context.set_value(operator.outputs[1], indices.astype(operator.outputs[1].dtype))


def _convert_fully_connected(context: Context, operator: Operator) -> None:
    source, weights, *bias = operator.inputs
    assert weights is not None
    value: Any = context.get_value(source)
    if not operator.options.get_scalar(2, "?"):  # keep_num_dims
        value = value.reshape(-1, weights.shape[1])
    if stored := context.get_stored_tensor(weights):
        value = value @ stored.dequantize().T
    else:
        value = value @ context.get_value(weights).transpose(1, 0)
    if any(bias):
        value = value + context.get_value(bias[0])
    activation = operator.options.get_scalar(0, "b")
    context.set_activated_value(operator.outputs[0], value, activation, False)


def _convert_batch_matmul(context: Context, operator: Operator) -> None:
    operands = []
    for field, tensor in enumerate(operator.inputs):
        value = context.get_value(tensor)
        if tensor and operator.options.get_scalar(field, "?"):  # adj_x and adj_y
            *batch_axes, row_axis, column_axis = range(len(tensor.shape))
            value = value.transpose(*batch_axes, column_axis, row_axis)
        operands.append(value)
    context.set_value(operator.outputs[0], operands[0].apply("MatMul", operands[1]))


MATH_CONVERTERS: dict[str, Callable[[Context, Operator], None]] = {
    **dict.fromkeys(
        (*_DIRECT_OPS, *_BOOLEAN_OPS, *_CLIP_BOUNDS, *_COMPOSITE_OPS), _convert_elementwise
    ),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY", "CAST"), _convert_type),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX"), _convert_softmax),
    **dict.fromkeys(_REDUCTION_OPS, _convert_reduction),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _convert_arg_extremum),
    "L2_NORMALIZATION": _convert_l2_normalization,
    "TOPK_V2": _convert_top_k,
    "FULLY_CONNECTED": _convert_fully_connected,
    "BATCH_MATMUL": _convert_batch_matmul,
}
