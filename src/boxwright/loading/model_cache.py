"""Caches what is derived from a model, under the digest of its content."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.core.errors import Error, summarize_exception
from boxwright.core.protocols import SerializedModel
from boxwright.formats.registry import identify_model
from boxwright.runtime import cache

MAX_CACHE_BYTES = 4_000_000_000
_ALIGNMENT = 64
_SOURCES = tuple(
    f"{package}/**/*.py"
    for package in "core runtime graph formats analysis passes fusion loading".split()
)


class ModelCache:
    """`list_files` returns all of the model's files. It is called only on a cache miss."""

    def __init__(self, path: Path, list_files: Callable[[], Sequence[Path]]) -> None:
        try:
            self.digest = cache.hash_files([path])
            self._root = cache.get_directory(
                "models", f"{cache.hash_sources(*_SOURCES)}-{self.digest}"
            )
            # Copies of one file may have different companions, so those are not cached.
            companions = identify_model(path).format.list_companions(path)
            companions_entry = self._join_path(self._root, "companions")
            cached = cache.read_entry(companions_entry)
            names = (
                json.loads(cached)
                if cached
                else self._list_companions(
                    path, [path] if companions else list_files(), companions_entry
                )
            )
            # An IR's weights are named after it, whatever it is called by now.
            files = companions or [
                path.with_suffix(name) if name == ".bin" else path.parent / name for name in names
            ]
            self._companions = cache.hash_files(file for file in files if file.is_file())
        except OSError as cause:
            raise Error(f"Cannot read the model {path}: {summarize_exception(cause)}.") from cause
        if self._root is not None:
            with suppress(OSError):
                os.utime(self._root)

    def _list_companions(self, path: Path, files: Sequence[Path], entry: Path | None) -> list[str]:
        weights = path.with_suffix(".bin") if path.suffix.lower() == ".xml" else None
        names = [".bin" if f == weights else os.path.relpath(f, path.parent) for f in files[1:]]
        cache.write_entry(entry, json.dumps(names).encode())
        if self._root is not None:
            _prune(self._root)
        return names

    @staticmethod
    def _join_path(directory: Path | None, name: str) -> Path | None:
        return None if directory is None else directory / name

    def get_entry(self, *key: Any) -> Path | None:
        """Return the path of the entry for `key`, whose repr must be stable."""
        name = hashlib.sha256(repr((self._companions, key)).encode()).hexdigest()[:24]
        return self._join_path(self._root, name)


def write_model_entry(
    entry: Path | None, model: SerializedModel, metadata: Any
) -> tuple[SerializedModel, Any]:
    """Return what `read_model_entry` will. The header is last, to keep the weights aligned."""
    arrays = {name: (item.dtype.str, item.shape) for name, item in model.external_weights.items()}
    parts: list[Any] = [
        item.reshape(-1).view(np.uint8).data for item in model.external_weights.values()
    ]
    parts += [model.content, model.weights or b""]
    header = json.dumps([[len(part) for part in parts], arrays, model.is_ir, metadata]).encode()
    padded = (item for part in parts for item in (part, bytes(-len(part) % _ALIGNMENT)))
    cache.write_entry(entry, *padded, header, len(header).to_bytes(8, "little"))
    return model, json.loads(header)[-1]


def read_model_entry(entry: Path | None) -> tuple[SerializedModel, Any] | None:
    if (stored := cache.read_array(entry)) is None:
        return None
    header = stored[-8 - int.from_bytes(stored[-8:].tobytes(), "little") : -8]
    lengths, arrays, is_ir, metadata = json.loads(header.tobytes())
    starts = itertools.accumulate((n + -n % _ALIGNMENT for n in lengths), initial=0)
    *values, content, weights = (stored[a : a + n] for a, n in zip(starts, lengths, strict=False))
    external_weights = {
        name: item.view(dtype).reshape(shape)
        for (name, (dtype, shape)), item in zip(arrays.items(), values, strict=True)
    }
    return SerializedModel(
        content.tobytes(), weights.tobytes() if is_ir else None, external_weights=external_weights
    ), metadata


def _prune(newest: Path) -> None:
    """Remove the least recently used models, once the cache exceeds its limit."""
    with suppress(OSError):  # Another process may be pruning too.
        total = 0
        for directory in sorted(newest.parent.iterdir(), key=lambda item: -item.stat().st_mtime):
            total += sum(file.stat().st_size for file in directory.rglob("*"))
            if total > MAX_CACHE_BYTES and directory != newest:
                shutil.rmtree(directory)
