"""Reads COCO JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from boxwright.core import records
from boxwright.core.errors import Error
from boxwright.core.labels import COCO_BY_ID
from boxwright.evaluation.datasets.dataset import (
    Dataset,
    ImageIndex,
    ImageRecord,
    Label,
    find_child,
    parse_finite_numbers,
)


def _normalize_id(value: Any) -> str:
    """7, 7.0 and "7" are the same id."""
    return str(value).strip().removesuffix(".0")


def _get_entries(
    content: dict[str, Any], name: str, path: Path, *fields: str
) -> list[dict[str, Any]]:
    entries = content.get(name)
    if not isinstance(entries, list):
        raise Error(f"{path} has no list of {name}, so is not a COCO dataset.")
    for index, entry in enumerate(entries):
        for field in fields:
            if not isinstance(entry, dict) or entry.get(field) is None:
                raise Error(f"In {path}, entry {index} of {name} has no {field}. Add it.")
    return entries


def _list_image_directories(path: Path) -> list[Path]:
    json_directory, split = path.parent, path.stem.rpartition("_")[2]
    dataset_root = (
        json_directory.resolve().parent
        if "annotation" in json_directory.resolve().name.lower()
        else json_directory
    )
    candidates = [
        find_child(root, name)
        for root in (json_directory, dataset_root)
        for name in (split, "images")
    ]
    candidates = [
        candidate
        for directory in filter(None, candidates)
        for candidate in (find_child(directory, split), directory)
    ]
    return list(
        dict.fromkeys(
            directory for directory in (*candidates, json_directory, dataset_root) if directory
        )
    )


def read_coco(path: Path, image_directory: Path | None) -> Dataset:
    content = records.read_json_object(path, "COCO file")
    categories = _get_entries(content, "categories", path, "id")
    categories.sort(
        key=lambda category: parse_finite_numbers([category["id"]], str(path), "a category's id")
    )
    class_ids = {_normalize_id(category["id"]): index for index, category in enumerate(categories)}
    names = tuple(
        str(category.get("name") or _normalize_id(category["id"])).strip()
        for category in categories
    )
    if len(names) == len(set(COCO_BY_ID)) - 1 and names[-1] == "90":
        names = tuple(COCO_BY_ID[int(name)] for name in names)
    image_index, records_by_id = (
        ImageIndex([image_directory] if image_directory else _list_image_directories(path)),
        dict[str, ImageRecord](),
    )
    for entry in _get_entries(content, "images", path, "id", "file_name"):
        width, height = parse_finite_numbers(
            [entry.get(key) or 0 for key in ("width", "height")], str(path), "a size"
        )
        size = (int(width), int(height)) if width and height else None
        image = ImageRecord(image_index.find_image(str(entry["file_name"]), path), [], size)
        if records_by_id.setdefault(_normalize_id(entry["id"]), image).path != image.path:
            raise Error(f"{path} assigns the id {entry['id']} to two images. Renumber them.")
    for number, entry in enumerate(
        _get_entries(content, "annotations", path, "image_id", "category_id", "bbox")
    ):
        location = f"In {path}, annotation {entry.get('id', number)}"
        for field, known_ids in (("image_id", records_by_id), ("category_id", class_ids)):
            if _normalize_id(entry[field]) not in known_ids:
                raise Error(
                    f"{location} has the {field} {entry[field]}, which is not listed. Add it."
                )
        box, area = parse_finite_numbers(entry["bbox"], location, "bbox"), entry.get("area")
        if len(box) != 4 or min(box[2:]) < 0:
            raise Error(
                f"{location} has the bbox {box}; expected x, y, width >= 0 and height >= 0."
            )
        label = Label(
            class_ids[_normalize_id(entry["category_id"])],
            box,
            None if area in (None, "") else parse_finite_numbers([area], location, "area")[0],
            _normalize_id(entry.get("iscrowd", 0)).lower() in ("1", "true"),
            entry.get("segmentation") or None,
            parse_finite_numbers(entry.get("keypoints") or (), location, "keypoints"),
        )
        records_by_id[_normalize_id(entry["image_id"])].labels.append(label)
    return Dataset(list(records_by_id.values()), names, [path])
