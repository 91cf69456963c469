"""Pairs the images of a YOLO dataset with label files, and reports the files that match none."""

from __future__ import annotations

import functools
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from boxwright.core.errors import Error
from boxwright.evaluation.datasets.dataset import find_child, list_files_recursively
from boxwright.media.images import IMAGE_SUFFIXES

_log = logging.getLogger("boxwright")
_LABEL_ROW = re.compile(rb"(?m)^\W*\d[\d.]*(?:[ \t,;\"']+-?[\d.][\d.eE+-]*){4}")


def _normalize_name(name: str) -> str:
    """macOS and other systems store an accented letter as different code points."""
    return unicodedata.normalize("NFC", name).strip().lower()


def _find_label_directory(image_directory: Path) -> Path | None:
    """Return the same path with labels/ in place of its last images/, if that exists."""
    parts = image_directory.absolute().parts
    indices = [index for index, part in enumerate(parts) if part.lower() == "images"]
    if not indices:
        return None
    directory: Path | None = Path(*parts[: indices[-1]])
    for part in ("labels", *parts[indices[-1] + 1 :]):
        directory = directory and find_child(directory, part)
    return directory


class _LabelIndex:
    """The text files beside the images of a directory, and in its label directory."""

    def __init__(self, image_directory: Path) -> None:
        directories = filter(None, (image_directory, _find_label_directory(image_directory)))
        paths = (path.absolute() for directory in directories for path in directory.iterdir())
        self.files = [path for path in paths if path.suffix.lower() == ".txt"]
        self._by_stem = {file.stem: file for file in self.files}
        self._by_normalized_stem = {_normalize_name(file.stem): file for file in self.files}

    def find_label_file(self, image: Path) -> Path | None:
        names = (image.stem, image.name)
        matches = [self._by_stem.get(name) for name in names]
        matches += [self._by_normalized_stem.get(_normalize_name(name)) for name in names]
        return next(filter(None, matches), None)


def match_label_files(images: Sequence[Path]) -> list[Path | None]:
    """Return each image's label file, or None for an image without objects."""
    get_index = functools.cache(_LabelIndex)
    label_files = [get_index(image.parent.absolute()).find_label_file(image) for image in images]
    directories = {image.parent.absolute() for image in images}
    # Above images/val and images/test, for example, there are other splits' labels.
    if len(directories) > 1 and (root := Path(os.path.commonpath([*directories]))).name != "images":
        directories.update([root] if _find_label_directory(root) else [])
    candidates = {file for directory in directories for file in get_index(directory).files}
    for label_directory in filter(None, map(_find_label_directory, directories)):
        candidates.update(list_files_recursively(label_directory, (".txt",)))
    candidates.difference_update(label_files)
    # A list of images may select only part of a directory.
    for directory in directories if candidates else ():
        for image in list_files_recursively(directory, IMAGE_SUFFIXES):
            candidates.discard(get_index(image.parent).find_label_file(image))
    unmatched_files = sorted(filter(_contains_label_rows, candidates))
    if unmatched_files:
        message = (
            f"{len(unmatched_files)} label file(s) match no image, such as {unmatched_files[0]}"
        )
        if None in label_files:
            raise Error(
                f"{message}, and {label_files.count(None)} image(s) have no label file, such as "
                f"{images[label_files.index(None)]}. Give each label file its image's name and "
                "subdirectory, or add an empty label file for each image without objects."
            )
        _log.warning("%s. Their objects are not scored. Restore the missing images.", message)
    return label_files


def _contains_label_rows(file: Path) -> bool:
    """False for class names, lists of images, notes and empty files."""
    if file.name.startswith(".") or not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(_LABEL_ROW.search(stream.read(4096)))
