"""The on-disk cache of results that are slow to compute."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from boxwright.core.errors import Error
from boxwright.core.files import atomic_write

PACKAGE_DIRECTORY = Path(__file__).parent.parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def hash_files(files: Iterable[Path]) -> str:
    state = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                state.update(chunk)
    return state.hexdigest()[:32]


@functools.cache
def hash_sources(*parts: str) -> str:
    """Return a digest of the matching source files, so that an edit invalidates its entries."""
    files = [sorted(PACKAGE_DIRECTORY.glob(part)) for part in parts]
    assert all(files), f"A pattern in {parts} matches no file, so caches would go stale."
    return hash_files(file for matches in files for file in matches)[:12]


def get_directory(*names: str) -> Path | None:
    """Return a directory in the cache, or None where it cannot be written."""
    root = os.environ.get("BOXWRIGHT_CACHE") or user_cache_path("boxwright", appauthor=False)
    path = Path(root, *names)
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        return None
    return path


def read_entry(entry: Path | None) -> bytes | None:
    """Return what `write_entry` stored, or None if it is missing or damaged."""
    content = read_array(entry)
    return None if content is None else content.tobytes()


def read_array(entry: Path | None) -> np.ndarray | None:
    """Return the entry as an array of bytes, of which a large entry's parts can be views."""
    if entry is None:
        return None
    try:
        with entry.open("rb") as stream:
            checksum, content = stream.read(_CHECKSUM_BYTES), np.fromfile(stream, np.uint8)
    except OSError:  # It may also be another user's, or have just been pruned.
        return None
    return content if hashlib.sha256(content.data).digest() == checksum else None


def write_entry(entry: Path | None, *parts: bytes | memoryview) -> None:
    """Store `parts` as one entry. A write error only makes the next start slower."""
    if entry is not None:
        with suppress(Error), atomic_write(entry) as scratch, scratch.open("wb") as stream:
            state = hashlib.sha256()
            for part in parts:
                state.update(part)
            stream.writelines([state.digest(), *parts])
