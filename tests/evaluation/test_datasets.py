"""eval on dense, noisy and incomplete datasets, with an engine that returns known boxes."""

import json
import shutil

import pytest
from PIL import Image

import boxwright as bw
from tests.support import specs
from tests.support.datasets import evaluate_with_pycocotools

SPEC = specs.create_row_spec().with_origin("given", "labels", labels=("person",))
BOX, ROW = (80, 80, 240, 240), "0 0.25 0.25 0.25 0.25\n"


def create_engine(boxes):
    rows = specs.create_row_tensor(
        [(box, 0.9 - index / 2000, 0) for index, box in enumerate(boxes)]
    )
    return lambda tensor: rows


def evaluate_boxes(dataset, boxes=(BOX,), **options):
    return bw.evaluate(SPEC, dataset, engine=create_engine(boxes), **options)


def create_grid(count):
    corners = [(x * 25 + 2, y * 25 + 2) for y in range(25) for x in range(25)]
    return [(x, y, x + 20, y + 20) for x, y in corners[:count]]


def write_files(directory, contents):
    """A content of None is a blank 640x640 image."""
    for name, text in contents.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (640, 640)).save(path) if text is None else path.write_text(text)
    return directory


def format_coco(boxes):
    annotations = [
        {"id": index, "image_id": 1, "category_id": 1, "iscrowd": 0, "area": 400}
        | {"bbox": [left, top, right - left, bottom - top]}
        for index, (left, top, right, bottom) in enumerate(boxes, 1)
    ]
    images, categories = [{"id": 1, "file_name": "a.png"}], [{"id": 1, "name": "person"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def format_voc(boxes):
    objects = (
        f"<object><name>person</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for left, top, right, bottom in boxes
    )
    return f"<annotation>{''.join(objects)}</annotation>"


def format_yolo(boxes):
    rows = (((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1) for x1, y1, x2, y2 in boxes)
    return "".join(f"0 {' '.join(f'{value / 640:.6f}' for value in row)}\n" for row in rows)


FORMATS = {"a.json": format_coco, "Annotations/a.xml": format_voc, "labels/a.txt": format_yolo}


def write_dataset(directory, file_name, boxes):
    return write_files(directory, {"images/a.png": None, file_name: FORMATS[file_name](boxes)})


@pytest.mark.parametrize("file_name", FORMATS)
@pytest.mark.parametrize(("object_count", "max_det"), [(101, None), (400, None), (400, 1000)])
def test_exact_dense_detections_score_one(tmp_path, file_name, object_count, max_det):
    boxes = create_grid(object_count)
    result = evaluate_boxes(write_dataset(tmp_path, file_name, boxes), boxes, max_det=max_det)
    assert result.map == pytest.approx(1)
    assert result.to_dict()["boxes"]["max_detections"] == object_count


def test_false_positives_do_not_displace_dense_matches(tmp_path):
    boxes = create_grid(300)
    result = evaluate_boxes(write_dataset(tmp_path, "a.json", boxes[150:]), boxes)
    assert result.map == pytest.approx(0.5)


def test_max_det_below_the_object_count_is_reported(tmp_path, caplog):
    boxes = create_grid(120)
    evaluate_boxes(write_dataset(tmp_path, "a.json", boxes), boxes, max_det=60)
    assert "max_det is 60, but an image has 120 objects" in caplog.text


def test_sparse_coco_matches_pycocotools(tmp_path):
    boxes = create_grid(140)
    labels = [*boxes[43:], boxes[50], (5, 5, 5, 9), (-30, 600, 20, 700)]
    write_dataset(tmp_path, "a.json", labels)
    detector = bw.load(SPEC, engine=create_engine(boxes))
    (coco_eval,) = evaluate_with_pycocotools(
        detector, json.loads(format_coco(labels)), tmp_path / "images"
    )
    result = bw.evaluate(detector, tmp_path)
    assert (result.map, result.boxes.max_detections) == (pytest.approx(coco_eval.stats[0]), 100)


@pytest.mark.parametrize("file_name", ["Annotations/a.xml", "labels/a.txt"])
def test_duplicate_empty_and_overhanging_labels(tmp_path, file_name):
    boxes = [BOX, (300, 300, 308, 308), (-80, 400, 160, 500), (600, 600, 700, 720)]
    invalid_boxes = [BOX, (400, 10, 400, 50), (-1, -1, -1, -1), (640, 10, 700, 50)]
    result = evaluate_boxes(write_dataset(tmp_path, file_name, boxes + invalid_boxes), boxes)
    assert (result.map, result.best_threshold.f1) == pytest.approx((1, 1))
    assert result.boxes.classes[0].objects == len(boxes)


@pytest.mark.parametrize(
    ("subdirectory", "settings"),
    [
        ("", "train: images\nval: holdout/val"),
        ("", "train: images\nval: holdout/images"),
        ("", "train: images\nval: ../valid/images"),
        ("", "val: valid/images"),
        ("", "train: images"),
        ("train", "train: images/train\nval: images/val"),
        ("train", "nc: 1"),
    ],
)
def test_training_images_do_not_replace_a_missing_split(tmp_path, subdirectory, settings):
    contents = {f"images/{subdirectory}/a.png": None, f"labels/{subdirectory}/a.txt": ROW}
    write_files(tmp_path, contents | {"data.yaml": settings})
    for source in (tmp_path, tmp_path / "data.yaml"):
        with pytest.raises(bw.Error, match=r"Correct that path|no validation split"):
            evaluate_boxes(source)
    if "train" in settings + subdirectory:
        assert evaluate_boxes(tmp_path, split="train").map == pytest.approx(1)


@pytest.mark.parametrize(
    "contents",
    [
        {"annotations/instances_train2017.json": format_coco([BOX])},
        {"Annotations/a.xml": format_voc([BOX]), "ImageSets/Main/train.txt": "a"},
    ],
    ids=["coco", "voc"],
)
def test_only_a_requested_training_split_is_scored(tmp_path, contents):
    write_files(tmp_path, contents | {"images/a.png": None})
    with pytest.raises(bw.Error, match="no validation split"):
        evaluate_boxes(tmp_path)
    with pytest.raises(bw.Error, match="Check --split"):
        evaluate_boxes(tmp_path, split="test")
    assert evaluate_boxes(tmp_path, split="train").map == pytest.approx(1)


@pytest.mark.parametrize("label_name", ["b_0001.txt", "part/b.txt"])
def test_unmatched_label_file_is_reported(tmp_path, caplog, label_name):
    write_files(write_dataset(tmp_path, "labels/a.txt", [BOX]), {f"labels/{label_name}": ROW})
    assert evaluate_boxes(tmp_path).map == pytest.approx(1)
    assert "1 label file(s) match no image" in caplog.text
    shutil.copy(tmp_path / "images/a.png", tmp_path / "images/b.png")
    with pytest.raises(bw.Error, match=r"match no image.*b\.png"):
        evaluate_boxes(tmp_path)


def test_other_text_files_and_unlisted_images_are_not_reported(tmp_path, caplog):
    contents = {f"images/{name}.png": None for name in ("e\u0301", "background", "unlisted")}
    contents |= {"labels/\u00e9.txt": ROW, "labels/unlisted.txt": ROW, "labels/empty.txt": ""}
    contents |= {"labels/classes.txt": "person", "data.yaml": "val: val.txt"}
    write_files(tmp_path, contents | {"val.txt": "images/e\u0301.png\nimages/background.png"})
    assert evaluate_boxes(tmp_path).best_threshold.recall == 1
    assert "match no image" not in caplog.text


@pytest.mark.parametrize("names", ["", "names:", "names: []"])
@pytest.mark.parametrize("source", ["", "data.yaml", "images"])
def test_yaml_without_names(tmp_path, source, names):
    write_dataset(tmp_path, "labels/a.txt", [BOX])
    write_files(tmp_path, {"data.yaml": f"val: images\nnc: 1\n{names}"})
    assert evaluate_boxes(tmp_path / source).map == pytest.approx(1)


def test_class_id_is_validated_against_nc(tmp_path):
    contents = {"images/a.png": None, "labels/a.txt": "1 .5 .5 .1 .1", "data.yaml": "nc: 1"}
    with pytest.raises(bw.Error, match="class 1; expected 0 to 0"):
        evaluate_boxes(write_files(tmp_path, contents))
