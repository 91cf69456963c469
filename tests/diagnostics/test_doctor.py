"""doctor, on models with injected faults."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import boxwright as bw
from boxwright import demo
from tests.support import faults
from tests.support.commands import run_boxwright
from tests.support.datasets import write_datasets
from tests.support.models import V5_ANCHORS


def list_faults(diagnosis):
    return [finding.fault for finding in diagnosis.findings]


@pytest.fixture(scope="module")
def image_paths(corpus):
    return sorted(corpus.glob("coco64/images/*"))[::5]


def test_each_injected_fault_is_reported(corpus, image_paths, tmp_path):
    cases = list(faults.generate_fault_cases(corpus / "models/yolox_nano.onnx", tmp_path))
    assert len({case.fault for case in cases}) >= 9
    for case in {case.fault: case for case in cases}.values():
        case_images = image_paths[:2] if case.fault in faults.STRUCTURAL_FAULTS else image_paths
        actual_faults = list_faults(bw.doctor(case.model, case_images, **case.model_overrides))
        assert actual_faults == ([case.fault] if case.fault else []), case


def test_wrong_box_coding_is_corrected(corpus, image_paths):
    model = corpus / "models/yolov5n_raw5d.onnx"
    diagnosis = bw.doctor(model, image_paths[:4], box_coding="darknet")
    assert list_faults(diagnosis) == ["box_coding"]
    assert diagnosis.spec.coding == "sigmoid_square"


def test_custom_anchors_are_fitted_to_the_labels(corpus, tmp_path):
    # This model's boxes, decoded with wider anchors, serve as labels for those anchors.
    model, anchor_scale = corpus / "models/yolov5n_raw5d.onnx", (1.4, 0.7)
    custom_anchors = np.multiply(
        [pair for pairs in V5_ANCHORS.values() for pair in pairs], anchor_scale
    )
    detector = bw.load(model, anchors=custom_anchors.tolist(), conf=0.3)
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    for image_path in sorted(corpus.glob("coco64/images/*"))[:24]:
        detections, size = (
            detector(shutil.copy(image_path, tmp_path / "images")),
            Image.open(image_path).size,
        )
        top_left, bottom_right = detections.xyxy[:, :2] / size, detections.xyxy[:, 2:] / size
        rows = np.column_stack(
            [detections.class_ids, (top_left + bottom_right) / 2, bottom_right - top_left]
        )
        np.savetxt(tmp_path / f"labels/{image_path.stem}.txt", rows, "%g")
    diagnosis = bw.doctor(model, tmp_path)
    assert list_faults(diagnosis) == ["anchors"]
    fitted = [pair for level in diagnosis.spec.levels for pair in level.anchors]
    np.testing.assert_allclose(fitted, custom_anchors, 0.1)


def test_command_writes_a_corrected_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory, divisor = write_datasets(tmp_path / "marks"), bw.describe(demo.MODEL).input.divisor
    model = shutil.copy(demo.MODEL, "marks.onnx")
    (tmp_path / "wrong.json").write_text(json.dumps({"input": {"divisor": 256 - divisor}}))
    assert bw.evaluate(model, directory, spec="wrong.json").map < 0.1
    report = json.loads(
        run_boxwright("doctor", model, directory, "--spec", "wrong.json", "--json").stdout
    )
    assert [(finding["fault"], finding["certainty"]) for finding in report["findings"]] == [
        ("scale", "sure")
    ]
    assert bw.evaluate(model, directory, spec="marks.spec.json").map > 0.3
    assert "Nothing is wrong" in run_boxwright("doctor", model, directory / "images").stdout
