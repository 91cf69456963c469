"""COCO metrics from faster-coco-eval, and the score threshold with the best F1."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.core import formulas
from boxwright.core.detections import Detections
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.geometry import Size
from boxwright.evaluation.datasets.dataset import Label

IOU_TYPES = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints", "rotated_boxes": "segm"}
COCO_MAX_DETECTIONS, _COCO_MAX_POSES = 100, 20
_PERSON_KEYPOINT_COUNT = 17
# OKS is normalized by an object's area. A person covers about this fraction of a box.
_OBJECT_AREA_FRACTION = 0.53
_MATCH_IOU = 0.5 - 1e-9


@dataclass(frozen=True)
class ClassScore:
    name: str
    objects: int
    map: float
    map50: float


@dataclass(frozen=True)
class Score:
    """All from 0 to 1. `precision` is at recalls of 0, 0.01 and so on to 1, and an IoU of 0.5.

    `max_detections` is COCO's maxDets: how many detections count for each image and class.
    """

    map: float
    map50: float
    map75: float
    classes: tuple[ClassScore, ...]
    precision: tuple[float, ...]
    max_detections: int = COCO_MAX_DETECTIONS


@dataclass(frozen=True)
class Threshold:
    """The score threshold that maximizes F1 over all objects, at an IoU of 0.5."""

    conf: float
    f1: float
    precision: float
    recall: float


class CocoEvaluator:
    """Accumulates each image's labels and detections, both with the dataset's class ids."""

    def __init__(self, names: Sequence[str], is_coco: bool = True) -> None:
        self._names, self._keypoint_count, self._is_coco = names, 0, is_coco
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []
        self._results_by_task: dict[str, list[dict[str, Any]]] = {"boxes": []}
        self._matches = [np.empty((0, 2))]

    def add_image(
        self, image_id: int, size: Size, labels: Sequence[Label], detections: Detections
    ) -> None:
        self._images.append({"id": image_id, "width": size[0], "height": size[1]})
        for label in labels:
            self._annotations.append(
                _create_annotation(label, len(self._annotations) + 1, image_id)
            )
        shapes: dict[str, Any] = {
            "boxes": np.hstack(
                [detections.xyxy[:, :2], detections.xyxy[:, 2:] - detections.xyxy[:, :2]]
            ).tolist()
        }
        if detections.masks is not None and all(label.segmentation for label in labels):
            shapes["masks"] = map(detections.masks.rle, range(len(detections)))
        if detections.xywhr is not None and all(label.segmentation for label in labels):
            shapes["rotated_boxes"] = _rasterize_polygons(detections.corners, size)
        if detections.keypoints is not None:
            self._keypoint_count = detections.keypoints.shape[1]
            shapes["keypoints"] = detections.keypoints.reshape(
                len(detections), 3 * self._keypoint_count
            ).tolist()
        for task, task_shapes in shapes.items():
            key = "segmentation" if IOU_TYPES[task] == "segm" else IOU_TYPES[task]
            self._results_by_task.setdefault(task, []).extend(
                {"image_id": image_id, "category_id": class_id, "score": score, key: shape}
                for class_id, score, shape in zip(
                    detections.class_ids.tolist(),
                    detections.scores.tolist(),
                    task_shapes,
                    strict=True,
                )
            )
        self._matches.append(_match_detections(detections, labels))

    def list_tasks(self) -> list[str]:
        """Return the tasks that both the detections and the labels support."""
        keypoint_lengths = {len(entry["keypoints"]) for entry in self._annotations} - {0}
        has_polygons = all(entry["segmentation"] for entry in self._annotations)
        is_supported = {
            "boxes": True,
            "masks": has_polygons,
            "rotated_boxes": has_polygons,
            "keypoints": keypoint_lengths == {3 * self._keypoint_count},
        }
        return [task for task in self._results_by_task if is_supported[task]]

    def compute_score(self, task: str, classes: Sequence[int] | None = None) -> Score:
        from faster_coco_eval import COCO, COCOeval_faster

        empty_keypoints = [0] * 3 * self._keypoint_count
        annotations: list[Any] = [
            entry | {"keypoints": entry["keypoints"] or empty_keypoints}
            for entry in self._annotations
        ]
        class_ids = sorted({entry["category_id"] for entry in annotations if not entry["iscrowd"]})
        class_ids = [class_id for class_id in class_ids if classes is None or class_id in classes]
        content = {
            "images": self._images,
            "categories": [{"id": class_id} for class_id in class_ids],
        }
        keypoint_count, selected_ids = self._keypoint_count, set(class_ids)
        detections = [
            entry for entry in self._results_by_task[task] if entry["category_id"] in selected_ids
        ]
        precision = np.zeros((10, 101, len(class_ids)))
        max_detections = self._compute_max_detections(task, detections)
        if detections:
            sigmas = (
                None
                if keypoint_count in (0, _PERSON_KEYPOINT_COUNT)
                else [1 / keypoint_count] * keypoint_count
            )
            try:
                ground_truth = COCO({**content, "annotations": annotations})
                coco_eval = COCOeval_faster(
                    ground_truth,
                    ground_truth.loadRes(detections),
                    IOU_TYPES[task],
                    kpt_oks_sigmas=sigmas,
                    print_function=lambda *_: None,
                )
                coco_eval.params.areaRng, coco_eval.params.areaRngLbl = (
                    coco_eval.params.areaRng[:1],
                    ["all"],
                )
                coco_eval.params.maxDets = [max_detections]
                coco_eval.evaluate()
                coco_eval.accumulate()
            except Exception as cause:  # A malformed polygon raises errors of many types.
                raise Error(
                    f"The dataset's {task} cannot be scored: {summarize_exception(cause)}."
                ) from cause
            precision = np.array(coco_eval.eval["precision"])[..., 0, 0]
        is_scored = precision[0, 0] >= 0
        if not is_scored.any():
            raise Error(f"The dataset has no labeled {task} for the selected classes.")
        precision, by_class = precision[..., is_scored], precision.mean(1)
        counts = np.bincount(
            [entry["category_id"] for entry in annotations if not entry["iscrowd"]]
        )
        class_scores = (
            ClassScore(
                self._get_class_name(i),
                int(counts[i]),
                float(by_class[:, k].mean()),
                float(by_class[0, k]),
            )
            for k, i in enumerate(class_ids)
            if is_scored[k]
        )
        mean, mean50, mean75 = (float(p.mean()) for p in (precision, precision[0], precision[5]))
        curve = tuple(precision[0].mean(1).tolist())
        return Score(mean, mean50, mean75, tuple(class_scores), curve, max_detections)

    def _compute_max_detections(self, task: str, detections: list[dict[str, Any]]) -> int:
        """Return COCO's cap or, for denser labels, one that truncates no detections."""
        default = _COCO_MAX_POSES if task == "keypoints" else COCO_MAX_DETECTIONS
        object_count = _count_largest_group(
            entry for entry in self._annotations if not entry["iscrowd"]
        )
        if object_count <= (COCO_MAX_DETECTIONS if self._is_coco else default):
            return default
        return max(object_count, _count_largest_group(detections))

    def _get_class_name(self, class_id: int) -> str:
        return self._names[class_id] if class_id < len(self._names) else str(class_id)

    def find_best_threshold(
        self, min_score: float, classes: Sequence[int] | None = None
    ) -> Threshold:
        """`min_score` is the threshold that the accumulated detections were filtered with."""
        matches = np.concatenate(self._matches)
        scores, is_true_positive = matches[np.argsort(-matches[:, 0], kind="stable")].T
        if not len(scores):
            return Threshold(min_score, 0, 0, 0)
        object_count = sum(
            not entry["iscrowd"] and (classes is None or entry["category_id"] in classes)
            for entry in self._annotations
        )
        true_positives, detection_counts, next_scores = (
            is_true_positive.cumsum(),
            np.arange(len(scores)) + 1,
            np.append(scores[1:], min_score),
        )
        # No threshold separates equal scores.
        f1 = 2 * true_positives / (detection_counts + object_count) * (next_scores < scores)
        best_index = f1.argmax()
        metrics = (
            (scores[best_index] + next_scores[best_index]) / 2,
            f1[best_index],
            true_positives[best_index] / detection_counts[best_index],
            true_positives[best_index] / object_count,
        )
        return Threshold(*map(float, metrics))


def _count_largest_group(entries: Iterable[dict[str, Any]]) -> int:
    counts = Counter((entry["image_id"], entry["category_id"]) for entry in entries)
    return max(counts.values(), default=0)


def _rasterize_polygons(corners: np.ndarray, size: Size) -> list[Any]:
    """Return a COCO run-length mask for each polygon of `corners`, float [N, 4, 2]."""
    from faster_coco_eval.core.mask import frPyObjects

    polygons = corners.reshape(-1, 8).tolist()
    return frPyObjects(polygons, size[1], size[0]) if polygons else []


def _create_annotation(label: Label, annotation_id: int, image_id: int) -> dict[str, Any]:
    return {
        "id": annotation_id,
        "image_id": image_id,
        "category_id": label.class_id,
        "bbox": list(label.xywh),
        "area": label.xywh[2] * label.xywh[3] * _OBJECT_AREA_FRACTION
        if label.area is None
        else label.area,
        "iscrowd": int(label.is_crowd),
        "segmentation": label.segmentation,
        "keypoints": list(label.keypoints),
        "num_keypoints": sum(visibility > 0 for visibility in label.keypoints[2::3]),
    }


def convert_labels_to_xyxy(labels: Sequence[Label]) -> np.ndarray:
    boxes = np.reshape([label.xywh for label in labels], (-1, 4))
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _match_detections(detections: Detections, labels: Sequence[Label]) -> np.ndarray:
    """Return [N, 2] rows of (score, is true positive), without unmatched detections in a crowd."""
    detection_boxes, label_boxes = (
        tuple(detections.xyxy.T[..., None]),
        tuple(convert_labels_to_xyxy(labels).T),
    )
    is_crowd = np.array([label.is_crowd for label in labels], bool)
    intersection = formulas.compute_intersection_area(detection_boxes, label_boxes) * (
        detections.class_ids[:, None] == [label.class_id for label in labels]
    )
    ious = intersection / (
        formulas.compute_area(detection_boxes)
        + (formulas.compute_area(label_boxes) - intersection) * ~is_crowd
        + 1e-9
    )
    in_crowd, is_true_positive = (
        (ious[:, is_crowd] > _MATCH_IOU).any(1),
        np.zeros(len(detections), bool),
    )
    ious[:, is_crowd] = 0
    for row in np.flatnonzero((ious > _MATCH_IOU).any(1)):
        if ious[row, column := ious[row].argmax()] > _MATCH_IOU:
            is_true_positive[row], ious[:, column] = True, 0
    return np.column_stack([detections.scores, is_true_positive])[is_true_positive | ~in_crowd]
