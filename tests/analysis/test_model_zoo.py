"""Open Model Zoo's output conventions."""

import numpy as np
import openvino
import openvino.opset13 as ops
import pytest

import boxwright as bw
from tests.support.wild import compute_f1

MODEL = "omz_person_0200.xml"
BOXES = np.array([[8, 16, 32, 48], [40, 4, 60, 20], [9, 16, 32, 48]], np.float32)
SCORES = np.array([0.9, 0.7, 0.8], np.float32)


def create_stem(batch_size, weight_scale=1e-3):
    """Returns the input, and zeros of shape [batch, 1] that depend on a convolution of it."""
    image = ops.parameter([batch_size, 3, 64, 64], np.float32, name="image")
    weights = np.random.default_rng(0).normal(0, weight_scale, (4, 3, 3, 3)).astype(np.float32)
    features = ops.relu(ops.convolution(image, weights, [1, 1], [0, 0], [0, 0], [1, 1]))
    minimum = ops.minimum(ops.reduce_mean(features, [1, 2, 3]), np.float32(0))
    return image, ops.reshape(minimum, [-1, 1], False)


def write_detection_output(directory, batch_size, weight_scale=1e-3, code_type="CENTER_SIZE"):
    image, zeros = create_stem(batch_size, weight_scale)
    priors = np.stack([BOXES / 64, np.full((3, 4), 0.1, np.float32)]).reshape(1, 2, 12)
    attributes = {"keep_top_k": [10], "nms_threshold": 0.4, "normalized": True}
    attributes |= {
        "confidence_threshold": 0.01,
        "code_type": f"caffe.PriorBoxParameter.{code_type}",
    }
    output = ops.detection_output(
        ops.add(zeros, np.zeros((1, 12), np.float32)),
        ops.add(zeros, np.stack([1 - SCORES, SCORES], 1).reshape(1, 6)),
        ops.constant(priors),
        attributes,
    )
    openvino.save_model(openvino.Model([output], [image]), directory / "model.xml")
    return directory / "model.xml"


@pytest.mark.parametrize(("batch_size", "is_fused"), [(1, False), (2, False), (1, True)])
def test_detection_output_is_decoded(batch_size, is_fused, tmp_path):
    path = write_detection_output(tmp_path, batch_size)
    spec = bw.describe(path)
    assert (spec.input.channels, spec.input.fit, spec.selection.iou) == ("bgr", "stretch", 0.4)
    path = bw.fuse(path, tmp_path / "fused.xml", target="openvino") if is_fused else path
    detections = bw.load(path)(np.zeros((64, 128, 3), np.uint8))
    np.testing.assert_allclose(detections.xyxy, BOXES[:2] * [2, 1, 2, 1], atol=0.1)
    assert detections.class_ids.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("weight_scale", "code_type", "expected"),
    [(1e-3, "CORNER", "bgr"), (0.5, "CENTER_SIZE", "bgr"), (0.5, "CORNER", "rgb")],
)
def test_bgr_needs_raw_pixels_or_caffes_coding(weight_scale, code_type, expected, tmp_path):
    path = write_detection_output(tmp_path, 1, weight_scale, code_type)
    assert bw.describe(path).input.channels == expected


def test_a_frame_index_of_minus_one_ends_the_list(tmp_path):
    rows = np.tile(np.float32([0, 1, 0.9, 0.25, 0.25, 0.5, 0.75]), (1, 1, 20, 1))
    rows[0, 0, 1:4, 0] = 1, 1, -1  # The later rows are stale.
    detections = bw.Decoder(write_detection_output(tmp_path, 2))(rows, [(64, 64)] * 2)
    assert list(map(len, detections)) == [1, 2]


def test_boxes_and_labels_are_decoded(tmp_path):
    image, zeros = create_stem(1)
    scores = ops.add(zeros, SCORES[None])
    selected = ops.non_max_suppression(
        ops.constant(BOXES[None]), ops.unsqueeze(scores, 0), 10, *np.float32([0.4, 0.1])
    )
    indices = ops.gather(selected.output(0), 2, 1)
    rows = ops.concat([ops.constant(BOXES), ops.reshape(scores, [3, 1], False)], 1)
    outputs = [ops.gather(table, indices, 0) for table in (rows, np.array([2, 0, 2]))]
    openvino.save_model(openvino.Model(outputs, [image]), tmp_path / "model.xml")
    detector = bw.load(tmp_path / "model.xml")
    detections = detector(np.zeros((64, 128, 3), np.uint8))
    assert bw.describe(tmp_path / "model.xml").input.channels == "bgr"
    np.testing.assert_allclose(detections.xyxy, BOXES[:2] * [2, 1, 2, 1], atol=0.1)
    assert detections.class_ids.tolist() == [2, 0]


def test_a_published_model_needs_no_hints(corpus):
    assert compute_f1(corpus, MODEL) >= 0.9
