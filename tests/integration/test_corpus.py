"""Compares trained models with the reference detections of other tools."""

import json
import re

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.fused_graphs import TARGETS, create_runner, parse_detections, stack_frames
from tests.support.models import run_onnx_model, strip_names

FLOAT_MODELS = [
    "yolox_nano",
    "yolov5n",
    "yolov5n_raw5d",
    "yolov8n_deq",
    "yolo11n_deq",
    "yolo26n_deq_e2e",
]
INT8_MODELS = ["yolov8n_deq_qdq", "yolo11n_int8", "yolov8n_int8_openvino_model"]
OTHER_MODELS = ["yolov8n-seg_deq", "yolov8n-pose_deq", "nanodet_m_320", "picodet_s_320"]
OTHER_MODELS += ["ultraface_rfb320", "yunet_n_dynamic"]


def get_model_path(corpus, name):
    return corpus / "models" / (name if "openvino" in name else f"{name}.onnx")


def find_mismatches(detector, corpus, name, score_tolerance, min_iou=0.85):
    expected = json.loads((corpus / "expected" / f"{name}.json").read_text())
    mismatches, expected_count = [], 0
    for image_path, entries in expected.items():
        rows = [(entry["box"], entry["score"], entry["class_id"]) for entry in entries]
        detections = reference.to_rows(detector(corpus / image_path))
        mismatches += [
            (image_path, row)
            for row in reference.find_unmatched(detections, rows, score_tolerance, min_iou)
        ]
        expected_count += len(rows)
    assert expected_count > 10
    return mismatches, expected_count


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_models(corpus, name, engine):
    detector = bw.load(get_model_path(corpus, name), engine=engine, shape="model")
    assert find_mismatches(detector, corpus, name, 0.03)[0] == []


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("name", INT8_MODELS)
def test_quantized_models(corpus, name, engine):
    if "openvino" in name and engine == "onnxruntime":
        with pytest.raises(bw.Error, match="cannot read OpenVINO IR"):
            bw.load(get_model_path(corpus, name), engine=engine)
        return
    detector = bw.load(get_model_path(corpus, name), engine=engine, shape="model")
    # The QDQ model's file was made on a CPU without VNNI, where its sums overflow 16 bits.
    score_tolerance, max_mismatch_fraction = (0.25, 0.15) if "qdq" in name else (0.1, 0.05)
    mismatches, expected_count = find_mismatches(
        detector, corpus, name, score_tolerance, min_iou=0.7
    )
    assert len(mismatches) <= max_mismatch_fraction * expected_count, mismatches


def test_qdq_model_matches_plain_onnxruntime(corpus):
    path = get_model_path(corpus, "yolov8n_deq_qdq")
    detector = bw.load(path, engine="onnxruntime", shape="model")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # No 16-bit overflow.
    session = onnxruntime.InferenceSession(path, options)
    for image_path in (corpus / "photos").iterdir():
        image, to_frame = reference.letterbox_image(
            cv2.imread(str(image_path))[..., ::-1], (640, 640)
        )
        rows = session.run(None, {"images": image.transpose(2, 0, 1)[None] / 255})[0][0].T
        corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        boxes, scores, classes = reference.select_detections(corners, rows[:, 4:])
        expected = list(zip(to_frame(boxes), scores, classes, strict=True))
        assert expected
        assert (
            reference.find_unmatched(reference.to_rows(detector(image_path)), expected, 0.05) == []
        )


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("name", ["yolov8n_deq", "yolo11n_deq"])
def test_frame_shaped(corpus, name, engine):
    detector = bw.load(get_model_path(corpus, name), engine=engine)
    assert find_mismatches(detector, corpus, f"{name}.frame-shape", 0.03)[0] == []


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_stripped_models_load_and_decode(corpus, name, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(strip_names(onnx.load(get_model_path(corpus, name))), path)
    image_path, decoder = corpus / "photos/bus.jpg", bw.Decoder(path)
    entries = json.loads((corpus / "expected" / f"{name}.json").read_text())["photos/bus.jpg"]
    rows = [(entry["box"], entry["score"], entry["class_id"]) for entry in entries]
    decoded = decoder(run_onnx_model(path, decoder.prepare(image_path)), (810, 1080))
    for detections in (decoded, bw.load(path, shape="model")(image_path)):
        assert reference.find_unmatched(reference.to_rows(detections), rows, 0.03) == []


@pytest.mark.parametrize("name", FLOAT_MODELS + INT8_MODELS)
def test_black_frame_has_no_detections_when_frame_shaped(corpus, name, caplog):
    caplog.set_level("INFO", "boxwright")
    assert len(bw.load(get_model_path(corpus, name))(np.zeros((360, 640, 3), np.uint8))) == 0
    assert "exported size" not in caplog.text


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_families_run_fuse_and_split(corpus, name, tmp_path):
    onnx.save(strip_names(onnx.load(get_model_path(corpus, name))), path := tmp_path / "m.onnx")
    expected = json.loads((corpus / "expected" / f"{name}.json").read_text())
    detector = bw.load(path, shape="model")
    assert find_mismatches(detector, corpus, name, 0.03)[0] == []
    for image_path, entries in expected.items():
        detections = detector(corpus / image_path) if "yolo" in name else ()
        for entry in (entry for entry in entries if len(detections) and entry["score"] > 0.3):
            nearest = detections[np.abs(detections.xyxy - entry["box"]).max(1).argmin()]
            if "mask_area" in entry:
                assert nearest.masks.areas[0] == pytest.approx(
                    entry["mask_area"], rel=0.05, abs=100
                )
            else:
                np.testing.assert_allclose(nearest.keypoints[0], entry["keypoints"], atol=0.5)
    photo, decoder = corpus / "photos/zidane.jpg", bw.Decoder(path)
    rows = [
        (entry["box"], entry["score"], entry["class_id"]) for entry in expected["photos/zidane.jpg"]
    ]
    options = {"shape": "model", "target": "openvino-gpu", "frame_size": (1280, 720)}
    for detections in (
        decoder(run_onnx_model(path, decoder.prepare(photo)), (1280, 720)),
        bw.load(bw.fuse(path, tmp_path / "f.onnx", **options))(photo),
        bw.load(bw.split(path, tmp_path / "npu", target="hailo"))(photo),
    ):
        assert reference.find_unmatched(reference.to_rows(detections), rows, 0.03) == []


# Each float model gets a third of the targets. Quantized models differ by target, so get all.
@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, target)
        for row, name in enumerate(FLOAT_MODELS + INT8_MODELS)
        for column, target in enumerate(TARGETS)
        if name in INT8_MODELS or (row + column) % 3 == 0
    ],
)
def test_fused_for_every_target(corpus, name, target, tmp_path):
    source, is_ir = get_model_path(corpus, name), "openvino" in name
    options = {"frame_size": (1280, 720), "target": target, "check": corpus / "photos/bus.jpg"}
    output = tmp_path / ("f.xml" if is_ir and "openvino" in target else "f.onnx")
    rejected_targets = {
        "yolo11n_int8": ("tensorrt", "onnxruntime-gpu"),
        "yolov8n_deq_qdq": ("tensorrt",),
        "yolov8n_int8_openvino_model": ("tensorrt", "onnxruntime"),
    }
    if target.startswith(rejected_targets.get(name, ())):
        with pytest.raises(bw.Error, match=r"dynamic INT8|QuantizeLinear|give the ONNX"):
            bw.fuse(source, output, **options)
        assert not output.exists()
        return
    bw.fuse(source, output, **options)
    frame = cv2.imread(str(corpus / "photos/zidane.jpg"))
    for runtime in ["openvino"] if is_ir else ["onnxruntime", "openvino"]:
        detections = reference.to_rows(
            parse_detections(create_runner(output, runtime)(frame=stack_frames(target, frame)))
        )
        expected = reference.to_rows(bw.load(source, engine=runtime)(frame))
        assert len(detections) > 1
        assert not reference.find_unmatched(
            detections, expected, 0.15 if name in INT8_MODELS else 0.03
        )


def get_vendor_end_tensors(name, graph):
    """Return the outputs of Hailo's published end nodes. `graph` must have its original names."""
    if name.startswith("yolox"):
        producers = {node.output[0]: node for node in graph.node}
        concat_nodes = [
            node
            for node in graph.node
            if node.op_type == "Concat" and producers[node.input[-1]].op_type == "Sigmoid"
        ]
        return [tensor for node in concat_nodes for tensor in node.input]
    pattern = r"/model.24/m.\d/Conv" if "v5" in name else r"/model.2[23]/(\w*cv[23]\.\d)/\1\.2/Conv"
    return [node.output[0] for node in graph.node if re.fullmatch(pattern, node.name)]


@pytest.mark.parametrize("is_stripped", [False, True])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_split_matches_vendor_end_nodes(corpus, name, is_stripped, tmp_path):
    original = onnx.load(get_model_path(corpus, name))
    model = strip_names(original) if is_stripped else original
    onnx.save(model, tmp_path / "m.onnx")
    directory = bw.split(tmp_path / "m.onnx", tmp_path / "out", target="hailo")
    renamed_tensors = {
        before.output[0]: after.output[0]
        for before, after in zip(original.graph.node, model.graph.node, strict=True)
    }
    expected = {renamed_tensors[tensor] for tensor in get_vendor_end_tensors(name, original.graph)}
    assert {port.name for port in onnx.load(directory / "body.onnx").graph.output} == expected
    assert find_mismatches(bw.load(directory), corpus, name, 0.03)[0] == []


@pytest.mark.parametrize("name", INT8_MODELS)
def test_split_rejects_quantized_models(corpus, name, tmp_path):
    with pytest.raises(bw.Error, match=r"quantized already|OpenVINO IR"):
        bw.split(get_model_path(corpus, name), tmp_path, target="hailo")
