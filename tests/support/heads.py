"""Small random models with masks, keypoints, angles or queries, and their reference results."""

from dataclasses import dataclass

import cv2
import numpy as np
import onnx
from onnx import helper
from scipy import ndimage

from tests.support import reference
from tests.support.models import FEATURE_CHANNELS, OnnxBuilder, SyntheticModel, run_onnx_model

PROTOTYPE_COUNT = 6


def to_rotated_rect(row):
    x, y, width, height, angle = map(float, row)
    return (x, y), (width, height), np.degrees(angle)


def compute_rotated_iou(first, second):
    """Clips the two polygons with OpenCV."""
    intersection, _ = cv2.intersectConvexConvex(
        *(cv2.boxPoints(to_rotated_rect(row)) for row in (first, second))
    )
    return intersection / (first[2] * first[3] + second[2] * second[3] - intersection)


def run_rotated_nms(rows, scores, class_ids, iou_threshold=0.45):
    kept = []
    for index in np.argsort(-scores, kind="stable"):
        same_class = (k for k in kept if class_ids[k] == class_ids[index])
        if all(compute_rotated_iou(rows[k], rows[index]) <= iou_threshold for k in same_class):
            kept.append(index)
    return kept


def compute_reference_mask(weights, prototypes, box, frame_size, resized_size, offset, input_size):
    """Warps the mask logits directly to the frame, and crops them to `box`."""
    logits = np.tensordot(weights, prototypes, 1).astype(np.float32)
    cells_per_pixel = np.divide(logits.shape[::-1], input_size)
    step = cells_per_pixel * resized_size / np.array(frame_size)
    shift = step / 2 + cells_per_pixel * offset - 0.5
    frame_logits = ndimage.affine_transform(
        logits, step[::-1], shift[::-1], frame_size[::-1], order=1, mode="nearest"
    )
    (left, top, right, bottom), mask = np.rint(box).astype(int), np.zeros(frame_logits.shape, bool)
    mask[top:bottom, left:right] = frame_logits[top:bottom, left:right] > 0
    return mask


@dataclass
class SyntheticTaskModel(SyntheticModel):
    """A v8 head with a third branch. `extra` is seg, obb, or the keypoints' (count, columns)."""

    extra: object = "seg"

    def _get_extra_width(self):
        return {"seg": PROTOTYPE_COUNT, "obb": 1}.get(self.extra) or int(np.prod(self.extra))

    def _build_body(self):
        levels = super()._build_body()
        self._prototypes = self._add_conv(
            levels[0], FEATURE_CHANNELS, np.zeros(PROTOTYPE_COUNT), gain=3
        )
        self._prototypes = self._builder.Mul(
            self._prototypes, self._builder.Sigmoid(self._prototypes)
        )
        return levels

    def _build_head(self, x):
        return [
            *super()._build_head(x),
            self._add_conv(self._add_block(x), FEATURE_CHANNELS, np.zeros(self._get_extra_width())),
        ]

    def _build_joined_maps(self, level_maps):
        return [self._builder.Concat(*level, axis=1) for level in level_maps]

    def _build_columns(self, level_maps):
        builder, (cells, strides) = self._builder, self._stack_grids()
        (table,), raw = (
            super()._build_columns(level_maps),
            self._flatten_and_concat([level[2] for level in level_maps], self._get_extra_width()),
        )
        if self.extra == "seg":
            return [builder.Concat(table, raw, axis=1), self._prototypes]
        if self.extra == "obb":
            angle, cell_centers = (
                builder.Mul(builder.Sub(builder.Sigmoid(raw), 0.25), np.pi),
                ((cells + 0.5) * strides).T,
            )
            offsets, cos, sin = (
                builder.Sub(builder.slice_axis(table, 0, 2, 1), cell_centers),
                builder.Cos(angle),
                builder.Sin(angle),
            )
            x, y = builder.slice_axis(offsets, 0, 1, 1), builder.slice_axis(offsets, 1, 2, 1)
            rotated = [
                builder.Sub(builder.Mul(x, cos), builder.Mul(y, sin)),
                builder.Add(builder.Mul(x, sin), builder.Mul(y, cos)),
            ]
            centers = builder.Add(builder.Concat(*rotated, axis=1), cell_centers)
            return [builder.Concat(centers, builder.slice_axis(table, 2, 999, 1), angle, axis=1)]
        keypoints = builder.Reshape(raw, [1, *self.extra, -1])
        coordinates = builder.Mul(
            builder.Add(builder.Mul(builder.slice_axis(keypoints, 0, 2, 2), 2.0), cells.T),
            strides.T,
        )
        visibility = [builder.Sigmoid(builder.slice_axis(keypoints, 2, 3, 2))] * (self.extra[1] - 2)
        return [
            builder.Concat(
                table,
                builder.Reshape(
                    builder.Concat(coordinates, *visibility, axis=2),
                    [1, self._get_extra_width(), -1],
                ),
                axis=1,
            )
        ]

    def assert_matches_reference(self, detections, bgr):
        """Compares with the decoded export's outputs. `bgr` must have the model's aspect ratio."""
        decoded_export = SyntheticTaskModel(
            self.kind, "columns", self.class_count, self.size, extra=self.extra
        )
        table, *prototypes = run_onnx_model(
            decoded_export.model, self.create_reference_input(bgr)[0]
        )
        rows, size = table[0].T.astype(float), bgr.shape[1::-1]
        scale, scores, extra = (
            size[0] / self.size[0],
            rows[:, 4 : 4 + self.class_count],
            rows[:, 4 + self.class_count :],
        )
        if self.extra == "obb":
            rows, cells = (
                np.hstack([rows[:, :4] * scale, extra]),
                np.flatnonzero(scores.max(1) > 0.25),
            )
            kept = cells[
                run_rotated_nms(rows[cells], scores[cells].max(1), scores[cells].argmax(1))
            ]
            np.testing.assert_allclose(detections.xywhr, rows[kept], atol=0.05)
            corners = np.array([cv2.boxPoints(to_rotated_rect(row)) for row in rows[kept]])
            bounding_boxes = np.hstack([corners.min(1), corners.max(1)]).clip(0, size * 2)
            np.testing.assert_allclose(detections.xyxy, bounding_boxes, atol=0.1)
            assert len(kept) > 3
            return
        corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        boxes, best_scores, class_ids = reference.select_detections(corners, scores)
        reference.assert_same_detections(
            detections, ((boxes * scale).clip(0, size * 2), best_scores, class_ids)
        )
        extra = extra[[np.abs(corners - box).max(1).argmin() for box in boxes]]
        assert len(boxes) > 3
        if self.extra == "seg":
            transform = (size, self.size, (0, 0), self.size)
            masks = [
                compute_reference_mask(weights, prototypes[0][0], box, *transform)
                for weights, box in zip(extra, detections.xyxy, strict=True)
            ]
            assert (np.asarray(detections.masks) != masks).sum() < 0.01 * np.sum(masks)
            return
        keypoints = extra.reshape(len(extra), *self.extra)
        np.testing.assert_allclose(
            detections.keypoints[..., :2], (keypoints[..., :2] * scale).clip(0, size), atol=0.05
        )
        np.testing.assert_allclose(
            detections.keypoints[..., 2], keypoints[..., 2] if self.extra[1] > 2 else 1, atol=1e-3
        )


def create_detr_model(column_count, is_softmax, side_input=None, size=(96, 64)):
    """A tiny DETR with 12 queries. `side_input` is a mask, or sizes in the order wh or hw."""
    builder, rng = OnnxBuilder(), np.random.default_rng(1)
    x = builder.Conv("images", rng.normal(0, 0.2, (8, 3, 7, 7)), strides=[8, 8])
    if side_input == "mask":
        x = builder.Mul(
            x,
            builder.MaxPool(
                builder.Unsqueeze(builder.Cast("side", to=1), [1]),
                kernel_shape=[7, 7],
                strides=[8, 8],
            ),
        )
    tokens = builder.Reshape(x, [1, 8, -1])
    attention = builder.Softmax(builder.MatMul(rng.normal(0, 2, (12, 8)), tokens), axis=2)
    states = builder.Tanh(builder.MatMul(attention, builder.Transpose(tokens, perm=[0, 2, 1])))
    bias = np.eye(column_count)[-1] * 2 if is_softmax else np.full(column_count, -4.0)
    logits = builder.Add(builder.MatMul(states, rng.normal(0, 0.7, (8, column_count))), bias)
    boxes = builder.Sigmoid(
        builder.Add(builder.MatMul(states, rng.normal(0, 0.3, (8, 4))), np.array([0, 0, -1.0, -1]))
    )
    outputs = [logits, boxes]
    if side_input in ("wh", "hw"):
        scores, indices = builder.TopK(
            builder.Reshape(builder.Sigmoid(logits), [1, -1]), [10], outputs=2
        )
        centers, half_sizes = (
            builder.slice_axis(boxes, 0, 2),
            builder.Mul(builder.slice_axis(boxes, 2, 4), 0.5),
        )
        frame_size = builder.Gather(
            builder.Cast("side", to=1), [side_input.index(axis) for axis in "whwh"], axis=1
        )
        corners = builder.Mul(
            builder.Concat(
                builder.Sub(centers, half_sizes), builder.Add(centers, half_sizes), axis=2
            ),
            frame_size,
        )
        top_corners = builder.Gather(
            corners, builder.Reshape(builder.Div(indices, column_count), [-1]), axis=1
        )
        outputs = [builder.Mod(indices, column_count), top_corners, scores]
    model = builder.build_onnx_model([1, 3, *size[::-1]], outputs)
    if side_input:
        shape = [1, *size[::-1]] if side_input == "mask" else [1, 2]
        model.graph.input.append(
            helper.make_tensor_value_info("side", onnx.TensorProto.INT64, shape)
        )
    if side_input in ("wh", "hw"):
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model
