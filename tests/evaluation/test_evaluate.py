"""eval, compared with pycocotools, on well-formed and malformed datasets."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import boxwright as bw
from boxwright import demo
from tests.support.commands import run_boxwright
from tests.support.datasets import (
    NAMES,
    convert_coco_to_yolo,
    convert_yolo_to_coco,
    evaluate_with_pycocotools,
    write_datasets,
)


@pytest.fixture(scope="module")
def detector():
    return bw.load(demo.MODEL, conf=0.001)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("marks"))


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "marks")


@pytest.fixture(scope="module")
def expected(detector, dataset):
    (coco_eval,) = evaluate_with_pycocotools(
        detector, json.loads((dataset / "coco.json").read_text()), dataset / "images"
    )
    assert 0.3 < coco_eval.stats[0] < 0.9
    return coco_eval


def assert_scores(score, coco_eval):
    assert (score.map, score.map50, score.map75) == pytest.approx(coco_eval.stats[:3], abs=1e-3)


def rewrite_files(directory, pattern, transform):
    for file in directory.glob(pattern):
        content = transform(file.read_text())
        file.write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("name", ["coco.json", "data.yaml", "Annotations", "images"])
def test_each_format_matches_pycocotools(detector, dataset, expected, name):
    result = bw.evaluate(detector, dataset / name)
    assert_scores(result.boxes, expected)
    by_class = expected.eval["precision"][..., 0, 2].mean((0, 1))
    assert [row.name for row in result.boxes.classes] == NAMES
    assert [row.map for row in result.boxes.classes] == pytest.approx(by_class, abs=1e-3)


def test_best_threshold_maximizes_f1(detector, dataset, expected):
    images = [entry for entry in expected.evalImgs if entry and entry["aRng"] == [0, 1e10]]
    scores = np.concatenate([entry["dtScores"] for entry in images])
    is_true_positive = np.concatenate([entry["dtMatches"][0] > 0 for entry in images])
    object_count = len(expected.cocoGt.anns)

    def compute_f1(conf):
        return 2 * is_true_positive[scores > conf].sum() / ((scores > conf).sum() + object_count)

    best = bw.evaluate(detector, dataset / "coco.json").best_threshold
    assert best.f1 == pytest.approx(max(map(compute_f1, [0, *scores])))
    assert best.f1 == pytest.approx(compute_f1(best.conf))


@pytest.mark.parametrize(
    ("name", "pattern", "transform"),
    [
        ("data.yaml", "labels/*", lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")),
        ("data.yaml", "labels/*", lambda text: text.replace(" ", "\t")),
        ("data.yaml", "labels/*", lambda text: text.replace(" ", ",")),
        ("data.yaml", "labels/*", lambda text: text.replace(".", ",")),
        ("data.yaml", "labels/*", lambda text: re.sub(r"(?m)^(\d) ", r"\1.0 ", text)),
        ("data.yaml", "data.yaml", lambda text: text.replace("images", r"D:\sets\marks\images")),
        ("data.yaml", "data.yaml", lambda _: f"Val: ../images\nNames: {dict(enumerate(NAMES))}"),
        ("coco.json", "coco.json", lambda text: "\ufeff" + text.replace("\n", "\r\n")),
        ("coco.json", "coco.json", lambda text: re.sub(r'_id": (\d+)', r'_id": "\1"', text)),
        ("coco.json", "coco.json", lambda text: re.sub(r'"(p\d).png', r'"C:\\\\x\\\\\1.PNG', text)),
        ("coco.json", "coco.json", lambda text: re.sub(r'"area": \d+,', "", text)),
        ("Annotations", "Annotations/*", lambda text: re.sub(r">(\w+)<", ">\n \\1\n<", text)),
        ("Annotations", "Annotations/*", lambda text: re.sub(r"(\d)</", r"\1.0</", text)),
        ("Annotations", "Annotations/*", lambda text: text.upper().encode("utf-16")),
    ],
)
def test_encoding_and_delimiter_variants(
    detector, dataset_copy, expected, name, pattern, transform
):
    rewrite_files(dataset_copy, pattern, transform)
    assert_scores(bw.evaluate(detector, dataset_copy / name).boxes, expected)


def test_yolo_directory_without_yaml(detector, dataset_copy, expected):
    (dataset_copy / "data.yaml").unlink()
    order = [detector.labels.index(name) for name in NAMES]
    rewrite_files(
        dataset_copy,
        "labels/*",
        lambda text: re.sub(r"(?m)^\d", lambda match: str(order[int(match[0])]), text),
    )
    (dataset_copy / "labels").rename(dataset_copy / "Labels")
    assert_scores(bw.evaluate(detector, dataset_copy).boxes, expected)


@pytest.mark.parametrize(
    ("name", "pattern", "transform", "message"),
    [
        ("data.yaml", "labels/p1.txt", lambda _: "\n0 120 80 30 30", r"Line 2 .*p1.txt.*pixels"),
        ("data.yaml", "labels/p1.txt", lambda _: "9 .5 .5 .1 .1", "class 9; expected 0 to 8"),
        ("data.yaml", "labels/p1.txt", lambda _: "1 .5 .5", "has 3 numbers"),
        ("data.yaml", "labels/p1.txt", lambda _: "1 nan .5 .1 .1", "expected finite numbers"),
        ("coco.json", "coco.json", lambda text: text[:500], "coco.json"),
        ("coco.json", "coco.json", lambda text: text.replace("p3.png", "gone.png"), "--images"),
        (
            "coco.json",
            "coco.json",
            lambda text: text.replace('"width": ', '"width": 1'),
            "was resized",
        ),
        ("coco.json", "coco.json", lambda text: text.replace('_id": 13', '_id": 14'), "not listed"),
        ("Annotations", "Annotations/p1.xml", lambda text: text[:99], "p1.xml"),
        (
            "Annotations",
            "Annotations/*",
            lambda text: text.replace("<xmin>", "<xmin>99"),
            "xmin <= xmax",
        ),
    ],
)
def test_malformed_dataset_is_rejected(detector, dataset_copy, name, pattern, transform, message):
    rewrite_files(dataset_copy, pattern, transform)
    with pytest.raises(bw.Error, match=message):
        bw.evaluate(detector, dataset_copy / name)


def test_eval_command_compares_models(dataset, expected, tmp_path):
    second_model, plot = shutil.copy(demo.MODEL, tmp_path / "other.onnx"), tmp_path / "pr.png"
    stdout = run_boxwright(
        "eval", demo.MODEL, second_model, dataset / "coco.json", "--plot", plot
    ).stdout
    assert re.search(rf"Boxes mAP\s+({expected.stats[0]:.3f}\s+){{2}}", stdout)
    assert all(name in stdout for name in NAMES) and Image.open(plot).format == "PNG"
    report = json.loads(run_boxwright("eval", demo.MODEL, dataset / "data.yaml", "--json").stdout)
    assert (report["map"], report["map50"]) == pytest.approx(expected.stats[:2], abs=1e-3)


@pytest.mark.parametrize(
    ("model", "file", "iou_type", "task"),
    [
        ("yolov8n-seg_deq", "instances", "segm", "masks"),
        ("yolov8n-pose_deq", "person_keypoints", "keypoints", "keypoints"),
    ],
)
def test_masks_and_keypoints_on_coco(corpus, model, file, iou_type, task):
    detector = bw.load(corpus / f"models/{model}.onnx", conf=0.01)
    path = corpus / f"coco50/{file}_val2017.json"
    content, images = json.loads(path.read_text()), corpus / "coco50/images"
    box_eval, task_eval = evaluate_with_pycocotools(detector, content, images, ("bbox", iou_type))
    result = bw.evaluate(detector, path)
    assert_scores(result.boxes, box_eval)
    assert_scores(getattr(result, task), task_eval)
    assert task_eval.stats[0] > 0.3


@pytest.mark.parametrize(
    ("model", "file", "iou_type", "task"),
    [
        ("yolov8n-seg_deq", "instances", "segm", "masks"),
        ("yolov8n-pose_deq", "person_keypoints", "keypoints", "keypoints"),
    ],
)
def test_masks_and_keypoints_in_yolo_text(corpus, tmp_path, model, file, iou_type, task):
    detector = bw.load(corpus / f"models/{model}.onnx", conf=0.01)
    content = json.loads((corpus / f"coco50/{file}_val2017.json").read_text())
    content = convert_coco_to_yolo(
        content, corpus / "coco50/images", tmp_path, iou_type == "keypoints"
    )
    box_eval, task_eval = evaluate_with_pycocotools(
        detector, content, tmp_path / "images", ("bbox", iou_type)
    )
    result = bw.evaluate(detector, tmp_path)
    assert_scores(result.boxes, box_eval)
    assert_scores(getattr(result, task), task_eval)
    assert task_eval.stats[0] > 0.2


def test_corpus_yolo_directory_matches_pycocotools(corpus):
    model, directory = corpus / "models/yolox_nano.onnx", corpus / "coco64"
    detector = bw.load(model, conf=0.001)
    (coco_eval,) = evaluate_with_pycocotools(
        detector, convert_yolo_to_coco(directory, detector.labels), directory / "images"
    )
    assert_scores(bw.evaluate(model, directory).boxes, coco_eval)
