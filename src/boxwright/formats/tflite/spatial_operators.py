"""Converts the operators that ONNX defines on NCHW tensors only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from boxwright.formats.tflite.context import TO_NCHW, Context
from boxwright.formats.tflite.reader import Operator, Tensor, UnsupportedOperatorError
from boxwright.graph.builder import Value, concatenate

_SAME_PADDING = 0


def _get_strides(operator: Operator) -> list[int]:
    strides = [operator.options.get_scalar(field) for field in (2, 1)]
    if min(strides) < 1:
        raise ValueError(f"{operator.name} has the strides {strides}")
    return strides


def _get_padding(operator: Operator, extents: Sequence[int]) -> dict[str, Any]:
    """Return ONNX's padding attribute. `extents` is the dilated kernel's (height, width)."""
    assert operator.inputs[0] is not None
    if operator.options.get_scalar(0, "b") != _SAME_PADDING:
        return {"pads": [0] * 4}
    totals, sizes = [], operator.inputs[0].signature[1:3]
    for size, extent, stride in zip(sizes, extents, _get_strides(operator), strict=True):
        if size is None and stride > 1:
            return {"auto_pad": "SAME_UPPER"}
        totals.append(max(extent - ((size or 0) % stride or stride), 0))
    return {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _add_weights(context: Context, operator: Operator, permutation: Sequence[int]) -> Value:
    if stored := context.get_stored_tensor(operator.inputs[1]):
        return context.builder.add_constant(stored.dequantize().transpose(permutation), np.float32)
    return context.get_value(operator.inputs[1]).transpose(*permutation)


def _add_bias(context: Context, operator: Operator, index: int) -> list[Value]:
    return [context.get_value(tensor) for tensor in operator.inputs[index:] if tensor]


def fold_dilations(operators: list[Operator]) -> list[Operator]:
    """Replace SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND with a dilated convolution."""
    producers: dict[Tensor | None, Operator] = {
        tensor: operator for operator in operators for tensor in operator.outputs
    }
    folded, removed_tensors = list[Operator](), set[Tensor]()
    for operator in operators:
        convolution, first = operator, None
        if operator.name == "BATCH_TO_SPACE_ND":
            convolution = producers[operator.inputs[0]]
        if convolution is not operator and convolution.name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            first = producers.get(convolution.inputs[0])
        if first and first.name == "SPACE_TO_BATCH_ND":
            block, pads, crops = (
                np.array(tensor.data if tensor else None, int)
                for tensor in (*first.inputs[1:], operator.inputs[2])
            )
            is_valid = convolution.options.get_scalar(0, "b") != _SAME_PADDING
            if is_valid and _get_strides(convolution) == [1, 1] and (pads >= crops).all():
                removed_tensors.update(first.outputs, convolution.outputs)
                operator = convolution._replace(
                    inputs=[first.inputs[0], *convolution.inputs[1:]],
                    outputs=operator.outputs,
                    dilation=(block.tolist(), (pads - crops).T.ravel().tolist()),
                )
        folded.append(operator)
    return [operator for operator in folded if removed_tensors.isdisjoint(operator.outputs)]


def _convert_convolution(context: Context, operator: Operator) -> None:
    (source, weights, *_), options = operator.inputs, operator.options
    assert source is not None and weights is not None
    is_depthwise = operator.name == "DEPTHWISE_CONV_2D"  # Its options have one more field.
    dilations = [options.get_scalar(field + is_depthwise, default=1) for field in (5, 4)]
    kernel_shape = weights.shape[1:3]
    extents = [(size - 1) * step + 1 for size, step in zip(kernel_shape, dilations, strict=True)]
    padding = _get_padding(operator, extents)
    if operator.dilation:
        dilations, padding = operator.dilation[0], {"pads": operator.dilation[1]}
    group_count = source.shape[3] // (1 if is_depthwise else weights.shape[3])
    if source in context.paddings and "pads" in padding:
        source, pads = context.paddings[source]
        padding = {"pads": np.add(pads, padding["pads"]).tolist()}
    value = context.get_value(source, True).apply(
        "Conv",
        _add_weights(context, operator, (3, 0, 1, 2) if is_depthwise else TO_NCHW),
        *_add_bias(context, operator, 2),
        kernel_shape=kernel_shape,
        strides=_get_strides(operator),
        dilations=dilations,
        group=group_count,
        **padding,
    )
    activation = options.get_scalar(3 + is_depthwise, "b")
    context.set_activated_value(operator.outputs[0], value, activation, True)


def _convert_transposed_convolution(context: Context, operator: Operator) -> None:
    _, weights, source, *_ = operator.inputs
    assert source is not None and weights is not None
    strides, kernel_shape = np.array(_get_strides(operator)), weights.shape[1:3]
    if None in source.signature[1:3]:
        is_same = operator.options.get_scalar(0, "b") == _SAME_PADDING
        excess = (kernel_shape - strides) * is_same
    else:
        full_size = (np.array(source.shape[1:3]) - 1) * strides + kernel_shape
        excess = full_size - operator.outputs[0].shape[1:3]
    cropped = excess.clip(0)
    value = context.get_value(source, True).apply(
        "ConvTranspose",
        _add_weights(context, operator, (3, 0, 1, 2)),
        *_add_bias(context, operator, 3),
        kernel_shape=kernel_shape,
        strides=strides.tolist(),
        pads=np.concatenate([cropped // 2, cropped - cropped // 2]).tolist(),
        output_padding=(cropped - excess).tolist(),
    )
    activation = operator.options.get_scalar(3, "b")
    context.set_activated_value(operator.outputs[0], value, activation, True)


def _convert_pool(context: Context, operator: Operator) -> None:
    kernel_shape = [operator.options.get_scalar(field) for field in (4, 3)]
    value = context.get_value(operator.inputs[0], True).apply(
        "MaxPool" if operator.name == "MAX_POOL_2D" else "AveragePool",
        kernel_shape=kernel_shape,
        strides=_get_strides(operator),
        **_get_padding(operator, kernel_shape),
    )
    activation = operator.options.get_scalar(5, "b")
    context.set_activated_value(operator.outputs[0], value, activation, True)


def _convert_resize(context: Context, operator: Operator) -> None:
    source, size = operator.inputs
    assert source is not None
    is_linear = operator.name == "RESIZE_BILINEAR"  # Its first two options are deprecated.
    aligns_corners, is_half_pixel = (
        operator.options.get_scalar(field + 2 * is_linear, "?") for field in (0, 1)
    )
    mode = "align_corners" if aligns_corners else "half_pixel" if is_half_pixel else "asymmetric"
    value = context.get_value(source, True)
    operands: list[Value | None]
    if context.get_stored_tensor(size) and None not in source.signature[1:3]:
        scales = context.get_constant(operator, 1) / source.shape[1:3]
    else:
        scales = np.array([np.nan])
    if (scales % 1 == 0).all():  # Unlike sizes, scales hold at any input size.
        operands = [None, context.builder.add_constant([1, 1, *scales], np.float32)]
        mode = mode if is_linear or aligns_corners else "asymmetric"
    else:
        leading_dims = value.apply("Shape", dtype=np.int64).slice(0, 0, 2)
        operands = [None, None, concatenate([leading_dims, context.get_indices(size)], 0)]
    value = value.apply(
        "Resize",
        *operands,
        mode="linear" if is_linear else "nearest",
        coordinate_transformation_mode=mode,
        nearest_mode="floor" if mode == "asymmetric" else "round_prefer_ceil",
    )
    context.set_value(operator.outputs[0], value, True)


def _convert_block_rearrangement(context: Context, operator: Operator) -> None:
    op = "DepthToSpace" if operator.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    value = context.get_value(operator.inputs[0], True)
    value = value.apply(op, blocksize=operator.options.get_scalar(0))
    context.set_value(operator.outputs[0], value, True)


def _convert_pad(context: Context, operator: Operator) -> None:
    source, output = operator.inputs[0], operator.outputs[0]
    assert source is not None
    widths, is_nchw = context.get_constant(operator, 1), context.is_nchw(source)
    is_mirrored = operator.name == "MIRROR_PAD"
    if is_mirrored and operator.options.get_scalar(0, "b") and widths.max() > 1:
        raise UnsupportedOperatorError("MIRROR_PAD in SYMMETRIC mode")
    mode = ("reflect", "edge")[operator.options.get_scalar(0, "b")] if is_mirrored else "constant"
    fill = [context.get_constant(operator, 2).reshape(())] if operator.inputs[2:] else []
    if len(widths) == 4 and not (is_mirrored or any(fill) or widths[[0, 3]].any()):
        context.paddings[output] = source, widths[1:3].T.ravel().tolist()
    value = context.get_value(source, is_nchw)
    value = value.apply(
        "Pad",
        context.add_indices((widths[list(TO_NCHW)] if is_nchw else widths).T.ravel()),
        *(context.builder.add_constant(item, value.dtype) for item in fill),
        mode=mode,
    )
    context.set_value(output, value, is_nchw)


SPATIAL_CONVERTERS: dict[str, Callable[[Context, Operator], None]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convert_convolution),
    "TRANSPOSE_CONV": _convert_transposed_convolution,
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _convert_pool),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _convert_resize),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _convert_block_rearrangement),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _convert_pad),
}
