"""Publishes one result file at its destination, without losing this or an earlier run's results."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from boxwright.core.files import (
    atomic_write,
    create_partial_file,
    create_temporary_file,
    has_content,
    read_prefix,
    replace_atomically,
    rotate_file,
)
from boxwright.reporting.existing import read_last_frame_indices
from boxwright.reporting.results import FrameResult
from boxwright.reporting.run_state import RunState

WriteResult = Callable[[FrameResult], None]
OpenFormat = Callable[[Path], AbstractContextManager[WriteResult]]
_CHUNK_BYTES = 65_536
_log = logging.getLogger("boxwright")


class Publisher:
    """`written_path` is the file that has this run's results, if any does."""

    def __init__(self, destination: Path, state: RunState) -> None:
        self._destination, self._state = destination, state
        self.written_path: Path | None = None

    @contextmanager
    def open_temporary_file(
        self, open_format: OpenFormat, temporary_path: Path | None, is_appendable: bool
    ) -> Iterator[WriteResult]:
        """For files: write a hidden temporary file, which is renamed when the run ends.

        `is_appendable` means that the format stays valid after a failed write.
        """
        is_intact = True

        def write_and_track(result: FrameResult) -> None:
            nonlocal is_intact
            is_intact = is_appendable
            write_result(result)
            is_intact = True

        temporary_path = create_temporary_file(self._destination, temporary_path)
        try:
            with open_format(temporary_path) as write_result:
                yield write_and_track
            if is_intact and self._state.last_frame_indices and (path := self._choose_path()):
                replace_atomically(temporary_path, path)
                self.written_path = path
        finally:
            temporary_path.unlink(missing_ok=True)

    def _choose_path(self) -> Path | None:
        destination, state = self._destination, self._state
        if not has_content(destination) or state.may_replace(
            lambda: read_last_frame_indices(destination)
        ):
            return destination
        return create_partial_file(destination) if state.needs_partial_copy else None

    @contextmanager
    def open_in_place(
        self,
        open_format: Callable[[FrameResult], AbstractContextManager[WriteResult]],
        get_header: Callable[[FrameResult], bytes | None],
    ) -> Iterator[WriteResult]:
        """For cameras and URLs: write each record to the destination immediately.

        An earlier file is appended to if it starts with `get_header`, and is renamed otherwise.
        Both callables get the first result, which determines the columns.
        """
        path, write_result, is_live = self._destination, None, False
        previous_size, backup_path = 0, None

        def write_and_track(result: FrameResult) -> None:
            nonlocal write_result, is_live, previous_size, backup_path
            if write_result is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                if has_content(path):
                    if (header := get_header(result)) and read_prefix(path).startswith(header):
                        previous_size = _terminate_last_record(path)
                        _log.info("Appending to %s.", path)
                    else:
                        backup_path = rotate_file(path)
                write_result = stack.enter_context(open_format(result))
            is_live = is_live or result.is_live
            write_result(result)
            self.written_path = path

        with ExitStack() as stack:
            yield write_and_track
        if self._state.is_complete and not is_live:  # Each URL was a file, so this is a rerun.
            if backup_path:
                backup_path.unlink()
            elif previous_size:
                _remove_previous_records(path, previous_size)
            if backup_path or previous_size:
                _log.info("The run is complete, and has replaced the earlier results.")


def _terminate_last_record(path: Path) -> int:
    """End `path` with a newline, and return its size. A truncated last record is removed."""
    with path.open("r+b") as stream:
        offset, line = stream.seek(0, os.SEEK_END), b""
        while offset and b"\n" not in line:
            start = stream.seek(max(offset - _CHUNK_BYTES, 0))
            offset, line = start, stream.read(offset - start) + line
        line, size = line.rpartition(b"\n")[2], stream.seek(0, os.SEEK_END)
        if not line:
            return size
        try:
            if path.suffix.lower() != ".csv":
                json.loads(line)
        except ValueError:
            return stream.truncate(size - len(line))
        return size + stream.write(b"\n")


def _remove_previous_records(path: Path, byte_count: int) -> None:
    with (
        atomic_write(path) as temporary_path,
        path.open("rb") as source,
        temporary_path.open("wb") as target,
    ):
        if path.suffix.lower() == ".csv":
            target.write(source.readline())
        source.seek(byte_count)
        shutil.copyfileobj(source, target)
