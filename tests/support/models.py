"""Builds small random detectors with each family's head, and their expected detections."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.support import reference
from tests.support.stretching import stretch_image

V5_ANCHORS = {
    8: [(10, 13), (16, 30), (33, 23)],
    16: [(30, 61), (62, 45), (59, 119)],
    32: [(116, 90), (156, 198), (373, 326)],
}
CUSTOM_ANCHORS = {
    s: [(s, 1.5 * s), (2 * s, 1.25 * s), (3 * s, 3.5 * s)] for s in (4, 8, 16, 32, 64)
}
FEATURE_CHANNELS = 12
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class OnnxBuilder:
    """`builder.Add(a, b)` appends a node. Operands that are not names become constants."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def __getattr__(self, op):
        def add_node(*operands, outputs=1, **attributes):
            names = [f"{op}_{len(self.nodes)}_{index}" for index in range(outputs)]
            operands = [
                operand if isinstance(operand, str) else self.add_constant(operand)
                for operand in operands
            ]
            self.nodes.append(helper.make_node(op, operands, names, **attributes))
            return names[0] if outputs == 1 else names

        return add_node

    def add_constant(self, value):
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def slice_axis(self, tensor, start, end, axis=-1):
        return self.Slice(tensor, [start], [end], [axis])

    def build_onnx_model(self, shape, outputs):
        ports = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        images = helper.make_tensor_value_info("images", 1, shape)
        graph = helper.make_graph(self.nodes, "test", [images], ports, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        return onnx.shape_inference.infer_shapes(model)


@dataclass
class SyntheticModel:
    """`kind` is v8, v26, yolox, v5 or darknet. `tail` selects a `_build_<tail>` method."""

    kind: str
    tail: str
    class_count: int = 3
    size: tuple = (128, 96)
    strides: tuple = (8, 16, 32)
    anchors: dict = None
    batch: int = 1
    raw_pixels: bool = False
    letterboxes: bool = False  # For darknet, which otherwise stretches.

    def __post_init__(self):
        self.anchors = self.anchors or (V5_ANCHORS if self.kind in ("v5", "darknet") else {})
        self.raw_pixels = self.raw_pixels or self.kind == "yolox"
        self._rng, self._builder = np.random.default_rng(5), OnnxBuilder()
        level_maps = [self._build_head(features) for features in self._build_body()]
        shape = [self.batch, 3, *self.size[::-1]]
        self._feature_maps = [
            self._builder.Concat(*level, axis=1) if level[1:] else level[0] for level in level_maps
        ]
        self._head_model = self._builder.build_onnx_model(["n", 3, "h", "w"], self._feature_maps)
        self.model = self._builder.build_onnx_model(
            shape, getattr(self, f"_build_{self.tail}")(level_maps)
        )
        used_names = {port.name for port in self.model.graph.output}
        for node in list(self.model.graph.node)[::-1]:
            if used_names.isdisjoint(node.output):
                self.model.graph.node.remove(node)
            used_names.update(node.input)

    def save(self, directory, name="model.onnx"):
        onnx.save(self.model, directory / name)
        return directory / name

    def create_bgr_image(self, size=None, seed=0):
        """Returns uint8 [H, W, 3] noise in 4x4 blocks."""
        width, height = size or self.size
        blocks = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width // 4 + 1, 3))
        return blocks.repeat(4, 0).repeat(4, 1)[:height, :width].astype(np.uint8)

    def create_reference_input(self, bgr, input_size=None):
        """Returns the input tensor, and the function that maps boxes to the image."""
        is_yolox, pad = self.kind == "yolox", 128 if self.kind == "darknet" else 114
        pixels = bgr if is_yolox else bgr[..., ::-1]
        if self.kind == "darknet" and not self.letterboxes:
            image, map_to_image = stretch_image(pixels, self.size)
        else:
            image, map_to_image = reference.letterbox_image(
                pixels, input_size or self.size, not is_yolox, pad
            )
        return image.transpose(2, 0, 1)[None] / np.float32(
            1 if self.raw_pixels else 255
        ), map_to_image

    def compute_expected(self, bgr, input_size=None, **options):
        """Returns (boxes, scores, class ids). `options` go to `reference.select_detections`."""
        tensor, map_to_image = self.create_reference_input(bgr, input_size)
        levels = zip(run_onnx_model(self._head_model, tensor), self.strides, strict=True)
        decoded = [
            reference.decode_level(self.kind, feature_map[0], stride, self.anchors.get(stride))
            for feature_map, stride in levels
        ]
        if self.tail == "top_k":
            options = {"iou": None, "multi_label": True, "max_det": 100, **options}
        boxes, scores, class_ids = reference.select_detections(
            *map(np.vstack, zip(*decoded, strict=True)), **options
        )
        return map_to_image(boxes), scores, class_ids

    def _add_conv(self, x, input_channels, bias, kernel=1, stride=1, gain=1.0):
        weights = self._rng.normal(size=(len(bias), input_channels, kernel, kernel))
        weights -= weights.mean((1, 2, 3), keepdims=True)
        weights *= np.reshape(gain, (-1, 1, 1, 1)) / np.sqrt(input_channels * kernel**2)
        bias = np.asarray(bias, float)
        return self._builder.Conv(x, weights, bias, strides=[stride] * 2, pads=[kernel // 2] * 4)

    def _add_block(self, x, input_channels=FEATURE_CHANNELS, stride=1, gain=1.7):
        x = self._add_conv(x, input_channels, np.zeros(FEATURE_CHANNELS), 3, stride, gain)
        is_leaky = self.kind == "darknet"
        return (
            self._builder.LeakyRelu(x, alpha=0.1)
            if is_leaky
            else self._builder.Mul(x, self._builder.Sigmoid(x))
        )

    def _build_body(self):
        x, stride = self._add_block("images", 3, 2, 5 / (255 if self.raw_pixels else 1)), 2
        features_by_stride = {}
        while stride < max(self.strides):
            stride *= 2
            x = features_by_stride[stride] = self._add_block(x, stride=2)
        return [features_by_stride[stride] for stride in self.strides]

    def _build_head(self, x):
        def add_prediction(features, bias, gain):
            return self._add_conv(features, FEATURE_CHANNELS, bias, gain=gain)

        class_count = self.class_count
        if self.anchors:
            bias, gain = [0] * 4 + [-4] + [0] * class_count, [0.4] * 4 + [2.5] + [1] * class_count
            return [add_prediction(x, bias * 3, gain * 3)]
        box_features, class_features = self._add_block(x), self._add_block(x)
        if self.kind == "yolox":
            return [
                add_prediction(box_features, [0.5, 0.5, 1, 1], 0.3),
                add_prediction(box_features, [-2], 2.5),
                add_prediction(class_features, [1] * class_count, 1),
            ]
        box_bias = [2] * 4 if self.kind == "v26" else np.tile(1 - np.arange(16) * 0.4, 4) + 3
        scores = add_prediction(class_features, [-2.5 - np.log(class_count) / 3] * class_count, 2.5)
        return [add_prediction(box_features, box_bias, 0.3), scores]

    def _generate_grids(self):
        """Yields each level's cells as rows of (x, y), and its stride."""
        for stride in self.strides:
            rows, columns = self.size[1] // stride, self.size[0] // stride
            yield np.indices((rows, columns))[::-1].reshape(2, -1).T.astype(float), stride

    def _stack_grids(self):
        grids = list(self._generate_grids())
        strides = [np.full((len(cells), 1), float(stride)) for cells, stride in grids]
        return np.vstack([cells for cells, _ in grids]), np.vstack(strides)

    def _flatten_and_concat(self, feature_maps, channels):
        return self._builder.Concat(
            *(
                self._builder.Reshape(feature_map, [self.batch, channels, -1])
                for feature_map in feature_maps
            ),
            axis=2,
        )

    def _build_maps_only(self, level_maps):
        return [tensor for level in level_maps for tensor in level]

    def _build_activated_maps(self, level_maps):
        return [
            tensor if index == 0 else self._builder.Sigmoid(tensor)
            for level in level_maps
            for index, tensor in enumerate(level)
        ]

    def _decode_distances(self, level_maps):
        builder, (cells, strides) = self._builder, self._stack_grids()
        distances = self._flatten_and_concat(
            [level[0] for level in level_maps], 64 if self.kind == "v8" else 4
        )
        if self.kind == "v8":
            bins = builder.Transpose(
                builder.Reshape(distances, [self.batch, 4, 16, -1]), perm=[0, 2, 1, 3]
            )
            means = builder.Conv(
                builder.Softmax(bins, axis=1), np.arange(16.0).reshape(1, 16, 1, 1)
            )
            distances = builder.Reshape(means, [self.batch, 4, -1])
        low = builder.Mul(
            builder.Sub(cells.T + 0.5, builder.slice_axis(distances, 0, 2, 1)), strides.T
        )
        high = builder.Mul(
            builder.Add(cells.T + 0.5, builder.slice_axis(distances, 2, 4, 1)), strides.T
        )
        return (
            low,
            high,
            builder.Sigmoid(
                self._flatten_and_concat([level[1] for level in level_maps], self.class_count)
            ),
        )

    def _build_columns(self, level_maps):
        builder, (low, high, scores) = self._builder, self._decode_distances(level_maps)
        return [
            builder.Concat(
                builder.Div(builder.Add(low, high), 2.0), builder.Sub(high, low), scores, axis=1
            )
        ]

    def _build_top_k(self, level_maps):
        builder, (low, high, scores) = self._builder, self._decode_distances(level_maps)
        flat = builder.Reshape(builder.Transpose(scores, perm=[0, 2, 1]), [self.batch, -1, 1])
        top_scores, indices = builder.TopK(flat, [100], axis=1, outputs=2)
        boxes = builder.Transpose(builder.Concat(low, high, axis=1), perm=[0, 2, 1])
        top_boxes = builder.GatherElements(
            boxes, builder.Tile(builder.Div(indices, self.class_count), [1, 1, 4]), axis=1
        )
        return [
            builder.Concat(
                top_boxes,
                top_scores,
                builder.Cast(builder.Mod(indices, self.class_count), to=1),
                axis=2,
            )
        ]

    def _build_nms(self, level_maps):
        """Outputs rows of (frame index, corners, class, score), like YOLOv7's NMS export."""
        builder, (low, high, scores) = self._builder, self._decode_distances(level_maps)
        boxes = builder.Transpose(builder.Concat(low, high, axis=1), perm=[0, 2, 1])
        selected = builder.NonMaxSuppression(boxes, scores, [100], [0.6], [0.3])
        corners = builder.GatherND(boxes, builder.Gather(selected, [0, 2], axis=1))
        float_indices, score = (
            builder.Cast(selected, to=1),
            builder.Unsqueeze(builder.GatherND(scores, selected), [1]),
        )
        return [
            builder.Concat(
                builder.slice_axis(float_indices, 0, 1),
                corners,
                builder.slice_axis(float_indices, 1, 2),
                score,
                axis=1,
            )
        ]

    def _build_yolox_raw(self, level_maps):
        builder = self._builder
        feature_maps = [
            builder.Concat(box, builder.Sigmoid(objectness), builder.Sigmoid(class_scores), axis=1)
            for box, objectness, class_scores in level_maps
        ]
        return [
            builder.Transpose(
                self._flatten_and_concat(feature_maps, 5 + self.class_count), perm=[0, 2, 1]
            )
        ]

    def _build_yolox_decoded(self, level_maps):
        builder, (rows,), (cells, strides) = (
            self._builder,
            self._build_yolox_raw(level_maps),
            self._stack_grids(),
        )
        centers, sizes = (
            builder.Add(builder.slice_axis(rows, 0, 2), cells),
            builder.Exp(builder.slice_axis(rows, 2, 4)),
        )
        return [
            builder.Concat(
                builder.Mul(centers, strides),
                builder.Mul(sizes, strides),
                builder.slice_axis(rows, 4, 999),
                axis=2,
            )
        ]

    def _build_five_axes(self, level_maps):
        outputs = []
        for (level,), stride in zip(level_maps, self.strides, strict=True):
            shape = [
                self.batch,
                3,
                5 + self.class_count,
                self.size[1] // stride,
                self.size[0] // stride,
            ]
            outputs.append(
                self._builder.Transpose(self._builder.Reshape(level, shape), perm=[0, 1, 3, 4, 2])
            )
        return outputs

    def _build_flat_rows(self, level_maps, levels=None):
        shape = [self.batch, -1, 5 + self.class_count]
        rows = [
            self._builder.Reshape(level, shape)
            for level in levels or self._build_five_axes(level_maps)
        ]
        return [self._builder.Concat(*rows, axis=1)]

    def _build_decoded_rows(self, level_maps):
        builder, levels = self._builder, []
        for raw, (cells, stride) in zip(
            self._build_five_axes(level_maps), self._generate_grids(), strict=True
        ):
            cells, activated = cells.reshape(self.size[1] // stride, -1, 2), builder.Sigmoid(raw)
            anchors = np.reshape(self.anchors[stride], (3, 1, 1, 2)).astype(float)
            if self.kind == "v5":
                center = builder.Add(
                    builder.Mul(builder.slice_axis(activated, 0, 2), 2.0), cells - 0.5
                )
                size = builder.Pow(builder.Mul(builder.slice_axis(activated, 2, 4), 2.0), 2.0)
            else:
                center, size = (
                    builder.Add(builder.slice_axis(activated, 0, 2), cells),
                    builder.Exp(builder.slice_axis(raw, 2, 4)),
                )
            box = [builder.Mul(center, float(stride)), builder.Mul(size, anchors)]
            levels.append(builder.Concat(*box, builder.slice_axis(activated, 4, 999), axis=4))
        return self._build_flat_rows(level_maps, levels)


class EarlyYolox(SyntheticModel):
    """YOLOX before release 0.1.1, which takes RGB with ImageNet's mean and std."""

    def _build_body(self):
        self.raw_pixels = False
        return super()._build_body()

    def create_reference_input(self, bgr, input_size=None):
        image, map_to_image = reference.letterbox_image(
            bgr[..., ::-1], input_size or self.size, is_centered=False
        )
        return np.float32(
            [((image / 255 - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1)]
        ), map_to_image


def run_onnx_model(model, tensor):
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: tensor})


def strip_names(model):
    """Returns a copy with opaque names, no metadata, and its outputs in reverse order."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graph, names = copy.graph, {"": ""}
    del copy.metadata_props[:], graph.value_info[:]

    def rename(name):
        return names.setdefault(name, f"t{len(names) * 7919 % 100003}")

    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = rename(item.name)
    for node in graph.node:
        node.name = ""
        node.input[:], node.output[:] = (
            list(map(rename, node.input)),
            list(map(rename, node.output)),
        )
    graph.output.reverse()
    return copy
