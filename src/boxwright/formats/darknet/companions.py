"""Finds a Darknet model's .cfg, .weights and .names files, given either of the first two."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from pathlib import Path

from boxwright.core.errors import Error
from boxwright.core.labels import read_labels
from boxwright.formats.darknet.network import read_network
from boxwright.formats.darknet.weights import count_stored_weights

_log = logging.getLogger("boxwright")
# Training saves NAME_best.weights, NAME_1000.weights and so on for NAME.cfg.
_CHECKPOINT_TAG = re.compile(r"_(best|last|final|ema|\d+)$")
# The subdirectories of a Darknet checkout, by suffix.
_SUBDIRECTORIES = {".cfg": ("cfg",), ".weights": ("weights", "backup")}
_MAX_LISTED_FILES = 8


def find_cfg_and_weights(path: Path) -> tuple[Path, Path]:
    is_cfg = path.suffix.lower() == ".cfg"
    suffix = ".weights" if is_cfg else ".cfg"
    companion = _find_by_name(path, suffix) or _find_by_weight_count(path, suffix)
    return (path, companion) if is_cfg else (companion, path)


def remove_checkpoint_tag(stem: str) -> str:
    return _CHECKPOINT_TAG.sub("", stem)


def _list_files(directory: Path, suffix: str) -> list[Path]:
    with suppress(OSError):
        files = (file for file in directory.iterdir() if file.suffix.lower() == suffix)
        return sorted(filter(Path.is_file, files))
    return []


def _find_by_name(path: Path, suffix: str) -> Path | None:
    directories, parent = [path.parent], path.absolute().parent
    is_in_subdirectory = parent.name in _SUBDIRECTORIES[path.suffix.lower()]
    root = parent.parent if is_in_subdirectory else path.parent
    directories += [root, *(root / name for name in _SUBDIRECTORIES[suffix])]
    stems = [path.stem, remove_checkpoint_tag(path.stem)] if suffix == ".cfg" else [path.stem]
    for directory in dict.fromkeys(directories):
        files = {file.stem: file for file in _list_files(directory, suffix)}
        for stem in filter(files.__contains__, stems):
            return files[stem]
    return None


def _count_weights(path: Path) -> float:
    is_cfg = path.suffix.lower() == ".cfg"
    return read_network(path).weight_count if is_cfg else count_stored_weights(path)


def _find_by_weight_count(path: Path, suffix: str) -> Path:
    weight_count, files, matches = _count_weights(path), _list_files(path.parent, suffix), []
    for file in files:
        with suppress(Error):  # Such as a setup.cfg.
            matches += [file] * (_count_weights(file) == weight_count)
    if len(matches) == 1:
        return matches[0]
    expected_name = path.with_suffix(suffix).name
    names = ", ".join(file.name for file in (matches or files)[:_MAX_LISTED_FILES])
    if matches:
        remedy = "Name one of them." if suffix == ".weights" else f"Copy one to {expected_name}."
        raise Error(f"{path} matches {len(matches)} {suffix} files: {names}. {remedy}")
    mismatch = f", and its {int(weight_count):,} weights match none of: {names}" * bool(files)
    raise Error(
        f"{path} is half of a Darknet model, but {expected_name} is missing{mismatch}. Put the "
        "model's .cfg and .weights in one directory, with the same stem."
    )


def list_names_files(cfg_path: Path, weights_path: Path) -> list[Path]:
    """Return the .names file with the model's stem or, failing that, all in its directories."""
    directories = dict.fromkeys((weights_path.parent, cfg_path.parent))
    files = [file for directory in directories for file in _list_files(directory, ".names")]
    named_files = [file for file in files if file.stem in (cfg_path.stem, weights_path.stem)]
    return named_files[:1] or files


def read_class_names(files: list[Path], class_count: int) -> tuple[str, ...]:
    """Return the only label list in `files` that has `class_count` entries, or ()."""
    label_lists = set()
    for file in files:
        with suppress(Error):
            if len(labels := read_labels(file)) == class_count:
                label_lists.add(labels)
    if files and len(label_lists) != 1:
        _log.warning(
            "%d of %s list %d class names; expected 1, so none is used. Pass --labels.",
            len(label_lists),
            ", ".join(file.name for file in files[:_MAX_LISTED_FILES]),
            class_count,
        )
    return label_lists.pop() if len(label_lists) == 1 else ()
