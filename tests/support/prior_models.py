"""Random networks with prior and heatmap heads, and independent NumPy decoders for them."""

import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np
import onnx

from tests.support import reference
from tests.support.models import OnnxBuilder, run_onnx_model

CHANNELS = 8
SLIM_SIDES = ((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))


def list_priors(grids, cell_sizes, shapes):
    """Rows of (x, y, width, height). `shapes` has (dx, dy, width, height) tuples per level."""
    return np.array(
        [
            ((x + dx) * cell_size[0], (y + dy) * cell_size[1], width, height)
            for grid, cell_size, level_shapes in zip(grids, cell_sizes, shapes, strict=True)
            for y, x in np.ndindex(grid[::-1])
            for dx, dy, width, height in level_shapes
        ]
    )


def list_squares(*sides_by_level):
    return [[(0.5, 0.5, side, side) for side in sides] for sides in sides_by_level]


def list_ratios(side, *ratios):
    return [(0.5, 0.5, side * ratio**0.5, side / ratio**0.5) for ratio in ratios]


def list_faceboxes_shapes(size):
    quarters, halves = (0, 0.25, 0.5, 0.75), (0, 0.5)
    dense = [(x, y, 32, 32) for y in quarters for x in quarters]
    dense += [(x, y, 64, 64) for y in halves for x in halves]
    return [[*dense, (0.5, 0.5, 128, 128)], *list_squares([256], [512])]


def list_mobilenet_shapes(size, is_tensorflow):
    sides = [*np.linspace(0.2, 0.95, 6) * min(size), min(size)]
    shapes = [list_ratios(sides[0] / (1 + is_tensorflow), 1) + list_ratios(sides[0], 2, 1 / 2)]
    for side, next_side in itertools.pairwise(sides[1:]):
        level_shapes = list_ratios(side, 1, 2, 1 / 2, 3, 1 / 3)
        level_shapes.insert(5 if is_tensorflow else 1, *list_ratios((side * next_side) ** 0.5, 1))
        shapes.append(level_shapes)
    return shapes


def list_efficientdet_shapes(size):
    sides = [3 * size[0] / math.ceil(size[0] / 2**power) for power in range(3, 8)]
    return [
        [shape for step in range(3) for shape in list_ratios(side * 2 ** (step / 3), 1, 2, 1 / 2)]
        for side in sides
    ]


def list_insightface_shapes(size):
    return [
        [(7.5 / stride, 7.5 / stride, 16 * scale, 16 * scale) for scale in scales]
        for stride, scales in ((8, (2, 1)), (16, (8, 4)), (32, (32, 16)))
    ]


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


class RandomNetwork:
    """A chain of stride-2 layers. `gain` and `mean` give its input: (pixel - mean) * gain."""

    def __init__(self, gain, mean, is_nhwc=False, rounds_down=False):
        self.builder, self.rng = OnnxBuilder(), np.random.default_rng(0)
        self.gain, self.mean, self.rounds_down = gain, mean, rounds_down
        self.is_nhwc = is_nhwc
        images = self.builder.Transpose("images", perm=[0, 3, 1, 2]) if is_nhwc else "images"
        stem = self.add_conv(images, np.zeros(CHANNELS), 3, 2, 1 / 50 if gain == 1 else 2, 3)
        self.features = {2: self.builder.Tanh(stem)}

    def add_conv(self, x, bias, kernel=1, stride=1, gain=1.0, input_channels=CHANNELS):
        shape = (len(bias), input_channels, kernel, kernel)
        weights = self.rng.normal(0, gain / math.sqrt(math.prod(shape[1:])), shape)
        return self.builder.Conv(
            x, weights, np.asarray(bias, float), strides=[stride] * 2, pads=[kernel // 2] * 4
        )

    def get_features(self, stride):
        if stride not in self.features:
            x = self.get_features(stride // 2)
            if self.rounds_down:
                x = self.builder.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
            x = self.add_conv(x, np.zeros(CHANNELS), 3, 2 - self.rounds_down, 1.5)
            self.features[stride] = self.builder.Tanh(x)
        return self.features[stride]

    def build_model(self, size, outputs):
        width, height = size
        shape = [1, height, width, 3] if self.is_nhwc else [1, 3, height, width]
        return self.builder.build_onnx_model(shape, outputs)

    def create_input(self, pixels):
        tensor = ((pixels - np.array(self.mean)) * self.gain).astype(np.float32)[None]
        return tensor if self.is_nhwc else tensor.transpose(0, 3, 1, 2)


@dataclass
class PriorModel:
    """`tail` is activated, logits or maps. `scoring` is softmax, sigmoid or sigmoid_background."""

    family: str
    size: tuple
    strides: tuple
    list_shapes: object
    recipe: tuple  # Channel order, gain and mean.
    scoring: str = "softmax"
    score_columns: int = 2
    keypoint_count: int = 0
    maps: str = "separate"  # Or keypoints_with_box, packed, or classes_first.
    variances: tuple | None = (0.1, 0.2)  # None for linear sizes.
    spans_input: bool = False
    y_first: bool = False
    is_nhwc: bool = False
    is_separable: bool = False
    tail: str = "activated"

    def save(self, path):
        is_packed = self.maps == "packed"
        self.network = network = RandomNetwork(*self.recipe[1:], self.is_nhwc, is_packed)
        builder, self.shapes = network.builder, self.list_shapes(self.size)
        score_bias = np.full(self.score_columns, -2.0)
        if self.scoring != "sigmoid":
            score_bias[0] = 2
        if self.scoring == "softmax":
            score_bias = (
                (score_bias - score_bias.mean()) * 0.6
                if self.maps != "classes_first"
                else [0.6, -0.6]
            )
        box_bias = [0, 0, 0, 0] if self.variances else [0, 0, 20, 20]
        keypoint_bias = [0] * 2 * self.keypoint_count
        biases = {
            "keypoints_with_box": [[*box_bias, *keypoint_bias], score_bias],
            "packed": [[*box_bias, *keypoint_bias, *score_bias, 0.8]],
        }.get(self.maps, [box_bias, score_bias, keypoint_bias][: 2 + bool(keypoint_bias)])
        self.map_names, tables = [], []
        for index, bias in enumerate(biases):
            rows = []
            for stride, shapes in zip(self.strides, self.shapes, strict=True):
                features = network.get_features(stride)
                if self.is_separable:
                    features = network.add_conv(features, np.zeros(CHANNELS), 3)
                repeat = np.repeat if self._has_classes_first(index) else np.tile
                self.map_names.append(network.add_conv(features, repeat(bias, len(shapes))))
                if self.tail != "maps":
                    channels_last = builder.Transpose(self.map_names[-1], perm=[0, 2, 3, 1])
                    rows.append(builder.Reshape(channels_last, [1, -1, len(bias)]))
            tables += [builder.Concat(*rows, axis=1)] if rows else []
        if is_packed and tables:
            tables = [
                builder.slice_axis(tables[0], *ends) for ends in ((0, 14), (14, 16), (16, 17))
            ]
        if self.tail == "activated":
            activate = builder.Softmax if self.scoring == "softmax" else builder.Sigmoid
            tables[1] = activate(tables[1])
        self._column_counts = [len(bias) for bias in biases]
        onnx.save(network.build_model(self.size, tables or self.map_names), path)
        return path

    def _has_classes_first(self, map_index):
        return self.maps == "classes_first" and map_index == 1

    def compute_expected(self, bgr, conf, size=None):
        """Returns boxes, scores, class ids and keypoints, for an image of the input's aspect."""
        size = size or self.size
        pixels = cv2.resize(bgr, size)[..., :: 1 if self.recipe[0] == "bgr" else -1]
        model = self.network.build_model(size, self.map_names)
        maps = run_onnx_model(model, self.network.create_input(pixels))
        level_count, tables = len(self.strides), []
        for index, columns in enumerate(self._column_counts):
            level_maps = maps[index * level_count :][:level_count]
            rows = [
                values[0].reshape(columns, -1, values[0, 0].size).T
                if self._has_classes_first(index)
                else values[0].transpose(1, 2, 0)
                for values in level_maps
            ]
            tables.append(np.concatenate([level.reshape(-1, columns) for level in rows]))
        if self.maps in ("separate", "classes_first"):
            tables = [tables[0], *tables[2:], tables[1]]
        ends = np.cumsum([4, 2 * self.keypoint_count, self.score_columns])
        offsets, keypoints, logits, iou = np.split(np.hstack(tables).astype(float), ends, 1)
        scores = compute_softmax(logits) if self.scoring == "softmax" else reference.sigmoid(logits)
        scores = scores[:, int(self.scoring != "sigmoid") :]
        scores = np.sqrt(scores * iou.clip(0, 1)) if iou.size else scores

        grids = [values.shape[:1:-1] for values in maps[:level_count]]
        cell_sizes = [
            np.divide(size, grid) if self.spans_input else (stride, stride)
            for grid, stride in zip(grids, self.strides, strict=True)
        ]
        priors = list_priors(grids, cell_sizes, self.shapes)
        offsets = offsets[:, [1, 0, 3, 2]] if self.y_first else offsets
        unit = priors[:, 2:] * (self.variances or (1,))[0]
        centers, extents = priors[:, :2] + offsets[:, :2] * unit, offsets[:, 2:]
        if self.variances:
            extents = priors[:, 2:] * np.exp(extents * self.variances[1])
        boxes = np.hstack([centers - extents / 2, centers + extents / 2])
        keypoints = keypoints.reshape(len(boxes), self.keypoint_count, 2)
        keypoints = priors[:, None, :2] + keypoints * unit[:, None]
        return select_in_image(boxes, scores, keypoints, size, bgr, conf=conf)


@dataclass
class HeatmapModel:
    """`tail` is logits, activated, maxima (also outputs the pooled heatmap) or list (in cells)."""

    family: str
    size: tuple
    class_count: int = 1
    tail: str = "activated"
    offset_bias: float | None = None

    def save(self, path):
        self.is_face = self.family == "CenterFace"
        mean, std = np.array([0.408, 0.447, 0.47]), np.array([0.289, 0.274, 0.278])
        self.network = network = (
            RandomNetwork(1, 0) if self.is_face else RandomNetwork(0, mean * 255)
        )
        network.gain, builder = 1 if self.is_face else 1 / 255 / std, network.builder
        weights = network.rng.normal(0, 0.5, (CHANNELS, CHANNELS, 2, 2))
        x = builder.Tanh(builder.ConvTranspose(network.get_features(8), weights, strides=[2, 2]))
        offset_bias = self.offset_bias or (0 if self.is_face else 0.5)
        self.map_names = [
            network.add_conv(x, [-1.6] * self.class_count),
            network.add_conv(x, [1.5, 1.0] if self.is_face else [6, 4], gain=0.3),
            network.add_conv(x, [offset_bias] * 2, gain=0.1),
            *([network.add_conv(x, [0.5] * 10, gain=0.2)] if self.is_face else []),
        ]
        outputs = list(self.map_names)
        if self.tail != "logits":
            outputs[0] = builder.Sigmoid(outputs[0])
        if self.tail == "maxima":
            outputs.append(builder.MaxPool(outputs[0], kernel_shape=[3, 3], pads=[1] * 4))
        if self.tail == "list":
            outputs = [self._build_list(*outputs)]
        onnx.save(network.build_model(self.size, outputs), path)
        return path

    def _build_list(self, heat, extents, offsets):
        builder, (width, height) = self.network.builder, np.array(self.size) // 4
        is_peak = builder.Equal(heat, builder.MaxPool(heat, kernel_shape=[3, 3], pads=[1] * 4))
        peaks = builder.Reshape(builder.Where(is_peak, heat, 0.0), [1, -1])
        scores, indices = builder.TopK(peaks, [100], outputs=2)
        cells = builder.Reshape(builder.Mod(indices, width * height), [-1])
        centers = builder.Add(offsets, np.indices((height, width))[::-1].astype(float))
        half_extents = builder.Mul(extents, 0.5)
        corners = [builder.Sub(centers, half_extents), builder.Add(centers, half_extents)]
        table = builder.Reshape(builder.Concat(*corners, axis=1), [1, 4, -1])
        class_ids = builder.Cast(builder.Div(indices, width * height), to=1)
        columns = [builder.Reshape(values, [1, 1, -1]) for values in (scores, class_ids)]
        rows = builder.Concat(builder.Gather(table, cells, axis=2), *columns, axis=1)
        return builder.Transpose(rows, perm=[0, 2, 1])

    def compute_expected(self, bgr, conf, size=None, multi_label=True):
        size = size or self.size
        pixels = cv2.resize(bgr, size)[..., :: -1 if self.is_face else 1]
        model = self.network.build_model(size, self.map_names)
        heat, extents, offsets, *landmarks = (
            values[0].transpose(1, 2, 0).astype(float)
            for values in run_onnx_model(model, self.network.create_input(pixels))
        )
        cells, scores = np.indices(heat.shape[:2])[::-1].transpose(1, 2, 0), reference.sigmoid(heat)
        options = {}
        if self.is_face:
            centers, extents = cells + offsets[..., ::-1] + 0.5, np.exp(extents[..., ::-1])
        else:
            centers, options = cells + offsets, {"iou": None, "max_det": 100, "multi_label": True}
            is_best = multi_label | (scores == scores.max(2, keepdims=True))
            maxima = cv2.dilate(scores, np.ones((3, 3))).reshape(scores.shape)
            scores = scores * (scores == maxima) * is_best
        boxes = 4 * np.dstack([centers - extents / 2, centers + extents / 2]).reshape(-1, 4)
        fractions = np.reshape(landmarks, (len(boxes), 5 * self.is_face, 2))[..., ::-1]
        keypoints = boxes[:, None, :2] + fractions * (boxes[:, None, 2:] - boxes[:, None, :2])
        scores = scores.reshape(len(boxes), -1)
        return select_in_image(boxes, scores, keypoints, size, bgr, conf=conf, **options)


def select_in_image(boxes, scores, keypoints, size, bgr, **options):
    kept_boxes, kept_scores, class_ids = reference.select_detections(boxes, scores, **options)
    rows = [(boxes == box).all(1).argmax() for box in kept_boxes]
    image_size = np.array(bgr.shape[1::-1])
    corners, points = (
        (values * image_size / size).clip(0, image_size)
        for values in (kept_boxes.reshape(-1, 2, 2), keypoints[rows])
    )
    return corners.reshape(-1, 4), kept_scores, class_ids, points


def create_image(size):
    """Blurred noise, in which no two cells tie."""
    noise = np.random.default_rng(1).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    return cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)


def assert_matches_expected(detections, expected):
    boxes, scores, class_ids, keypoints = expected
    assert len(scores) > 2
    reference.assert_same_detections(detections, (boxes, scores, class_ids))
    for index, box in enumerate(detections.xyxy if keypoints.size else ()):
        is_same_box = np.abs(boxes - box).max(1) < 0.05
        errors = np.abs(keypoints[is_same_box] - detections.keypoints[index, :, :2])
        assert errors.max((1, 2)).min() < 0.05
