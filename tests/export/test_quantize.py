"""quantize. Latencies are faked, since whether INT8 is faster depends on the machine."""

import json
import shutil

import numpy as np
import onnx
import pytest

import boxwright as bw
from boxwright import demo
from boxwright.export import quantize
from tests.support import faults
from tests.support.datasets import MARKS, evaluate_with_pycocotools, write_datasets


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("marks"), 12)


@pytest.fixture(autouse=True)
def fake_latencies(monkeypatch):
    monkeypatch.setattr(quantize, "_measure_latencies", lambda *_: (2.0, 1.0))


def assert_detects_marks(detections):
    assert sorted(detections.labels) == sorted(mark["label"] for mark in MARKS)
    for mark in MARKS:
        box = detections.xyxy[list(detections.labels).index(mark["label"])]
        assert np.allclose(box, mark["box"], atol=16)


def test_output_loads_fuses_and_has_the_reported_map(dataset, tmp_path):
    result = bw.quantize(demo.MODEL, dataset / "coco.json", tmp_path / "q.onnx", max_drop=5)
    assert result.int8_layers > 10 and result.float_map - result.int8_map <= 0.05
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load(result.path).graph.node)
    content = json.loads((dataset / "coco.json").read_text())
    del content["images"][::4]  # The calibration images.
    content["annotations"] = [
        annotation for annotation in content["annotations"] if annotation["image_id"] % 4
    ]
    (coco_eval,) = evaluate_with_pycocotools(
        bw.load(result.path, conf=0.001), content, dataset / "images"
    )
    assert (result.pictures, result.int8_map) == (9, pytest.approx(coco_eval.stats[0], abs=0.002))
    assert_detects_marks(bw.load(result.path)(demo.IMAGE))
    bw.fuse(result.path, tmp_path / "fused.onnx")
    assert_detects_marks(bw.load(tmp_path / "fused.onnx")(demo.IMAGE))


def test_sensitive_layers_stay_in_float_without_labels(dataset, tmp_path):
    """Outlier channels leave a per-tensor INT8 scale no resolution for the others."""
    model = onnx.load(demo.MODEL)
    conv = [node for node in model.graph.node if node.op_type == "Conv"][3]
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == conv.input[1])
    values = onnx.numpy_helper.to_array(weights)
    gains = np.ones((values.shape[1], 1, 1), np.float32)
    gains[::2] = 4096
    weights.CopyFrom(onnx.numpy_helper.from_array(values / gains, weights.name))
    shared_input, conv.input[0] = conv.input[0], "conv_input"
    model.graph.node.append(onnx.helper.make_node("Identity", [shared_input], ["conv_input"]))
    onnx.save(
        faults.insert_nodes_after(model, ["conv_input"], lambda builder, x: builder.Mul(x, gains)),
        tmp_path / "outliers.onnx",
    )
    images = shutil.copytree(dataset / "images", tmp_path / "images")
    result = bw.quantize(tmp_path / "outliers.onnx", images, tmp_path / "q.onnx", max_drop=9)
    assert not result.is_labelled and 1 <= result.float_layers < result.int8_layers
    assert_detects_marks(bw.load(result.path)(demo.IMAGE))


def test_slower_model_is_not_written(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "_measure_latencies", lambda *_: (2.0, 3.0))
    (output := tmp_path / "q.onnx").write_text("earlier")
    with pytest.raises(bw.Error, match=r"no faster.*mAP goes from \d.*2.0 to 3.0 ms"):
        bw.quantize(demo.MODEL, dataset, output, max_drop=20)
    assert output.read_text() == "earlier"


def test_less_accurate_model_is_not_written(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize._LayerSearch, "measure_map", lambda *_: 0.1)
    with pytest.raises(bw.Error, match=r"exceeds max_drop.* to 10.0 on 9 images"):
        bw.quantize(demo.MODEL, dataset, tmp_path / "q.onnx")
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_are_rejected(dataset, tmp_path):
    with pytest.raises(bw.Error, match="expected at least 8"):
        bw.quantize(demo.MODEL, demo.IMAGE, tmp_path / "q.onnx")
    with pytest.raises(bw.Error, match="max_drop"):
        bw.quantize(demo.MODEL, dataset, tmp_path / "q.onnx", max_drop=-1)
    (model := tmp_path / "m.onnx").write_bytes(demo.MODEL.read_bytes())
    with pytest.raises(bw.Error, match="input"):
        bw.quantize(model, dataset, model)
