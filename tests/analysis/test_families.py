"""Non-YOLO heads: DETR queries, SSD priors, and heads that a Spec file describes."""

import json

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.heads import create_detr_model
from tests.support.models import OnnxBuilder, run_onnx_model, strip_names

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8), (192, 128))
FRAME_SIZE = (192, 128)


def compute_expected_detections(column_count, is_softmax, max_det=300):
    pixels = cv2.resize(IMAGE, (96, 64))[..., ::-1] / 255
    tensor = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    logits, boxes = (
        output[0]
        for output in run_onnx_model(
            create_detr_model(column_count, is_softmax), np.float32([tensor.transpose(2, 0, 1)])
        )
    )
    scores = reference.sigmoid(logits)
    if is_softmax:
        scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]).clip(
        0, 1
    )
    detections = reference.select_detections(
        corners * (FRAME_SIZE * 2), scores, 0.05, None, max_det, multi_label=not is_softmax
    )
    assert len(detections[0]) > 2
    return detections


@pytest.mark.parametrize(
    ("column_count", "is_softmax", "side_input"),
    [(6, True, None), (4, True, "mask"), (4, False, None), (7, False, "wh"), (7, False, "hw")],
)
def test_detr_queries(column_count, is_softmax, side_input, tmp_path):
    onnx.save(
        strip_names(create_detr_model(column_count, is_softmax, side_input)),
        path := tmp_path / "m.onnx",
    )
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "m.xml", False)
    expected = compute_expected_detections(
        column_count, is_softmax, 10 if side_input in ("wh", "hw") else 300
    )
    decoder, session = bw.Decoder(path, conf=0.05), onnxruntime.InferenceSession(path)
    assert decoder.spec.class_count == column_count - is_softmax
    reference.assert_same_detections(
        decoder(session.run(None, decoder.inputs(IMAGE)), FRAME_SIZE), expected
    )
    exported_paths = [
        bw.fuse(path, tmp_path / "f.onnx", conf=0.05),
        bw.split(path, tmp_path / "npu", target="rknn"),
    ]
    for model in (path, tmp_path / "m.xml", *exported_paths):
        reference.assert_same_detections(bw.load(model, conf=0.05)(IMAGE), expected, 0.5, 0.01)


def test_softmax_scores_on_each_device(backend, tmp_path):
    onnx.save(create_detr_model(6, True), path := tmp_path / "m.onnx")
    decoder = bw.Decoder(path, conf=0.05)
    outputs = [backend.put(value) for value in run_onnx_model(path, decoder.prepare(IMAGE))]
    reference.assert_same_detections(
        decoder(outputs, FRAME_SIZE), compute_expected_detections(6, True)
    )


def test_dynamic_detr_preserves_the_aspect_ratio(tmp_path):
    model = create_detr_model(6, True)
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    del model.graph.value_info[:]
    onnx.save(model, path := tmp_path / "m.onnx")
    decoder, sizes = (
        bw.Decoder(path, conf=0.05),
        {(810, 1080): (1066, 800), (1280, 720): (750, 1333)},
    )
    detectors = [
        bw.load(model_path, conf=0.05)
        for model_path in (path, bw.fuse(path, tmp_path / "f.onnx", conf=0.05))
    ]
    for size, shape in sizes.items():  # From transformers' image processor.
        tensor = decoder.prepare(image := cv2.resize(IMAGE, size))
        expected = decoder(run_onnx_model(path, tensor), size)
        assert tensor.shape[2:] == shape and len(expected)
        for detector in detectors:
            rows = reference.to_rows(detector(image)), reference.to_rows(expected)
            assert reference.find_unmatched(*rows, 0.05, conf=0.05) == []


def create_ssd_model():
    """Outputs raw SSD offsets for two priors per cell, and logits with the background first."""
    builder, rng = OnnxBuilder(), np.random.default_rng(2)
    outputs = []
    for column_count, gain in ((4, 0.1), (3, 0.3)):
        feature_map = builder.Conv(
            "images", rng.normal(0, gain, (2 * column_count, 3, 16, 16)) / 2, strides=[16, 16]
        )
        outputs.append(
            builder.Reshape(
                builder.Transpose(feature_map, perm=[0, 2, 3, 1]), [1, -1, column_count]
            )
        )
    return builder.build_onnx_model([1, 3, 64, 96], outputs), outputs


def test_spec_file_describes_an_unknown_head(tmp_path):
    (model, (boxes, logits)), path = create_ssd_model(), tmp_path / "ssd.onnx"
    onnx.save(model, path)
    with pytest.raises(bw.Error, match="--spec"):
        bw.load(path)
    spec = {"input": {"name": "images", "size": [96, 64]}}
    views = {
        "box": {"tensor": boxes, "layout": "rows_by_cell", "columns": 4},
        "scores": {"tensor": logits, "layout": "rows_by_cell", "columns": 3, "start": 1},
        "background": {"tensor": logits, "layout": "rows_by_cell", "columns": 3},
    }
    level = {"stride": 16, "boxes_per_cell": 2, "anchors": [[20, 30], [40, 25]]}
    spec |= {"class_count": 2, "coding": "prior_exp", "outputs": {"views": [views]}}
    spec["levels"] = [level | {"centre_gain": 0.1, "size_gain": 0.2}]
    (tmp_path / "ssd.spec.json").write_text(json.dumps(spec))

    image = cv2.resize(IMAGE, (96, 64))
    offsets, raw = (
        output[0]
        for output in run_onnx_model(path, np.float32([image[..., ::-1].transpose(2, 0, 1)]) / 255)
    )
    priors = np.array(
        [
            (x * 16 + 8, y * 16 + 8, *anchor)
            for y, x in np.ndindex(4, 6)
            for anchor in level["anchors"]
        ]
    )
    centers, sizes = (
        priors[:, :2] + offsets[:, :2] * 0.1 * priors[:, 2:],
        np.exp(offsets[:, 2:] * 0.2) * priors[:, 2:],
    )
    scores = (np.exp(raw) / np.exp(raw).sum(1, keepdims=True))[:, 1:]
    corners, best_scores, class_ids = reference.select_detections(
        np.hstack([centers - sizes / 2, centers + sizes / 2]), scores
    )
    fused = bw.fuse(path, tmp_path / "f.onnx", spec=tmp_path / "ssd.spec.json")
    for detector in (bw.load(path, spec=tmp_path / "ssd.spec.json"), bw.load(fused)):
        reference.assert_same_detections(
            detector(image), (corners.clip(0, (96, 64) * 2), best_scores, class_ids)
        )
    assert len(best_scores) > 3


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_ssd_with_nhwc_input(corpus, dtype, tmp_path):
    source, builder = corpus / "models/ultraface_rfb320.onnx", OnnxBuilder()
    model = onnx.load(source)
    (port,) = [port for port in model.graph.input if len(port.type.tensor_type.shape.dim) == 4][:1]
    x = (
        builder.Div(builder.Sub(builder.Cast("frame", to=1), 127.0), 128.0)
        if dtype == "uint8"
        else "frame"
    )
    builder.Transpose(x, perm=[0, 3, 1, 2])
    builder.nodes[-1].output[0] = port.name
    for node in builder.nodes[::-1]:
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(builder.constants)
    element_type, model.ir_version = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), 7
    port.CopyFrom(onnx.helper.make_tensor_value_info("frame", element_type, [1, 240, 320, 3]))
    onnx.save(model, tmp_path / "m.onnx")
    image_path = corpus / "photos/zidane.jpg"
    entries = json.loads((corpus / "expected/ultraface_rfb320.json").read_text())[
        "photos/zidane.jpg"
    ]
    rows = [(entry["box"], entry["score"], entry["class_id"]) for entry in entries]
    assert (
        reference.find_unmatched(
            reference.to_rows(bw.load(tmp_path / "m.onnx")(image_path)), rows, 0.03
        )
        == []
    )
