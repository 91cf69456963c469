"""Writes a split directory over an earlier one, and keeps what a user edited or added there."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from boxwright.core.files import (
    back_up_file,
    has_content,
    report_write_errors,
    write_files_atomically,
)
from boxwright.core.provenance import Manifest, ManifestEntry, compute_digest, compute_file_digest
from boxwright.core.split import BODY_FILENAME, MANIFEST_FILENAME

_log = logging.getLogger("boxwright")


def write_split_files(
    directory: Path, contents: Mapping[Path, Iterable[bytes]], script_names: Collection[str]
) -> None:
    """An edited script or split.json stays if its generated content is the same as before.

    Any other file that Boxwright did not write is copied to NAME.bak before it is replaced. A
    script in `script_names` but not in `contents` is removed if it was made for another body.
    """
    manifest, files = Manifest(directory), dict(contents)
    backup_paths: list[Path] = []
    has_new_body = not _has_same_content(
        directory / BODY_FILENAME, files[directory / BODY_FILENAME]
    )
    other_scripts = [directory / name for name in script_names if directory / name not in files]
    stale_scripts = [path for path in other_scripts if has_new_body and has_content(path)]
    for path in [*contents, *stale_scripts]:
        if not has_content(path) or manifest.is_unmodified(path.name):
            continue
        if isinstance(parts := files.get(path), list):  # Calibration data is a generator.
            if _has_same_content(path, parts):
                continue
            digests = [entry.digest for entry in manifest.entries.get(path.name, ())]
            is_editable = path.name in (MANIFEST_FILENAME, *script_names)
            if is_editable and compute_digest(b"".join(parts)) in digests:
                _log.warning("Kept your edits to %s. Remove it to generate it again.", path)
                del files[path]
                continue
        backup_paths.append(path)

    def back_up_files() -> None:
        for path in backup_paths:
            backup = back_up_file(path)
            _log.warning("%s was edited or is not Boxwright's. It is saved as %s.", path, backup)

    write_files_atomically(files, before_replace=back_up_files)
    with report_write_errors(directory):
        for path in stale_scripts:
            path.unlink()
        manifest.append_entries(ManifestEntry(p.name, compute_file_digest(p)) for p in files)
        manifest.compact_entries({path.name for path in files})


def _has_same_content(path: Path, parts: Iterable[bytes]) -> bool:
    if not has_content(path):
        return False
    with path.open("rb") as stream:
        return all(stream.read(len(part)) == part for part in parts) and not stream.read(1)
