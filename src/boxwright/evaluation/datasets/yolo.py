"""Reads YOLO datasets: images/ and labels/, with or without a YAML."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.files import read_text
from boxwright.core.labels import NAME_KEYS, parse_yaml_or_json, read_labels
from boxwright.evaluation.datasets.dataset import (
    VALIDATION_NAMES,
    Dataset,
    ImageRecord,
    Label,
    find_child,
    parse_finite_numbers,
)
from boxwright.evaluation.datasets.yolo_label_files import match_label_files
from boxwright.evaluation.datasets.yolo_splits import resolve_split

_NAME_FILES = (
    *("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels"),
    *("data.yaml", "dataset.yaml", "names.yaml"),
)
_MAX_COORDINATE = 2  # A normalized box may extend past the image. Larger values are pixels.


def _read_settings(path: Path | None) -> dict[str, Any]:
    content = (
        parse_yaml_or_json(read_text(path, "dataset file"), ".yaml", str(path)) if path else {}
    )
    if not isinstance(content, dict):
        raise Error(f"{path} is not a mapping; expected dataset settings such as val and names.")
    return {str(key).strip().lower(): value for key, value in content.items()}


def _parse_label(
    line: str, location: str, keypoint_shapes: tuple[int, ...], class_count: int
) -> Label:
    """`keypoint_shapes` is the keypoint count, then each accepted number of values per point."""
    # A comma is a decimal separator if the line has another delimiter.
    tokens = re.split(
        r"[\s;]+" if re.search(r"\d[\s;]+[-\d.,]", line) else r"\s*,\s*", line.strip(",; ")
    )
    class_id, *values = parse_finite_numbers(
        [token.strip(",\"'") for token in tokens], location, "a label"
    )
    if class_id % 1 or not 0 <= class_id < class_count:
        raise Error(f"{location} has the class {class_id:g}; expected 0 to {class_count - 1}.")
    keypoint_dims = next(
        (dims for dims in keypoint_shapes[1:] if len(values) == 4 + dims * keypoint_shapes[0]), None
    )
    is_polygon = not keypoint_dims and len(values) >= 6 and len(values) % 2 == 0
    has_keypoints = len(values) > 6 and (len(values) - 4) % 3 == 0
    if not (keypoint_dims or is_polygon or has_keypoints or len(values) in (4, 5)):
        raise Error(
            f"{location} has {len(tokens)} numbers; expected a class and then a box, a polygon, "
            "or a box with keypoints."
        )
    if max(map(abs, values if is_polygon else values[:4])) > _MAX_COORDINATE or (
        min(values[2:4]) < 0 and not is_polygon
    ):
        raise Error(
            f"{location} has {line[:60]}; expected coordinates from 0 to 1. Normalize them if "
            "they are pixels."
        )
    if is_polygon:
        (left, right), (top, bottom) = ((min(values[i::2]), max(values[i::2])) for i in (0, 1))
        return Label(int(class_id), (left, top, right - left, bottom - top), segmentation=[values])
    x, y, width, height = values[:4]
    keypoints = np.reshape(values[4:] if keypoint_dims else (), (-1, keypoint_dims or 3))
    if keypoint_dims == 2:  # An unlabeled keypoint is at (0, 0).
        keypoints = np.column_stack([keypoints, 2 * keypoints.any(1)])
    box = (x - width / 2, y - height / 2, width, height)
    return Label(int(class_id), box, keypoints=keypoints.ravel().tolist())


def _find_names_file(directory: Path) -> Path | None:
    """`directory` may be a subdirectory of a dataset, such as images/val or valid/images."""
    search_directories = [
        directory := directory.resolve(),
        find_child(directory, "labels") or directory,
    ]
    while directory.name.lower() in ("images", "train", "train2017", *VALIDATION_NAMES):
        search_directories.append(directory := directory.parent)
    files = (find_child(parent, name) for parent in search_directories for name in _NAME_FILES)
    return next((file for file in files if file and _contains_names(file)), None)


def _contains_names(file: Path) -> bool:
    """Whether `file` is anything but a dataset's YAML without names."""
    if file.suffix.lower() != ".yaml":
        return True
    content = parse_yaml_or_json(read_text(file, "dataset file"), ".yaml", str(file))
    settings = _read_settings(file) if isinstance(content, dict) else {}
    is_dataset_yaml = not settings.keys().isdisjoint(("nc", "path", "train", "val"))
    return not is_dataset_yaml or any(settings.get(key) for key in NAME_KEYS)


def _get_class_count(settings: dict[str, Any], yaml: Path | None) -> int:
    """Return `nc`, or the limit for a dataset that states no class count."""
    if not settings.get("nc"):
        return 65_536
    (class_count,) = parse_finite_numbers([settings["nc"]], str(yaml), "nc")
    if class_count < 1 or class_count % 1:
        raise Error(f"{yaml} has nc: {settings['nc']}; expected a positive integer.")
    return int(class_count)


def read_yolo(
    directory: Path, yaml: Path | None, split: str | None, keypoint_count: int
) -> Dataset:
    """`keypoint_count` is the model's. Without kpt_shape, it tells keypoints from polygons."""
    settings = _read_settings(yaml)
    paths, is_training_fallback = resolve_split(directory, yaml, settings, split)
    names_file = yaml if settings.get("names") else _find_names_file(directory)
    names = read_labels(names_file) if names_file else ()
    class_count = len(names) or _get_class_count(settings, yaml)
    keypoint_shapes: tuple[int, ...] = (keypoint_count, 3, 2) if keypoint_count else ()
    if "kpt_shape" in settings:
        keypoint_shapes = tuple(
            map(int, parse_finite_numbers(settings["kpt_shape"], str(yaml), "kpt_shape"))
        )
    images, files = [], [file for file in (yaml, names_file) if file]
    for path, file in zip(paths, match_label_files(paths), strict=True):
        lines = read_text(file, "label file").splitlines() if file else []
        labels = [
            _parse_label(text, f"Line {line_number} of {file}", keypoint_shapes, class_count)
            for line_number, line in enumerate(lines, 1)
            if (text := line.partition("#")[0].strip())
        ]
        images.append(ImageRecord(path, labels, is_normalized=True, requires_cleaning=True))
        files += [file] if file else []
    return Dataset(images, names, files, is_training_fallback)
