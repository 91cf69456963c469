"""Builds heads of any class count, bin count, level count and column order, with a reference."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.support import reference
from tests.support.models import (
    CUSTOM_ANCHORS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    OnnxBuilder,
    run_onnx_model,
    strip_names,
)
from tests.support.stretching import stretch_image

CHANNELS = 8
CONF = 0.01


@dataclass
class LayoutModel:
    """A random detector whose biases are those of a trained one on background.

    Attributes:
        family: nanodet, nanodet_plus, picodet, v8, yolox or v5.
        order: The columns: b for the box, o for objectness, and s for the class scores.
        is_merged: One convolution outputs all fields of a level.
        activation: The tail's sigmoid is on "none" of the fields, the "scores", or "all".
        output: nchw or nhwc maps, rows for all levels, or "fields" for a tensor per field.
        reduces_bins: The tail converts bins to distances in cells.
    """

    family: str
    order: str
    class_count: int
    bin_count: int = 1
    strides: tuple = (8, 16, 32)
    is_merged: bool = True
    activation: str = "none"
    output: str = "nchw"
    reduces_bins: bool = False
    stem_gain: float = 3.0
    size: tuple = (128, 64)

    def __post_init__(self):
        self._rng, self._builder = np.random.default_rng(3), OnnxBuilder()
        self.anchor_count = 3 if self.family == "v5" else 1
        widths = {"b": 4 * self.bin_count, "o": 1, "s": self.class_count}
        self._widths = {field: widths[field] for field in self.order}
        levels = [self._build_head(features) for features in self._build_body()]
        shape = [1, 3, *self.size[::-1]]
        raw_names = [level[field] for level in levels for field in sorted(self.order)]
        self._raw_model = self._builder.build_onnx_model(shape, raw_names)
        self.model = strip_names(self._builder.build_onnx_model(shape, self._build_tail(levels)))

    @property
    def anchors(self):
        return [CUSTOM_ANCHORS[stride] for stride in self.strides] if self.family == "v5" else None

    @property
    def cell_center(self):
        return 0 if self.family == "nanodet_plus" else 0.5

    def save(self, directory):
        onnx.save(self.model, directory / "model.onnx")
        return directory / "model.onnx"

    def create_bgr_image(self):
        blocks = np.random.default_rng(0).integers(
            0, 256, (self.size[1] // 4, self.size[0] // 4, 3)
        )
        return blocks.repeat(4, 0).repeat(4, 1).astype(np.uint8)

    def compute_expected(self, bgr):
        """Returns (boxes, scores, class ids) at `CONF`, for an image of the input's aspect."""
        pixels, map_to_image = stretch_image(bgr, self.size)
        pixels = pixels[..., ::-1] / 255
        if self.family in ("nanodet", "nanodet_plus", "picodet"):
            pixels = (pixels - IMAGENET_MEAN) / IMAGENET_STD
        if self.family in ("nanodet", "nanodet_plus", "yolox"):
            pixels = pixels[..., ::-1] * (255 if self.family == "yolox" else 1)
        outputs = iter(run_onnx_model(self._raw_model, np.float32([pixels.transpose(2, 0, 1)])))
        decoded = [
            self._decode_level(stride, [next(outputs) for _ in self.order])
            for stride in self.strides
        ]
        boxes, scores, class_ids = reference.select_detections(
            *map(np.vstack, zip(*decoded, strict=True)), CONF
        )
        return map_to_image(boxes), scores, class_ids

    def _decode_level(self, stride, fields):
        """`fields` are [anchor, column, y, x]: the box, any objectness, and the scores."""
        if "o" in self.order:
            raw = np.concatenate(fields, 1).reshape(-1, *fields[0].shape[2:])
            anchors = CUSTOM_ANCHORS[stride] if self.anchors else None
            return reference.decode_level(self.family, raw, stride, anchors)
        bins, logits = (field[0].reshape(field.shape[1], -1).T.astype(float) for field in fields)
        distances = bins
        if self.bin_count > 1:
            weights = np.exp(bins.reshape(-1, 4, self.bin_count))
            distances = (weights * np.arange(self.bin_count)).sum(-1) / weights.sum(-1)
        points = np.indices(fields[0].shape[2:])[::-1].reshape(2, -1).T + self.cell_center
        boxes = np.hstack([points - distances[:, :2], points + distances[:, 2:]]) * stride
        return boxes, reference.sigmoid(logits)

    def _add_conv(self, x, bias, gain, input_channels=CHANNELS, kernel=1, stride=1):
        weights = self._rng.normal(size=(len(bias), input_channels, kernel, kernel))
        weights -= weights.mean((1, 2, 3), keepdims=True)
        weights *= np.reshape(gain, (-1, 1, 1, 1)) / np.sqrt(input_channels * kernel**2)
        options = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
        return self._builder.Conv(x, weights, np.asarray(bias, float), **options)

    def _add_block(self, x, stride=1, gain=1.3, channels=(CHANNELS, CHANNELS)):
        builder = self._builder
        x = self._add_conv(x, np.zeros(channels[1]), gain, channels[0], 3, stride)
        if channels[0] > 3:  # Keeps the logits' spread the same at every depth.
            x = builder.InstanceNormalization(x, np.ones(channels[1]), np.zeros(channels[1]))
        if self.family.startswith("nanodet"):
            return builder.LeakyRelu(x, alpha=0.1)
        return builder.Mul(
            x, builder.HardSigmoid(x) if self.family == "picodet" else builder.Sigmoid(x)
        )

    def _build_body(self):
        builder, gain = self._builder, self.stem_gain / (255 if self.family == "yolox" else 1)
        x = self._add_block("images", 2, gain, (3, CHANNELS))
        x = self._add_block(x, 2)
        if self.family == "picodet":
            x = builder.Mul(x, builder.HardSigmoid(builder.GlobalAveragePool(x)))
        if self.family == "nanodet_plus":
            half = self._add_block(x, channels=(CHANNELS, CHANNELS // 2))
            x = builder.Concat(half, self._add_block(half, channels=(CHANNELS // 2,) * 2), axis=1)
        features = {4: x}
        for stride in (8, 16, 32, 64, 128):
            if stride <= max(self.strides):
                features[stride] = self._add_block(features[stride // 2], 2)
        return [features[stride] for stride in self.strides]

    def _build_head(self, x):
        """Returns each field's logits as [anchor, column, y, x]."""
        builder, has_objectness = self._builder, "o" in self.order
        box_bias = {"v5": 0.0, "yolox": 0.5}.get(self.family, 2.0 * (self.bin_count == 1))
        biases = {"b": box_bias, "s": -4.6}
        if has_objectness:  # Class probabilities sum to about 1, and objectness is lower.
            biases |= {"s": -np.log(self.class_count), "o": -5.0}
        gains = {"b": 0.4, "o": 3.0, "s": 0.7 if has_objectness else 1.2}
        if not self.is_merged:
            box_features, class_features = self._add_block(x), self._add_block(x)
            return {
                field: self._add_conv(
                    class_features if field == "s" else box_features,
                    [biases[field]] * width,
                    gains[field],
                )
                for field, width in self._widths.items()
            }
        fields = [field for field, width in self._widths.items() for _ in range(width)]
        fields *= self.anchor_count
        x = self._add_conv(
            self._add_block(x), [*map(biases.get, fields)], [*map(gains.get, fields)]
        )
        x = builder.Reshape(x, [self.anchor_count, -1, 0, 0])
        parts = builder.Split(x, [*self._widths.values()], axis=1, outputs=len(self.order))
        return dict(zip(self.order, parts, strict=True))

    def _add_field_tail(self, field, x):
        builder = self._builder
        if field == "b" and self.reduces_bins:
            weights = np.arange(float(self.bin_count)).reshape(1, 1, -1, 1, 1)
            bins = builder.Reshape(builder.Unsqueeze(x, [1]), [1, 4, -1, 0, 0])
            return builder.ReduceSum(
                builder.Mul(builder.Softmax(bins, axis=2), weights), [2], keepdims=0
            )
        is_activated = self.activation == "all" or (self.activation == "scores" and field != "b")
        return builder.Sigmoid(x) if is_activated else x

    def _build_tail(self, levels):
        builder = self._builder
        levels = [[self._add_field_tail(*item) for item in level.items()] for level in levels]
        if self.output == "fields":
            return [
                builder.Transpose(builder.Reshape(x, [0, 0, -1]), perm=[0, 2, 1])
                for level in levels
                for x in level
            ]
        maps = [builder.Concat(*level, axis=1) for level in levels]
        if self.output == "rows":
            rows = [builder.Transpose(builder.Reshape(x, [0, 0, -1]), perm=[0, 2, 1]) for x in maps]
            return [builder.Concat(*(builder.Reshape(x, [1, -1, 0]) for x in rows), axis=1)]
        maps = [builder.Reshape(x, [1, -1, 0, 0]) for x in maps]
        return (
            [builder.Transpose(x, perm=[0, 2, 3, 1]) for x in maps]
            if self.output == "nhwc"
            else maps
        )
