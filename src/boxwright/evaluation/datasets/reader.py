"""Detects a dataset's format and reads it."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import PathLike
from boxwright.evaluation.datasets.coco import read_coco
from boxwright.evaluation.datasets.dataset import (
    TRAINING_NAMES,
    VALIDATION_NAMES,
    Dataset,
    ImageRecord,
    find_child,
    list_files_recursively,
)
from boxwright.evaluation.datasets.voc import read_voc
from boxwright.evaluation.datasets.yolo import read_yolo
from boxwright.media.sources.file import list_image_files

_YAML_SUFFIXES = (".yaml", ".yml")


def read_dataset(
    source: PathLike,
    split: str | None = None,
    images: PathLike | None = None,
    keypoint_count: int = 0,
) -> Dataset:
    """`source` may also be unlabeled images. `keypoint_count` is the model's, per detection."""
    path, image_directory = (
        Path(source).expanduser(),
        None if images is None else Path(images).expanduser(),
    )
    try:
        if path.is_dir():
            dataset = _read_directory(path, split, image_directory, keypoint_count)
        elif path.suffix.lower() == ".json":
            dataset = read_coco(path, image_directory)
        elif path.suffix.lower() in _YAML_SUFFIXES:
            dataset = read_yolo(path.parent, path, split, keypoint_count)
        else:
            dataset = Dataset(
                [ImageRecord(file) for file in list_image_files(source, "The dataset")]
            )
    except OSError as cause:
        raise Error(f"Cannot read the dataset {source}: {summarize_exception(cause)}.") from cause
    if not dataset.images:
        raise Error(f"{source} contains no images. Pass a COCO file, or a YOLO or VOC directory.")
    return dataset


def _read_directory(
    directory: Path, split: str | None, image_directory: Path | None, keypoint_count: int
) -> Dataset:
    names = [split] if split else VALIDATION_NAMES
    yaml_files = _list_files(directory, _YAML_SUFFIXES)
    if not (yaml_files or find_child(directory, "labels")):
        split_directory = find_child(directory, *names)
        search_directories = [
            parent
            for parent in (find_child(directory, "annotations"), split_directory, directory)
            if parent
        ]
        files = [
            file
            for parent in search_directories
            for file in _list_files(parent, (".json",))
            if _is_coco(file)
        ]
        if files:
            task_files = [
                file for file in files if ("keypoints" in file.name.lower()) == bool(keypoint_count)
            ]
            files = task_files or files
            return _read_coco_split(files, directory, split_directory, split, image_directory)
        if xml_files := list_files_recursively(split_directory or search_directories[0], (".xml",)):
            return read_voc(
                split_directory or directory,
                xml_files,
                None if split_directory else split,
                image_directory,
            )
    yaml_files = [
        file for file in yaml_files if file.stem.lower() in ("data", "dataset")
    ] or yaml_files
    return read_yolo(
        directory,
        _get_single_file(yaml_files, directory) if yaml_files else None,
        split,
        keypoint_count,
    )


def _read_coco_split(
    files: list[Path],
    directory: Path,
    split_directory: Path | None,
    split: str | None,
    image_directory: Path | None,
) -> Dataset:
    names = [split.lower()] if split else VALIDATION_NAMES
    matches = [[file for file in files if name in file.stem.lower()] for name in names]
    matches.append([file for file in files if file.parent == split_directory])
    if split and not any(matches):
        raise Error(f"{directory} has no COCO file for the split {split}. Check --split.")
    file = _get_single_file(next(filter(None, matches), files), directory)
    is_training = not set(re.findall("[a-z]+", file.stem.lower())).isdisjoint(TRAINING_NAMES)
    return replace(read_coco(file, image_directory), is_training_fallback=is_training and not split)


def _list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    files = (file for file in sorted(directory.iterdir()) if not file.name.startswith("."))
    return [file for file in files if file.suffix.lower() in suffixes]


def _is_coco(file: Path) -> bool:
    """False for COCO captions and for unrelated JSON files."""
    with file.open("rb") as stream:
        prefix = stream.read(1 << 16)
    is_dataset = any(key in prefix for key in (b'"images"', b'"annotations"', b'"categories"'))
    return is_dataset and "captions" not in file.name.lower()


def _get_single_file(files: list[Path], directory: Path) -> Path:
    if len(files) > 1:
        raise Error(
            f"{directory} contains {', '.join(file.name for file in files)}. Pass one of them."
        )
    return files[0]
