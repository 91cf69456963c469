"""Distinguishes Boxwright's output files from a user's files, which must not be replaced."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from boxwright.core.errors import Error
from boxwright.core.files import atomic_write, has_content, read_prefix

OVERWRITE_REMEDY = "Choose another output path, remove the file, or run detect with --overwrite."
_DIGEST_LENGTH = 24


def create_foreign_file_error(path: Path, remedy: str = OVERWRITE_REMEDY) -> Error:
    return Error(
        f"Cannot write {path}: it exists, and was edited or is not Boxwright's output. {remedy}"
    )


def has_json_records(path: Path) -> bool:
    return has_content(path) and re.search(rb"[{\[]", read_prefix(path)) is not None


def is_foreign_json(path: Path, signature: bytes) -> bool:
    """Whether `path` has JSON records, but does not start with a match of the regex `signature`."""
    return has_json_records(path) and not re.match(signature, read_prefix(path))


def reject_foreign_json(path: Path | None, signature: bytes) -> None:
    if path is not None and is_foreign_json(path, signature):
        raise create_foreign_file_error(path, "Remove it, or choose another output path.")


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGEST_LENGTH]


class ManifestEntry(NamedTuple):
    """One version of a file. `name` is its POSIX path relative to the manifest's directory.

    A label file also has its `source`, its `frame_index` and a digest of the model and options.
    """

    name: str
    digest: str
    source: str = ""
    frame_index: int = 0
    settings_digest: str = ""


class Manifest:
    """An append-only log of the files written to `directory`, for formats with no signature."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._path = directory, directory / ".boxwright.manifest"
        self.entries = self._read_entries()

    def is_unmodified(self, name: str) -> bool:
        """Whether the file `name` equals a version that was logged before this run."""
        digests = [entry.digest for entry in self.entries.get(name, ())]
        with suppress(OSError):
            return bool(digests) and compute_file_digest(self._directory / name) in digests
        return False

    def append_entries(self, entries: Iterable[ManifestEntry]) -> None:
        with self._lock_directory(), self._path.open("ab") as stream:
            stream.writelines(map(_encode_entry, entries))

    def compact_entries(self, replaced_names: Collection[str]) -> None:
        """Drop the entries of deleted files, and all but the last of each of `replaced_names`."""
        with (
            self._lock_directory(),
            atomic_write(self._path) as temporary_path,
            temporary_path.open("wb") as stream,
        ):
            for name, versions in self._read_entries().items():
                if os.path.lexists(self._directory / name):
                    current = versions[-1:] if name in replaced_names else versions
                    stream.writelines(map(_encode_entry, current))

    def _read_entries(self) -> dict[str, list[ManifestEntry]]:
        entries: dict[str, list[ManifestEntry]] = {}
        with suppress(OSError), self._path.open("rb") as stream:
            for line in stream:
                with suppress(ValueError, TypeError):  # A full disk can truncate a line.
                    entry = ManifestEntry(*json.loads(line))
                    is_typed = [*map(type, entry)] == [str, str, str, int, str]
                    # A dataset may come from anywhere, and its entries decide what is deleted.
                    path = Path(entry.name)
                    if is_typed and not path.anchor and ".." not in path.parts:
                        entries.setdefault(entry.name, []).append(entry)
        return entries

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """Concurrent runs may share the directory, and compaction would drop their entries."""
        if sys.platform == "win32":
            yield
            return
        import fcntl

        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _encode_entry(entry: ManifestEntry) -> bytes:
    # The newline comes first, so that a truncated line cannot corrupt the next one.
    return b"\n" + json.dumps(entry).encode()
