"""The network that a cfg describes: its layers, its detection heads and its Spec."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from boxwright.core.errors import Error
from boxwright.core.head import Coding, Head, Level, LevelViews, View
from boxwright.core.input_spec import MAX_INPUT_SIDE, InputSpec
from boxwright.core.spec import MAX_CLASSES, Spec, TensorSpec
from boxwright.formats.darknet.cfg import Section, read_sections
from boxwright.formats.darknet.layers import HEAD_KINDS, Layer, Shape, count_elements, parse_layer

INPUT_NAME = "images"
MAX_WEIGHT_COUNT = 500_000_000
# Summed over the layers. YOLOv4-P6 at 1280x1280 has 0.9 billion.
MAX_ELEMENT_COUNT = 8_000_000_000
_BOX_COLUMN_COUNT = 5
_LETTERBOX_PAD = 128.0


class DetectionLayer(NamedTuple):
    """A [yolo] or [region] layer, at `layer_index` in the network's layers."""

    layer_index: int
    level: Level
    class_count: int
    coding: Coding
    has_softmax: bool

    @property
    def tensor_name(self) -> str:
        return f"output_{self.layer_index - 1}"

    @property
    def column_count(self) -> int:
        return _BOX_COLUMN_COUNT + self.class_count

    def create_views(self) -> LevelViews:
        box = View(self.tensor_name, "planes", self.column_count)
        scores = replace(box, start=_BOX_COLUMN_COUNT, activated=self.has_softmax)
        return LevelViews(box, scores, objectness=replace(box, start=4))


class Network(NamedTuple):
    """`heads` are ordered by stride, smallest first."""

    layers: tuple[Layer, ...]
    heads: tuple[DetectionLayer, ...]
    input_spec: InputSpec

    @property
    def weight_count(self) -> int:
        return sum(layer.weight_count for layer in self.layers)

    def create_spec(self) -> Spec:
        head, first = Head(tuple(item.create_views() for item in self.heads)), self.heads[0]
        is_region = self.layers[first.layer_index].section.kind == "region"
        spec = Spec(
            self.input_spec,
            first.class_count,
            tuple(item.level for item in self.heads),
            first.coding,
            cut=head,
            outputs=head,
            output_tensors=tuple(
                TensorSpec(item.tensor_name, (1, *self.layers[item.layer_index].shape))
                for item in self.heads
            ),
            family="YOLOv2 (Darknet)" if is_region else "YOLO (Darknet)",
        )
        input_settings = ("size", "channels", "divisor", "mean_std", "fit")
        return spec.with_origin("read", "layout", "coding", "anchors", *input_settings)


def read_network(path: Path) -> Network:
    return parse_network(read_sections(path))


def parse_network(sections: list[Section]) -> Network:
    net = sections[0]
    width, height = (net.get_integer(key, None, 1, MAX_INPUT_SIDE) for key in ("width", "height"))
    channel_count = int(net.get_choice("channels", "3", ("1", "3")))
    if not any(section.kind.endswith((*HEAD_KINDS, "detection")) for section in sections):
        raise Error(
            f"{net.path} has no [yolo] or [region] layer: it is truncated, or is not a detector's "
            "cfg. Use the cfg that the model was trained with."
        )
    layers = [Layer(net, Shape(channel_count, height, width))]
    heads: list[DetectionLayer] = []
    for section in sections[1:]:
        layers.append(parse_layer(section, layers))
        if count_elements(layers[-1:]) > MAX_ELEMENT_COUNT // 8:
            raise section.create_error(f"has a {layers[-1].shape} output; the limit is 1e9 values")
        if section.kind in HEAD_KINDS:
            heads.append(_parse_head(layers, heads))
    if sections[-1].kind not in HEAD_KINDS:
        raise sections[-1].create_error(
            "is the last layer; expected [yolo] or [region]. The cfg may be truncated"
        )
    input_spec = InputSpec(
        INPUT_NAME,
        (width, height),
        "grey" if channel_count == 1 else "rgb",
        fit="centre" if net.get_flag("letter_box") else "stretch",
        pad=_LETTERBOX_PAD,
    )
    heads.sort(key=lambda head: head.level.stride)
    network = Network(tuple(layers), tuple(heads), input_spec)
    for noun, count, limit in (
        ("weights", network.weight_count, MAX_WEIGHT_COUNT),
        ("output values in its layers", count_elements(layers), MAX_ELEMENT_COUNT),
    ):
        if count > limit:
            raise Error(f"{net.path} describes {count:,} {noun}; the limit is {limit:,}.")
    return network


def _parse_head(layers: list[Layer], earlier_heads: list[DetectionLayer]) -> DetectionLayer:
    section, shape, input_shape = layers[-1].section, layers[-1].shape, layers[0].shape
    stride = input_shape.width // shape.width
    if (shape.height * stride, shape.width * stride) != input_shape[1:]:
        raise section.create_error(
            f"has a {shape.width}x{shape.height} grid, which is not the input size, "
            f"{input_shape.width}x{input_shape.height}, divided by one stride. Set [net] width and "
            "height to multiples of the largest stride"
        )
    is_region = section.kind == "region"
    if is_region and ("tree" in section.options or section.get_integer("coords", 4) != 4):
        raise section.create_error("has a class tree, or coords other than 4; expected neither")
    anchors = _read_anchors(section, unit=stride if is_region else 1)
    head = DetectionLayer(
        len(layers) - 1,
        Level(stride, len(anchors), anchors, centre_gain=section.get_scale("scale_x_y")),
        section.get_integer("classes", 20, maximum=MAX_CLASSES),
        "sigmoid_square" if section.get_flag("new_coords") else "sigmoid_exp",
        is_region and section.get_flag("softmax"),
    )
    if shape.channel_count != (expected_count := len(anchors) * head.column_count):
        raise section.create_error(
            f"has {len(anchors)} anchors and {head.class_count} classes, but its input has "
            f"{shape.channel_count} channels; expected filters={expected_count} in the layer before"
        )
    if earlier_heads and head[2:] != earlier_heads[0][2:]:
        raise section.create_error(
            "differs from the first detection layer in classes, new_coords or softmax; expected "
            "the same in each"
        )
    return head


def _read_anchors(section: Section, unit: int) -> tuple[tuple[float, float], ...]:
    """Return the anchors that `mask` selects, in pixels. The cfg's are in multiples of `unit`."""
    count = section.get_integer("num", 1)
    expected = f"{count} pairs (num) of positive width and height, separated by commas"
    sides = section.get_numbers("anchors", expected)[: 2 * count]
    has_mask = section.kind == "yolo" and "mask" in section.options
    mask = section.get_integers("mask", 0, count - 1) if has_mask else range(count)
    if len(sides) < 2 * max(mask) + 2 or not all(0 < side < 1e6 for side in sides):
        raise section.create_value_error("anchors", expected)
    return tuple((sides[2 * index] * unit, sides[2 * index + 1] * unit) for index in mask)
