"""Reads Pascal VOC: one XML file per image."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from boxwright.core.errors import Error
from boxwright.core.files import read_text, read_xml
from boxwright.evaluation.datasets.dataset import (
    TRAINING_NAMES,
    VALIDATION_NAMES,
    Dataset,
    ImageIndex,
    ImageRecord,
    Label,
    contains_training_directory,
    find_child,
    parse_finite_numbers,
)


class _VocObject(NamedTuple):
    name: str
    corners: list[float]
    is_difficult: bool


def _get_text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _parse_objects(root: Element, file: Path) -> list[_VocObject]:
    objects = []
    for element in root.findall("object"):
        texts = [_get_text(element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
        corners, name = (
            parse_finite_numbers(texts, str(file), "a bndbox"),
            _get_text(element, "name"),
        )
        # With 1-based inclusive coordinates, an empty box has xmax = xmin - 1.
        min_extent = min(corners[2] - corners[0], corners[3] - corners[1])
        if not name or min_extent < -1:
            raise Error(
                f"{file} has an object with the name {name!r} and the bndbox {corners}; expected "
                "a name, xmin <= xmax and ymin <= ymax."
            )
        if min_extent <= 0:
            continue
        objects.append(
            _VocObject(name, corners, _get_text(element, "difficult").lower() in ("1", "true"))
        )
    return objects


def _find_split_list(directory: Path, names: Sequence[str]) -> Path | None:
    list_directory = find_child(find_child(directory, "ImageSets") or directory, "Main")
    return list_directory and find_child(list_directory, *(f"{name}.txt" for name in names))


def _filter_by_split(directory: Path, files: list[Path], split: str | None) -> list[Path]:
    split_list = _find_split_list(directory, [split] if split else VALIDATION_NAMES)
    if split_list is None:
        if split:
            raise Error(f"{directory} has no ImageSets/Main/{split}.txt. Check --split.")
        return files
    stems = {line.strip().lower() for line in read_text(split_list, "list").splitlines()} - {""}
    if missing := stems - {file.stem.lower() for file in files}:
        raise Error(f"{split_list} lists {min(missing)}, which has no XML file.")
    return [file for file in files if file.stem.lower() in stems]


def read_voc(
    directory: Path, files: list[Path], split: str | None, image_directory: Path | None
) -> Dataset:
    root = (
        directory.resolve().parent
        if directory.resolve().name.lower() == "annotations"
        else directory
    )
    image_index = ImageIndex([image_directory or find_child(root, "JPEGImages", "images") or root])
    annotations, split_files = [], _filter_by_split(root, files, split)
    for file in split_files:
        content = read_xml(file)
        for element in content.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if content.tag != "annotation":
            raise Error(f"{file} has the root element <{content.tag[:40]}>; expected <annotation>.")
        sides = [_get_text(content, f"size/{side}") or 0 for side in ("width", "height")]
        width, height = map(int, parse_finite_numbers(sides, str(file), "its size"))
        try:  # <filename> goes stale when files are renamed, so try the XML's own stem first.
            path = image_index.find_image(f"{file.stem}.jpg", file)
        except Error:
            path = image_index.find_image(
                _get_text(content, "filename") or f"{file.stem}.jpg", file
            )
        annotations.append(
            (path, _parse_objects(content, file), (width, height) if width and height else None)
        )
    all_objects = [voc_object for _, objects, _ in annotations for voc_object in objects]
    class_ids = {
        name: i
        for i, name in enumerate(sorted({voc_object.name.lower() for voc_object in all_objects}))
    }
    # VOC uses 1-based pixel indices. A zero or a fraction implies 0-based edge coordinates.
    origin = all(
        side != 0 and side % 1 == 0 for voc_object in all_objects for side in voc_object.corners
    )

    def create_label(voc_object: _VocObject) -> Label:
        left, top, right, bottom = voc_object.corners
        box = (left - origin, top - origin, right - left + origin, bottom - top + origin)
        return Label(class_ids[voc_object.name.lower()], box, is_crowd=voc_object.is_difficult)

    images = [
        ImageRecord(path, [*map(create_label, objects)], size, requires_cleaning=True)
        for path, objects, size in annotations
    ]
    is_training_fallback = not split and (
        contains_training_directory(split_files, root)
        or (
            _find_split_list(root, VALIDATION_NAMES) is None
            and _find_split_list(root, TRAINING_NAMES) is not None
        )
    )
    return Dataset(images, tuple(class_ids), files, is_training_fallback)
