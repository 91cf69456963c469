"""bw.evaluate: a detector's accuracy and throughput on a dataset."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.core.detections import Detections
from boxwright.core.errors import Error
from boxwright.core.files import PathLike
from boxwright.core.geometry import Size
from boxwright.core.options import create_postprocess_options
from boxwright.core.spec import Spec
from boxwright.evaluation.class_mapping import map_class_ids
from boxwright.evaluation.datasets.dataset import Dataset
from boxwright.evaluation.datasets.reader import read_dataset
from boxwright.evaluation.metrics import COCO_MAX_DETECTIONS, CocoEvaluator, Score, Threshold
from boxwright.inference.detector import Detector
from boxwright.loading.load import load
from boxwright.loading.model import ModelOverrides, describe
from boxwright.loading.resolve import is_classic
from boxwright.media.images import read_aspect_ratio
from boxwright.streaming.stream import stream

_log = logging.getLogger("boxwright")
EVALUATION_CONF = 0.001
_DETECTIONS_PER_OBJECT = 3  # The ratio of the default max_det to COCO's maxDets.


@dataclass(frozen=True)
class Evaluation:
    """A Score other than `boxes` is None unless both the model and the dataset support it."""

    model: str
    pictures: int
    pictures_per_second: float
    conf: float
    best_threshold: Threshold
    boxes: Score
    masks: Score | None = None
    keypoints: Score | None = None
    rotated_boxes: Score | None = None

    @property
    def map(self) -> float:
        return self.boxes.map

    @property
    def map50(self) -> float:
        return self.boxes.map50

    def to_dict(self) -> dict[str, Any]:
        return {"map": self.map, "map50": self.map50, **dataclasses.asdict(self)}


def evaluate(
    model: Any,
    dataset: PathLike | Dataset,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure COCO mAP. `options` are those of `load`.

    `conf` defaults to 0.001, and `max_det` to a value that fits the dataset's densest image.

    Args:
        model: Anything that `load` takes, or a Detector, which keeps its own thresholds.
        dataset: COCO JSON, a YOLO directory or its YAML, or a Pascal VOC directory.
        split: The dataset split. The default is the validation split.
        images: The image directory, if it is not next to the COCO or VOC labels.
        progress: Called with the number of processed images and the total.
    """
    if isinstance(model, Detector) and options:
        raise Error(
            f"model is a Detector, whose options are fixed. Pass {min(options)} to load instead."
        )
    spec = model.spec if isinstance(model, Detector) else _describe_network(model, options)
    if not isinstance(dataset, Dataset):
        keypoints = getattr(spec, "keypoints", None)
        dataset = _read_labeled_split(dataset, split, images, keypoints.count if keypoints else 0)
    if isinstance(model, Detector):
        detector = model
    else:
        options |= _get_default_options(model, spec, dataset, options) if spec else {}
        detector = load(model, **options)
    spec = detector.spec
    class_id_map, timestamps = map_class_ids(spec, dataset), []
    requested_classes = create_postprocess_options(spec, classes=options.get("classes")).classes
    classes = (
        None if requested_classes is None else class_id_map[sorted(requested_classes)].tolist()
    )
    is_coco = not any(image.requires_cleaning for image in dataset.images)
    evaluator, min_score = CocoEvaluator(dataset.names or spec.labels, is_coco), 1.0
    dropped_label_count = max_detection_count = 0
    # A backend is faster while its input shape stays the same.
    images_by_aspect = sorted(
        enumerate(dataset.images, 1), key=lambda item: read_aspect_ratio(item[1].path)
    )
    results = detect_dataset(detector, Dataset([image for _, image in images_by_aspect]))
    for (image_id, image), (size, detections) in zip(images_by_aspect, results, strict=True):
        detections.class_ids = np.append(class_id_map, -1).take(detections.class_ids, mode="clip")
        labels = image.get_pixel_labels(size)
        evaluator.add_image(image_id, size, labels, detections[detections.class_ids >= 0])
        dropped_label_count += len(image.labels) - len(labels)
        max_detection_count = max(max_detection_count, len(detections))
        min_score = detections.scores.min(initial=min_score)
        timestamps.append(time.perf_counter())
        if progress:
            progress(len(timestamps), len(dataset.images))
    if dropped_label_count:
        _log.info("Dropped %d duplicate or empty labels.", dropped_label_count)
    max_det = options.get("max_det") or spec.selection.max_det
    if max_detection_count == max_det < (object_count := dataset.count_max_objects(False)):
        _log.warning(
            "max_det is %d, but an image has %d objects, which lowers mAP. Load or fuse the model "
            "with a larger max_det.",
            *(max_det, object_count),
        )
    conf = min(options.get("conf") or 0, float(min_score))
    # The first image is excluded, since it includes compilation.
    throughput = (len(timestamps) - 1) / (timestamps[-1] - timestamps[0] or 1)
    scores = {task: evaluator.compute_score(task, classes) for task in evaluator.list_tasks()}
    name = str(model) if isinstance(model, str | os.PathLike) else spec.family
    return Evaluation(
        name,
        len(timestamps),
        throughput,
        conf,
        evaluator.find_best_threshold(conf, classes),
        **scores,
    )


def _describe_network(model: Any, options: dict[str, Any]) -> Spec | None:
    overrides: Any = {
        name: options[name] for name in ModelOverrides.__annotations__ if name in options
    }
    return None if is_classic(model) else describe(model, **overrides)


def _read_labeled_split(
    source: PathLike, split: str | None, images: PathLike | None, keypoint_count: int
) -> Dataset:
    dataset = read_dataset(source, split, images, keypoint_count)
    if not dataset.is_labeled:
        raise Error(f"{source} has images but no labels. A YOLO dataset keeps them in labels/.")
    if dataset.is_training_fallback:
        raise Error(
            f"{source} has a training split but no validation split. Add one, or pass "
            "--split train to score the training images."
        )
    return dataset


def _get_default_options(
    model: Any, spec: Spec, dataset: Dataset, options: dict[str, Any]
) -> dict[str, Any]:
    """Return `conf` and `max_det`, where `options` lacks them, as far as the model allows."""
    fusion, defaults = spec.fusion, dict[str, Any]()
    if options.get("conf") is None:
        defaults["conf"] = EVALUATION_CONF
        if fusion and "conf" not in fusion.threshold_inputs:
            defaults["conf"] = conf = fusion.selection.conf
            if conf > EVALUATION_CONF:
                _log.warning("%s has conf=%g baked in, which lowers its mAP.", model, conf)
    if options.get("max_det") is None and (fusion is None or fusion.nms == "none"):
        object_count, max_det = dataset.count_max_objects(per_class=False), spec.selection.max_det
        if (
            object_count > max_det
            or dataset.count_max_objects(per_class=True) > COCO_MAX_DETECTIONS
        ):
            defaults["max_det"] = max(max_det, _DETECTIONS_PER_OBJECT * object_count)
    return defaults


def detect_dataset(detector: Detector, dataset: Dataset) -> Iterator[tuple[Size, Detections]]:
    """Yield results in dataset order. Only the first page of a multi-page file is used."""
    for result in stream(detector, [image.path for image in dataset.images]):
        if result.index == 0:
            yield result.frame.size, result.detections
