"""Stores YOLO text files without replacing a user's labels or mixing two runs."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from boxwright.core.errors import Error
from boxwright.core.files import find_unused_path, has_content, list_directory, replace_atomically
from boxwright.core.provenance import (
    Manifest,
    ManifestEntry,
    compute_digest,
    create_foreign_file_error,
)
from boxwright.reporting.results import FrameResult, OutputNames, SourceName, split_frame_suffix
from boxwright.reporting.run_state import RunState, get_source_key
from boxwright.reporting.summary import format_count

_log = logging.getLogger("boxwright")
_STALE_DIRECTORY = ".boxwright.stale"


class LabelDirectory:
    """A first run writes each file directly. A rerun stages its files, and commits them in `close`.

    Args:
        file_name: The name of the only file, where `--out` names one for a single image.
        videos: The sources that are known to write numbered files.
        overwrite: Also replace files that Boxwright did not write.
    """

    def __init__(
        self,
        directory: Path,
        sources: Sequence[SourceName],
        file_name: str | None,
        videos: Collection[SourceName],
        overwrite: bool,
    ) -> None:
        self._directory, self._file_name, self._overwrite = directory, file_name, overwrite
        self._names, self._manifest = OutputNames(sources), Manifest(directory)
        self._source_keys = {source: get_source_key(source) for source in sources}
        self._live_prefixes: dict[SourceName, str] = {}
        self._staged_entries: list[ManifestEntry] = []
        self._staging_directory: Path | None = None
        self._videos = set(videos)
        self._created_parents: set[str] = set()
        self._temporary_path = directory / ".boxwright.draft"
        self._unique_temporary_path = directory / f".boxwright.{uuid.uuid4().hex[:12]}.draft"
        self.paths = [directory / self._get_image_label_name(source) for source in sources]
        keys = set(self._source_keys.values())
        self._shares_sources = file_name is None and any(
            entry.source in keys for entry in self._list_previous_entries()
        )
        self._existing_targets = list(self._find_existing_targets())
        self.is_rerun = self._shares_sources or bool(self._existing_targets)

    def validate_targets(self) -> None:
        for name, source in self._existing_targets:
            self._validate_target(name, self._source_keys[source])

    def write_file(
        self, result: FrameResult, content: bytes, state: RunState, is_exclusive: bool
    ) -> None:
        name = self._get_label_name(result)
        # A recording cannot be repeated, so it has no source that would make it stale.
        key = "" if result.is_live else self._source_keys[result.source]
        entry = ManifestEntry(
            name, compute_digest(content), key, result.frame_index, state.settings_digest
        )
        if self.is_rerun and not result.is_live:
            self._staging_directory = self._staging_directory or self._create_staging_directory(
                is_exclusive
            )
            (self._staging_directory / str(len(self._staged_entries))).write_bytes(content)
            self._staged_entries.append(entry)
            return
        path = self._directory / name
        if (parent := name.rpartition("/")[0]) not in self._created_parents:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._created_parents.add(parent)
        if is_replacing := os.path.lexists(path):
            self._validate_target(name, key)
        self._manifest.append_entries([entry])  # First, so that a kill leaves no unlisted file.
        temporary_path = self._temporary_path if is_exclusive else self._unique_temporary_path
        try:
            temporary_path.write_bytes(content)
            if is_replacing or parent:
                replace_atomically(temporary_path, path)
            else:  # The common case, which needs none of that function's system calls.
                os.replace(temporary_path, path)  # noqa: PTH105
        except OSError:
            temporary_path.unlink(missing_ok=True)
            raise

    def close(self, state: RunState) -> Path | None:
        """Return the directory that has this run's files, or None if only the journal has them."""
        if self._staging_directory is None:
            if self._file_name is None and state.last_frame_indices and state.is_finished:
                self._report_other_files()
            return self._directory
        output_directory: Path | None = self._directory
        if self._may_commit(state):
            self._commit_staged_files(state)
        elif state.needs_partial_copy:
            absolute_path = self._directory.resolve()
            parent = absolute_path if self._file_name else absolute_path.parent
            name = f"{self._file_name or absolute_path.name}.partial"
            self._move_staged_files(output_directory := find_unused_path(parent / name))
        else:
            output_directory = None
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        return output_directory

    def _get_image_label_name(self, source: SourceName) -> str:
        return self._file_name or f"{self._names.stems[source]}.txt"

    def _get_label_name(self, result: FrameResult) -> str:
        if self._file_name:
            path = Path(self._file_name)
            return path.with_stem(self._names.get_frame_stem(result, path.stem)).name
        if result.is_live and result.source not in self._live_prefixes:
            # Frame indices restart at 0, so each recording needs its own prefix.
            used_prefixes = {
                split_frame_suffix(path.stem) for path in list_directory(self._directory)
            }
            prefix, run_number = self._names.frame_prefixes[result.source], 1
            while (candidate := prefix + f"_run{run_number}" * (run_number > 1)) in used_prefixes:
                run_number += 1
            self._live_prefixes[result.source] = candidate
        return f"{self._names.get_frame_stem(result, self._live_prefixes.get(result.source))}.txt"

    def _find_existing_targets(self) -> Iterator[tuple[str, SourceName]]:
        """Yield the name and the source of each existing file that this run may write."""
        for source in self._source_keys:
            name = self._get_image_label_name(source)
            if source not in self._videos and os.path.lexists(self._directory / name):
                yield name, source
        videos = {self._names.frame_prefixes[source]: source for source in self._videos}
        for parent in {Path(prefix).parent for prefix in videos}:
            for path in list_directory(self._directory / parent):
                prefix = split_frame_suffix((parent / path.stem).as_posix())
                if path.suffix == ".txt" and prefix in videos:
                    yield (parent / path.name).as_posix(), videos[prefix]

    def _list_previous_entries(self) -> Iterator[ManifestEntry]:
        for name, versions in self._manifest.entries.items():
            if versions[-1].source and os.path.lexists(self._directory / name):
                yield versions[-1]

    def _validate_target(self, name: str, source_key: str) -> None:
        path = self._directory / name
        if self._overwrite or not os.path.lexists(path):
            return
        # In a directory, an empty file is the ground truth of an image with no objects.
        if self._file_name and not has_content(path):
            return
        if not self._manifest.is_unmodified(name):
            raise create_foreign_file_error(path)
        previous_key = self._manifest.entries[name][-1].source
        with suppress(OSError):  # A missing source has been moved or renamed.
            if not self._file_name and previous_key and not Path(previous_key).samefile(source_key):
                raise Error(
                    f"Cannot write {path} for {source_key}: it holds the labels of {previous_key}. "
                    "Give both sources to one command, choose another --out, or pass --overwrite."
                )

    def _create_staging_directory(self, is_exclusive: bool) -> Path:
        if not is_exclusive:
            return Path(tempfile.mkdtemp(prefix=".boxwright.staging.", dir=self._directory))
        directory = self._directory / ".boxwright.staging"
        shutil.rmtree(directory, ignore_errors=True)  # Left by a killed run, whose journal has it.
        self._temporary_path.unlink(missing_ok=True)
        directory.mkdir(mode=0o700)
        return directory

    def _may_commit(self, state: RunState) -> bool:
        def read_last_frame_indices() -> dict[str, int]:
            entries = sorted(self._list_previous_entries(), key=lambda entry: entry.frame_index)
            return {entry.source: entry.frame_index for entry in entries}

        return state.may_replace(read_last_frame_indices)

    def _commit_staged_files(self, state: RunState) -> None:
        for entry in self._staged_entries:  # A user may have edited one during the run.
            self._validate_target(entry.name, entry.source)
        self._manifest.append_entries(self._staged_entries)
        self._move_staged_files(self._directory)
        names = {entry.name for entry in self._staged_entries}
        if self._file_name is None and state.is_finished:
            self._remove_stale_files(names, state)
            self._report_other_files(names)
        self._manifest.compact_entries(names)

    def _move_staged_files(self, directory: Path) -> None:
        assert self._staging_directory is not None
        for parent in {entry.name.rpartition("/")[0] for entry in self._staged_entries}:
            (directory / parent).mkdir(parents=True, exist_ok=True)
        for index, entry in enumerate(self._staged_entries):
            replace_atomically(self._staging_directory / str(index), directory / entry.name)

    def _remove_stale_files(self, new_names: Collection[str], state: RunState) -> None:
        """Delete what this run supersedes, and move out the labels that would contradict it."""
        finished_keys = {self._source_keys[source] for source in state.last_frame_indices}
        superseded_names = {
            name for name, source in self._existing_targets if source in state.last_frame_indices
        }
        outdated_names = set()
        for entry in self._list_previous_entries():
            if entry.source in finished_keys:
                superseded_names.add(entry.name)
            elif self._shares_sources and state.is_complete:
                has_source = "://" in entry.source or os.path.lexists(entry.source)
                if not has_source or entry.settings_digest != state.settings_digest:
                    outdated_names.add(entry.name)
        moved_count = 0
        for name in (superseded_names | outdated_names).difference(new_names):
            is_unmodified = self._manifest.is_unmodified(name)
            if is_unmodified and name in superseded_names:
                (self._directory / name).unlink()
                continue
            if not is_unmodified and not (self._overwrite and name in superseded_names):
                continue
            backup_path = find_unused_path(self._directory / _STALE_DIRECTORY / f"{name}.bak")
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            (self._directory / name).rename(backup_path)
            moved_count += 1
        if moved_count:
            count_text = format_count(moved_count, "stale label file")
            _log.warning("Moved %s to %s.", count_text, self._directory / _STALE_DIRECTORY)

    def _report_other_files(self, new_names: Collection[str] = ()) -> None:
        keys = set(self._source_keys.values())
        entries = self._list_previous_entries()
        if file_count := sum(
            entry.source not in keys and entry.name not in new_names for entry in entries
        ):
            count_text = format_count(file_count, "label file")
            _log.info(
                "%s also has %s from earlier runs on other sources.", self._directory, count_text
            )
