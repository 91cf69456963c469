"""One small dataset in each format, and reference evaluation with pycocotools."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxwright import demo

MARKS = json.loads(demo.IMAGE.with_suffix(".json").read_text())
NAMES = sorted(mark["label"] for mark in MARKS)


def write_datasets(directory, image_count=8):
    """Write crops of the demo image. Labels are jittered and some omitted, so mAP is below 1."""
    rng, plate = np.random.default_rng(0), Image.open(demo.IMAGE)
    for name in ("images", "labels", "Annotations"):
        (directory / name).mkdir(parents=True)
    images, annotations = [], []
    for index in range(image_count):
        left, top = rng.integers(0, 6, 2).tolist()
        crop = plate.crop((left, top, plate.width - top, plate.height))
        crop.save(directory / f"images/p{index}.png")
        width, height = crop.size
        images.append({"id": index, "file_name": f"p{index}.png", "width": width, "height": height})
        rows, objects = [], []
        for mark in (mark for mark in MARKS if rng.random() < 0.85):
            corners = np.subtract(mark["box"], (left, top) * 2) + rng.integers(-5, 6, 4)
            x1, y1, x2, y2 = corners.clip(0, (width, height) * 2).astype(int).tolist()
            class_id, w, h = NAMES.index(mark["label"]), x2 - x1, y2 - y1
            annotations.append(
                {"id": len(annotations) + 1, "image_id": index, "category_id": 10 + 3 * class_id}
                | {"bbox": [x1, y1, w, h], "area": w * h, "iscrowd": 0}
            )
            coordinates = ((x1 + w / 2) / width, (y1 + h / 2) / height, w / width, h / height)
            rows.append(" ".join([str(class_id), *(f"{value:.7f}" for value in coordinates)]))
            objects.append(
                f"<object><name>{mark['label']}</name><bndbox><xmin>{x1 + 1}</xmin>"
                f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            )
        (directory / f"labels/p{index}.txt").write_text("\n".join(rows) + "\n")
        (directory / f"Annotations/p{index}.xml").write_text(
            f"<annotation><filename>p{index}.png</filename><size><width>{width}</width>"
            f"<height>{height}</height></size>\n" + "\n".join(objects) + "</annotation>\n"
        )
    categories = [{"id": 10 + 3 * index, "name": name} for index, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "coco.json").write_text(json.dumps(content, indent=1))
    (directory / "data.yaml").write_text(f"val: images\nnames: {json.dumps(NAMES)}\n")
    return directory


def convert_yolo_to_coco(directory, names):
    images, annotations = [], []
    for index, path in enumerate(sorted(directory.glob("images/*"))):
        width, height = Image.open(path).size
        images.append({"id": index, "file_name": path.name, "width": width, "height": height})
        file = directory / f"labels/{path.stem}.txt"
        for row in np.loadtxt(file, ndmin=2) if file.exists() and file.stat().st_size else ():
            x, y, w, h = row[1:5] * (width, height, width, height)
            annotations.append(
                {"id": len(annotations) + 1, "image_id": index, "category_id": int(row[0])}
                | {"bbox": [x - w / 2, y - h / 2, w, h], "area": w * h, "iscrowd": 0}
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    return {"images": images, "annotations": annotations, "categories": categories}


def convert_coco_to_yolo(content, image_directory, directory, with_keypoints, image_count=16):
    """Write the first images' labels as YOLO text, and return the equivalent COCO content."""
    for name in ("images", "labels"):
        (directory / name).mkdir()
    class_ids, annotations = (
        {category["id"]: index for index, category in enumerate(content["categories"])},
        [],
    )
    for image in content["images"][:image_count]:
        path, rows = (
            Path(shutil.copy(image_directory / image["file_name"], directory / "images")),
            [],
        )
        size = (image["width"], image["height"])
        for annotation in content["annotations"]:
            if annotation["image_id"] != image["id"] or annotation["iscrowd"]:
                continue
            if with_keypoints:
                x, y, w, h = annotation["bbox"]
                coordinates = [*np.divide((x + w / 2, y + h / 2, w, h), size * 2)]
                coordinates += [
                    *(np.reshape(annotation["keypoints"], (-1, 3)) / (*size, 1)).ravel()
                ]
                # A person covers about this fraction of a box.
                annotation = annotation | {"area": w * h * 0.53}
            else:
                polygon = np.reshape(annotation["segmentation"][0], (-1, 2))
                coordinates, box = (polygon / size).ravel(), [*polygon.min(0), *np.ptp(polygon, 0)]
                annotation = annotation | {
                    "segmentation": annotation["segmentation"][:1],
                    "bbox": box,
                }
            rows.append(" ".join(map(str, [class_ids[annotation["category_id"]], *coordinates])))
            annotations.append(annotation)
        (directory / f"labels/{path.stem}.txt").write_text("\n".join(rows))
    names = [category["name"] for category in content["categories"]]
    (directory / "data.yaml").write_text(f"val: images\nnames: {json.dumps(names)}\n")
    return content | {"images": content["images"][:image_count], "annotations": annotations}


def evaluate_with_pycocotools(detector, content, image_directory, iou_types=("bbox",)):
    """Return a summarized COCOeval for each of `iou_types`."""
    from pycocotools.mask import encode

    category_ids = {category["name"]: category["id"] for category in content["categories"]}
    results, coco_evals = {iou_type: [] for iou_type in iou_types}, []
    for image in content["images"]:
        detections = detector(image_directory / image["file_name"])
        for index, ((x1, y1, x2, y2), score, _, label) in enumerate(detections):
            entry = {
                "image_id": image["id"],
                "category_id": category_ids[label],
                "score": float(score),
            }
            results["bbox"].append(entry | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
            if "segm" in iou_types:
                mask = np.asfortranarray(detections.masks[index], np.uint8)
                results["segm"].append(entry | {"segmentation": encode(mask)})
            if "keypoints" in iou_types:
                points = detections.keypoints[index].ravel().tolist()
                results["keypoints"].append(entry | {"keypoints": points})
    with contextlib.redirect_stdout(io.StringIO()):
        for iou_type in iou_types:
            ground_truth = COCO()
            ground_truth.dataset = {"info": {}} | json.loads(json.dumps(content))
            ground_truth.createIndex()
            coco_evals.append(
                coco_eval := COCOeval(
                    ground_truth, ground_truth.loadRes(results[iou_type]), iou_type
                )
            )
            coco_eval.evaluate(), coco_eval.accumulate(), coco_eval.summarize()
    return coco_evals
