"""Validates a cfg's layers, and computes each one's output shape and weight count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from boxwright.formats.darknet.cfg import Section

ACTIVATIONS = tuple("linear leaky mish swish logistic relu relu6 relie elu tanh".split())
HEAD_KINDS = ("yolo", "region")
_MAX_KERNEL_SIZE = 255
_MAX_INPUT_COUNT = 64
# These change a layer's arithmetic or the layout of the weights file.
_UNSUPPORTED_FLAGS = (
    "antialiasing binary xnor flipped coordconv sway rotate stretch stretch_sway maxpool_depth "
    "maxpool_zero_nonmax dontload dontloadscales"
).split()


class Shape(NamedTuple):
    channel_count: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channel_count}"


@dataclass(frozen=True)
class Layer:
    """One layer. The first of a network is [net], so `inputs` are Darknet's indices plus 1.

    Attributes:
        strides: (vertical, horizontal).
        padding: (before, after), on both axes.
        weight_count: The number of float32 values that it has in the weights file.
        shared_index: The convolution whose weights it uses, if it has none.
    """

    section: Section
    shape: Shape
    inputs: tuple[int, ...] = ()
    activation: str = "linear"
    size: int = 1
    strides: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    group_count: int = 1
    group_index: int = 0
    scale: float = 1.0
    has_batch_norm: bool = False
    weight_count: int = 0
    shared_index: int | None = None


def parse_layer(section: Section, layers: Sequence[Layer]) -> Layer:
    """`layers` are those before it."""
    if section.kind not in _PARSERS:
        raise section.create_error(
            f"is not supported; expected one of: {', '.join(_PARSERS)}. Convert the model to ONNX"
        )
    for key in filter(section.get_flag, _UNSUPPORTED_FLAGS):
        raise section.create_error(f"{key} is not supported. Convert the model to ONNX", key)
    identity = Layer(section, layers[-1].shape, (len(layers) - 1,))
    layer = _PARSERS[section.kind](identity, layers)
    if min(layer.shape) < 1:
        raise section.create_error(
            f"has an empty output for its {identity.shape} input. Increase width and height"
        )
    if any(layers[index].section.kind in HEAD_KINDS for index in layer.inputs):
        raise section.create_error("reads a detection layer; expected a [route] to an earlier one")
    return layer


def _read_references(section: Section, key: str, layers: Sequence[Layer]) -> tuple[int, ...]:
    layer_count = len(layers) - 1
    if not layer_count:
        raise section.create_error("is the first layer, but refers to an earlier one")
    indices = section.get_integers(key, -layer_count, layer_count - 1)
    if len(indices) > _MAX_INPUT_COUNT:
        raise section.create_value_error(key, f"at most {_MAX_INPUT_COUNT} layer indices")
    return tuple(index % layer_count + 1 for index in indices)


def _read_strides(section: Section) -> tuple[int, int]:
    stride = section.get_integer("stride", 1, maximum=_MAX_KERNEL_SIZE)
    return section.get_integer("stride_y", stride), section.get_integer("stride_x", stride)


def _apply_window(layer: Layer, channel_count: int) -> Layer:
    margin = sum(layer.padding) - (layer.size - 1) * layer.dilation - 1
    height, width = (
        (side + margin) // stride + 1
        for side, stride in zip(layer.shape[1:], layer.strides, strict=True)
    )
    return replace(layer, shape=Shape(channel_count, height, width))


def _parse_convolution(layer: Layer, layers: Sequence[Layer]) -> Layer:
    section, input_channel_count = layer.section, layer.shape.channel_count
    filter_count, group_count = section.get_integer("filters", 1), section.get_integer("groups", 1)
    if filter_count % group_count or input_channel_count % group_count:
        raise section.create_value_error(
            "groups",
            f"a divisor of {filter_count} filters and {input_channel_count} input channels",
        )
    size = section.get_integer("size", 1, maximum=_MAX_KERNEL_SIZE)
    dilation = section.get_integer("dilation", 1, maximum=_MAX_KERNEL_SIZE) if size > 1 else 1
    padding = size // 2 if section.get_flag("pad") else section.get_integer("padding", 0, 0, size)
    if dilation > 1 and 2 * padding != size - 1:
        raise section.create_value_error("dilation", "1, or pad=1 and an odd size")
    has_batch_norm = section.get_flag("batch_normalize") or section.get_flag("cbn")
    filter_length = input_channel_count // group_count * size * size
    layer = replace(
        layer,
        activation=section.get_choice("activation", "logistic", ACTIVATIONS),
        size=size,
        strides=_read_strides(section),
        padding=(padding * dilation, padding * dilation),
        dilation=dilation,
        group_count=group_count,
        has_batch_norm=has_batch_norm,
        weight_count=filter_count * (filter_length + (4 if has_batch_norm else 1)),
    )
    layer = _apply_window(layer, filter_count)
    if "share_index" not in section.options:
        return layer
    index = _read_references(section, "share_index", layers)[0]
    if _get_weight_layout(layers[index]) != _get_weight_layout(layer):
        raise section.create_value_error("share_index", "a convolution with the same weight shape")
    return replace(layer, weight_count=0, shared_index=index)


def _get_weight_layout(layer: Layer) -> tuple[int, ...]:
    return layer.weight_count, layer.shape.channel_count, layer.size, layer.has_batch_norm


def _parse_maxpool(layer: Layer, _: Sequence[Layer]) -> Layer:
    section = layer.section
    size = section.get_integer("size", section.get_integer("stride", 1), maximum=_MAX_KERNEL_SIZE)
    total_padding = section.get_integer("padding", size - 1, 0, 2 * size - 2)
    padding = total_padding // 2, total_padding - total_padding // 2
    layer = replace(layer, size=size, strides=_read_strides(section), padding=padding)
    return _apply_window(layer, layer.shape.channel_count)


def _parse_avgpool(layer: Layer, _: Sequence[Layer]) -> Layer:
    return replace(layer, shape=layer.shape._replace(height=1, width=1))


def _parse_upsample(layer: Layer, _: Sequence[Layer]) -> Layer:
    stride, (channel_count, height, width) = layer.section.get_integer("stride", 2), layer.shape
    shape = Shape(channel_count, height * stride, width * stride)
    return replace(layer, shape=shape, size=stride, scale=layer.section.get_scale("scale"))


def _parse_reorg(layer: Layer, _: Sequence[Layer]) -> Layer:
    section, (channel_count, height, width) = layer.section, layer.shape
    stride = section.get_integer("stride", 1)
    if section.get_flag("reverse"):
        raise section.create_value_error("reverse", "0")
    if height % stride or width % stride or (section.kind == "reorg" and channel_count % stride**2):
        raise section.create_value_error("stride", f"a divisor of its input, {layer.shape}")
    shape = Shape(channel_count * stride**2, height // stride, width // stride)
    return replace(layer, shape=shape, size=stride)


def _validate_grids(section: Section, shapes: Sequence[Shape]) -> None:
    if other := next((shape for shape in shapes if shape[1:] != shapes[0][1:]), None):
        raise section.create_error(
            f"combines {shapes[0]} with {other}; expected one width and height. Check the layer "
            "indices, and that [net] width and height are multiples of the largest stride"
        )


def _parse_route(layer: Layer, layers: Sequence[Layer]) -> Layer:
    section = layer.section
    inputs = _read_references(section, "layers", layers)
    shapes = [layers[index].shape for index in inputs]
    _validate_grids(section, shapes)
    group_count = section.get_integer("groups", 1)
    if any(shape.channel_count % group_count for shape in shapes):
        raise section.create_value_error("groups", "a divisor of each input's channel count")
    channel_count = sum(shape.channel_count for shape in shapes) // group_count
    return Layer(
        section,
        shapes[0]._replace(channel_count=channel_count),
        inputs,
        group_count=group_count,
        group_index=section.get_integer("group_id", 0, 0, group_count - 1),
    )


def _parse_shortcut(layer: Layer, layers: Sequence[Layer]) -> Layer:
    section = layer.section
    section.get_choice("weights_type", "none", ("none",))
    inputs = (*layer.inputs, *_read_references(section, "from", layers))
    _validate_grids(section, [layers[index].shape for index in inputs])
    return replace(
        layer, inputs=inputs, activation=section.get_choice("activation", "linear", ACTIVATIONS)
    )


def _parse_product(layer: Layer, layers: Sequence[Layer]) -> Layer:
    """[sam] and [scale_channels] multiply the layer `from` by the previous one."""
    section = layer.section
    index, *others = _read_references(section, "from", layers)
    shape = expected = layers[index].shape
    if section.kind == "scale_channels":
        is_spatial = section.get_flag("scale_wh")
        expected = shape._replace(channel_count=1) if is_spatial else Shape(shape[0], 1, 1)
    if others:
        raise section.create_value_error("from", "one layer index")
    if layer.shape != expected:
        raise section.create_error(f"has a {layer.shape} input; expected {expected}")
    activation = section.get_choice("activation", "linear", ACTIVATIONS)
    return Layer(section, shape, (index, *layer.inputs), activation)


def count_elements(layers: Sequence[Layer]) -> int:
    return sum(math.prod(layer.shape) for layer in layers)


_PARSERS: dict[str, Callable[[Layer, Sequence[Layer]], Layer]] = {
    "convolutional": _parse_convolution,
    "maxpool": _parse_maxpool,
    "avgpool": _parse_avgpool,
    "upsample": _parse_upsample,
    "route": _parse_route,
    "shortcut": _parse_shortcut,
    **dict.fromkeys(("reorg", "reorg3d"), _parse_reorg),
    **dict.fromkeys(("sam", "scale_channels"), _parse_product),
    **dict.fromkeys(("dropout", *HEAD_KINDS), lambda layer, _: layer),
}
