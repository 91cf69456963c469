"""Resolves a split of a YOLO dataset to its images."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from boxwright.core.errors import Error
from boxwright.core.files import read_text
from boxwright.evaluation.datasets.dataset import (
    TRAINING_NAMES,
    VALIDATION_NAMES,
    contains_training_directory,
    find_child,
    list_files_recursively,
)
from boxwright.media.images import IMAGE_SUFFIXES

_log = logging.getLogger("boxwright")


def _find_split_directory(directory: Path, split: str | None) -> Path:
    """The layout is images/SPLIT or SPLIT/images."""
    names, image_directory = (
        [split] if split else VALIDATION_NAMES,
        find_child(directory, "images") or directory,
    )
    split_directory = find_child(image_directory, *names) or find_child(directory, *names)
    if split and not split_directory:
        raise Error(f"{directory} has no split named {split}. Check --split.")
    return (
        (find_child(split_directory, "images") or split_directory)
        if split_directory
        else image_directory
    )


def _find_images(entry: str, roots: list[Path], referrer: Path) -> list[Path] | None:
    """`entry` may be a path on another machine, so its trailing components are tried too."""
    parts = Path(entry.strip().replace("\\", "/")).parts
    for start in range(len(parts)):
        for path in (root.joinpath(*parts[start:]) for root in roots):
            if path.is_dir():
                if _has_different_split(parts[:start], path):
                    continue
                return list_files_recursively(path, IMAGE_SUFFIXES)
            if path.is_file() and path.suffix.lower() != ".txt":
                return [path]
            if path.is_file() and path != referrer:
                lines = filter(str.strip, read_text(path, "image list").splitlines())
                return [
                    file
                    for line in lines
                    for file in _require_images(line, [path.parent, *roots], path)
                ]
    return None


def _require_images(entry: str, roots: list[Path], referrer: Path) -> list[Path]:
    if (images := _find_images(entry, roots, referrer)) is None:
        raise Error(f"{referrer} names {entry}, which is not under {roots[-1]}. Correct that path.")
    return images


def _has_different_split(dropped_parts: tuple[str, ...], directory: Path) -> bool:
    """Whether shortening a path removed its split's name, as from valid/images to images."""
    dropped_names = {part.lower() for part in dropped_parts[-1:]}
    dropped_names &= {*VALIDATION_NAMES, *TRAINING_NAMES}
    return not dropped_names <= {part.lower() for part in directory.resolve().parts}


def _get_entries(settings: dict[str, Any], *keys: str) -> list[str]:
    value: Any = next((settings[key] for key in keys if settings.get(key)), [])
    return [str(entry) for entry in (value if isinstance(value, list) else [value])]


def resolve_split(
    directory: Path, yaml: Path | None, settings: dict[str, Any], split: str | None
) -> tuple[list[Path], bool]:
    """Return the images, and whether they include training images for lack of another split."""
    entries = _get_entries(settings, *([split.lower()] if split else VALIDATION_NAMES))
    training_entries = _get_entries(settings, *TRAINING_NAMES)
    roots = [directory / str(settings.get("path") or "").replace("\\", "/"), directory]

    def list_training_images() -> set[Path]:
        images: set[Path] = set()
        for entry in training_entries:
            with suppress(Error):  # The training split need not be on this machine.
                images.update(
                    path.resolve() for path in _require_images(entry, roots, yaml or directory)
                )
        return images

    def includes_training_images(images: list[Path]) -> bool:
        return not list_training_images().isdisjoint(path.resolve() for path in images)

    if yaml is None or not entries:
        images = list_files_recursively(_find_split_directory(directory, split), IMAGE_SUFFIXES)
        return images, not split and (
            contains_training_directory(images, directory) or includes_training_images(images)
        )
    # A subset is often copied with the full dataset's YAML, none of whose splits then exists.
    if not split and training_entries and _find_images(entries[0], roots, yaml) is None:
        flat_directory = find_child(directory, "images") or directory
        if not any(path.is_dir() for path in flat_directory.iterdir()) and not any(
            _find_images(entry, roots, yaml) is not None for entry in training_entries
        ):
            _log.warning(
                "Neither %s nor %s, which %s names, exists. Using the images in %s.",
                *(entries[0], training_entries[0], yaml, flat_directory),
            )
            return list_files_recursively(flat_directory, IMAGE_SUFFIXES), False
    images = []
    for entry in entries:
        images += (entry_images := _require_images(entry, roots, yaml))
        is_exact = any((root / entry.strip().replace("\\", "/")).exists() for root in roots)
        if (
            not is_exact
            and entry not in training_entries
            and includes_training_images(entry_images)
        ):
            raise Error(
                f"{yaml} names {entry}, which does not exist. The closest match, "
                f"{entry_images[0].parent}, contains training images. Correct that path."
            )
    return list(dict.fromkeys(images)), False
