"""The InputSpec where weights or options contradict a family, and the log of assumptions."""

import logging

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import boxwright as bw
from tests.support import reference
from tests.support.graph_edits import save_model
from tests.support.models import (
    FEATURE_CHANNELS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    V5_ANCHORS,
    EarlyYolox,
    SyntheticModel,
    run_onnx_model,
)
from tests.support.specs import write_partial_spec


class OneAnchorYolo(SyntheticModel):
    def _build_head(self, x):
        return [
            self._add_conv(
                x, FEATURE_CHANNELS, [0, 0, 0, 0, -3, 0, 0, 0], gain=[0.4] * 4 + [2.5, 1, 1, 1]
            )
        ]


def get_assumption_records(caplog):
    return [record for record in caplog.records if "Assumed" in record.getMessage()]


@pytest.mark.parametrize("tail", ["yolox_raw", "yolox_decoded"])
def test_early_yolox(tmp_path, tail, caplog):
    synthetic = EarlyYolox("yolox", tail)
    image = synthetic.create_bgr_image((128, 70))
    expected = synthetic.compute_expected(image)
    assert len(expected[0]) > 1
    reference.assert_same_detections(
        bw.load(synthetic.save(tmp_path), shape="model")(image), expected
    )
    (record,) = get_assumption_records(caplog)
    assert record.levelno == logging.WARNING and "contradict" in record.getMessage()


@pytest.mark.parametrize(
    ("kind", "box_coding"), [("v5", "v5"), ("v5", None), ("darknet", "darknet")]
)
def test_anchor_options_contradict_yolox(tmp_path, kind, box_coding):
    anchors = {stride: sizes[1:2] for stride, sizes in V5_ANCHORS.items()}
    synthetic = OneAnchorYolo(kind, "maps_only", anchors=anchors)
    options = {"anchors": [*anchors.values()], "box_coding": box_coding, "labels": list("abc")}
    image = synthetic.create_bgr_image((128, 70))
    expected = synthetic.compute_expected(image)
    assert len(expected[0]) > 1
    reference.assert_same_detections(
        bw.load(synthetic.save(tmp_path), shape="model", **options)(image), expected
    )


@pytest.mark.parametrize("use_spec_file", [False, True])
def test_box_coding_contradicts_the_body(tmp_path, use_spec_file):
    """A Darknet head on a SiLU body, which looks like YOLOv5's."""
    synthetic = SyntheticModel("v5", "maps_only")
    path, image = synthetic.save(tmp_path), synthetic.create_bgr_image((128, 70))
    synthetic.kind = "darknet"
    options = {"box_coding": "darknet"}
    if use_spec_file:
        options = {"spec": write_partial_spec(tmp_path, {"coding": "sigmoid_exp"})}
    reference.assert_same_detections(
        bw.load(path, shape="model", **options)(image), synthetic.compute_expected(image)
    )


@pytest.mark.parametrize("entry_point", ["load", "Decoder", "fuse", "split"])
def test_each_entry_point_logs_assumptions_once(tmp_path, caplog, entry_point):
    synthetic = SyntheticModel("v5", "flat_rows")
    path, image = synthetic.save(tmp_path), synthetic.create_bgr_image()
    {
        "load": lambda: bw.load(path)([image, image]),
        "Decoder": lambda: bw.Decoder(path)(
            run_onnx_model(path, synthetic.create_reference_input(image)[0]), synthetic.size
        ),
        "fuse": lambda: bw.fuse(path, tmp_path / "fused.onnx"),
        "split": lambda: bw.split(path, tmp_path / "npu", target="hailo"),
    }[entry_point]()
    (record,) = get_assumption_records(caplog)
    assert record.levelno == logging.WARNING
    assert all(text in record.getMessage() for text in ("--anchors", "RGB", "fit centre"))


def test_conventions_are_logged_as_info_unless_overridden(tmp_path, caplog):
    caplog.set_level(logging.INFO, "boxwright")
    path = SyntheticModel("v8", "columns").save(tmp_path)
    bw.Decoder(path)
    overrides = {"channels": "rgb", "mean": [0, 0, 0], "fit": "centre"}
    bw.Decoder(path, spec=write_partial_spec(tmp_path, {"input": overrides}))
    assert [record.levelno for record in get_assumption_records(caplog)] == [logging.INFO]


def test_trained_yolox_weights_converted_to_normalized_input(corpus, tmp_path):
    """The converted stem computes the same features, except where it pads with zeros."""
    source = corpus / "models/yolox_nano.onnx"
    model = onnx.load(source)
    stem = next(node for node in model.graph.node if node.op_type == "Conv")
    tensors = [
        next(tensor for tensor in model.graph.initializer if tensor.name == name)
        for name in stem.input[1:]
    ]
    weights, bias = map(numpy_helper.to_array, tensors)
    rgb_weights = weights.reshape(len(weights), 4, 3, -1)[:, :, ::-1] * 255
    mean, std = (np.reshape(values, (3, 1)) for values in (IMAGENET_MEAN, IMAGENET_STD))
    converted = (
        (rgb_weights * std).reshape(weights.shape),
        bias + (rgb_weights * mean).sum((1, 2, 3)),
    )
    for tensor, value in zip(tensors, converted, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(np.float32(value), tensor.name))
    expected, actual = (
        reference.to_rows(bw.load(path, conf=0.6)(corpus / "photos/bus.jpg"))
        for path in (source, save_model(model, tmp_path))
    )
    assert len(expected) > 2 and reference.find_unmatched(actual, expected, 0.06, conf=0.6) == []
