"""The format-independent dataset types, and the lookup of a dataset's files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.geometry import Size
from boxwright.media.images import IMAGE_SUFFIXES

VALIDATION_NAMES = ("val", "valid", "validation", "val2017", "val2014", "test")
TRAINING_NAMES = ("train", "training", "trainval", "train2017", "train2014")
_MIN_BOX_SIDE = 0.01  # In pixels. Rounding can leave less than this of a box outside the image.


@dataclass(frozen=True)
class Label:
    """One COCO annotation. `class_id` indexes the dataset's names. A crowd is not scored."""

    class_id: int
    xywh: Sequence[float]
    area: float | None = None
    is_crowd: bool = False
    segmentation: Any = None
    keypoints: Sequence[float] = ()

    def scale_to_pixels(self, size: Size) -> Label:
        polygons = [
            (np.reshape(polygon, (-1, 2)) * size).ravel().tolist()
            for polygon in self.segmentation or ()
        ]
        points = (np.reshape(self.keypoints, (-1, 3)) * (*size, 1)).ravel().tolist()
        xywh = np.multiply(self.xywh, size * 2).tolist()
        return replace(self, xywh=xywh, segmentation=polygons or None, keypoints=points)


@dataclass(frozen=True)
class ImageRecord:
    """`size` is the one that the labels declare. `is_normalized` coordinates are from 0 to 1.

    `requires_cleaning` is False for COCO JSON, whose labels are scored verbatim as in pycocotools.
    """

    path: Path
    labels: list[Label] = field(default_factory=list)
    size: Size | None = None
    is_normalized: bool = False
    requires_cleaning: bool = False

    def get_pixel_labels(self, size: Size) -> list[Label]:
        """Return the labels in pixels. `size` is the decoded image's (width, height)."""
        if self.size not in (None, size):
            assert self.size is not None
            cause = "was resized, or is another image"
            cause = "has an EXIF rotation that they ignore" if self.size == size[::-1] else cause
            raise Error(
                f"{self.path} is {size[0]}x{size[1]}, but its labels are for "
                f"{self.size[0]}x{self.size[1]}. It {cause}. Correct the image or the labels."
            )
        labels = (
            [label.scale_to_pixels(size) for label in self.labels]
            if self.is_normalized
            else self.labels
        )
        return _clean_labels(labels, size) if self.requires_cleaning else labels


def _clean_labels(labels: Sequence[Label], size: Size) -> list[Label]:
    """Clip boxes to the image, as detections are, and drop empty boxes and duplicates."""
    unique_labels: dict[tuple[Any, ...], Label] = {}
    for label in labels:
        x, y, width, height = label.xywh
        left, top = max(x, 0), max(y, 0)
        box = (left, top, min(x + width, size[0]) - left, min(y + height, size[1]) - top)
        if min(box[2:]) >= _MIN_BOX_SIDE:
            polygon = label.segmentation[0] if label.segmentation else ()
            values = (round(value, 2) for value in (*label.xywh, *polygon, *label.keypoints))
            key = (label.class_id, label.is_crowd, *values)
            unique_labels.setdefault(key, replace(label, xywh=box))
    return list(unique_labels.values())


@dataclass(frozen=True)
class Dataset:
    """`names` may be empty, where classes are only numbered. `files` hold labels or settings.

    With `is_training_fallback`, no split was requested and training images were all there was.
    """

    images: list[ImageRecord]
    names: tuple[str, ...] = ()
    files: Sequence[Path] = ()
    is_training_fallback: bool = False

    @property
    def is_labeled(self) -> bool:
        return any(image.labels for image in self.images)

    def count_max_objects(self, per_class: bool) -> int:
        """Return the most objects in one image, or with `per_class` of one class in one image."""
        counts = Counter(
            (index, label.class_id if per_class else None)
            for index, image in enumerate(self.images)
            for label in image.labels
            if not label.is_crowd
        )
        return max(counts.values(), default=0)

    @property
    def class_count(self) -> int:
        ids = (label.class_id for image in self.images for label in image.labels)
        return len(self.names) or max(ids, default=-1) + 1


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the first of `names` that exists in `directory`, ignoring case."""
    children = (
        {path.name.lower(): path for path in directory.iterdir()} if directory.is_dir() else {}
    )
    return next((children[name.lower()] for name in names if name.lower() in children), None)


def contains_training_directory(files: Iterable[Path], root: Path) -> bool:
    """Whether any of `files` is in a training directory below `root`."""
    directories = {file.parent for file in files}
    parts = (part for path in directories for part in Path(os.path.relpath(path, root)).parts)
    return any(part.lower() in TRAINING_NAMES for part in parts)


def list_files_recursively(directory: Path, suffixes: Iterable[str]) -> list[Path]:
    """Skips hidden files, and the metadata copies that macOS adds to an archive."""
    paths, suffix_tuple, visited = [], tuple(suffixes), set()
    for root, directories, names in os.walk(directory, followlinks=True):
        is_new = (real_path := Path(root).resolve()) not in visited
        visited.add(real_path)
        directories[:] = [
            name for name in directories if is_new and not name.startswith((".", "__MACOSX"))
        ]
        paths += [
            Path(root, name)
            for name in names
            if is_new and name[0] != "." and name.lower().endswith(suffix_tuple)
        ]
    return sorted(paths)


class ImageIndex:
    """Finds images that labels reference by another machine's path, or with another extension."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories, self._by_stem = list(directories), dict[Path, dict[str, list[Path]]]()

    def find_image(self, name: str, label_path: Path) -> Path:
        path = Path(name.strip().replace("\\", "/"))
        for directory in self._directories:
            if os.path.isfile(directory / path):  # noqa: PTH113 - Path raises on a name too long.
                return directory / path
        for directory in self._directories:
            if directory not in self._by_stem:
                index = self._by_stem[directory] = {}
                for file in list_files_recursively(directory, IMAGE_SUFFIXES):
                    index.setdefault(file.stem.lower(), []).append(file)
            stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
            matches = self._by_stem[directory].get(stem.lower(), [])
            matches = [
                file for file in matches if file.name.lower() == path.name.lower()
            ] or matches
            if len(matches) > 1:
                raise Error(
                    f"{label_path} names {name}, which could be {matches[0]} or {matches[1]}. Pass "
                    "--images."
                )
            if matches:
                return matches[0]
        raise Error(
            f"{label_path} names {name}, which is not under {self._directories[-1]}. Pass the "
            "image directory as --images."
        )


def parse_finite_numbers(values: Any, location: str, field_name: str) -> list[float]:
    """Accepts numbers stored as strings, also with a decimal comma."""
    try:
        numbers = [
            float(value.replace(",", ".") if isinstance(value, str) else value) for value in values
        ]
    except (TypeError, ValueError):
        numbers = [np.nan]
    if not all(abs(number) < 1e15 for number in numbers):
        raise Error(f"{location} has {str(values)[:80]} for {field_name}; expected finite numbers.")
    return numbers


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return up to `max_count` evenly spaced items."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
