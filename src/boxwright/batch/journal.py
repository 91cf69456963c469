"""Stores the events of an unfinished job beside its output, so that the job can resume.

A JSON header line identifies the job. Each record after it is prefixed by its length and CRC-32.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import struct
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from boxwright.batch.position import Position, get_next_position
from boxwright.batch.serialization import deserialize_event, serialize_event
from boxwright.batch.task import describe_difference
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import back_up_file, copy_permissions, list_directory
from boxwright.core.records import validate_version
from boxwright.reporting.results import SourceEnd, StreamEvent
from boxwright.reporting.writers import ResultFile

FORMAT_VERSION = 1
_RECORD_PREFIX = struct.Struct("<II")
_LOCK_OFFSET = 1 << 40  # Beyond any record, as a Windows lock also blocks reads.
_log = logging.getLogger("boxwright")


class Journal:
    """The open journal of one job.

    Attributes:
        start: The position from which the job continues.
        is_replacing: The output existed before the job first started.
        delete_on_close: Set it to delete the journal.
        delete_backups_on_close: Set it to delete the backups of earlier journals.
    """

    def __init__(self, stream: BinaryIO, output: ResultFile, files: Sequence[Path]) -> None:
        self._stream, self._output, self._files = stream, output, files
        self.start, self.is_replacing = Position(), output.has_existing_results()
        self.delete_on_close = self.delete_backups_on_close = False
        self._file_index = self._header_size = 0

    @property
    def has_records(self) -> bool:
        return os.fstat(self._stream.fileno()).st_size > self._header_size

    def start_job(self, identity: dict[str, Any]) -> None:
        header = {"format_version": FORMAT_VERSION, "is_replacing": self.is_replacing}
        line = json.dumps(header | {"job": identity}).encode() + b"\n"
        self._stream.truncate(0)
        self._header_size = len(line)
        self._append_bytes(line)

    def create_backup(self) -> None:
        """Copy the journal, whose results may exist nowhere else, before it is truncated."""
        self._stream.seek(0)
        self._stream.readline()
        if self._stream.read(1):
            back_up_file(Path(self._stream.name))

    def restore_backup(self, identity: dict[str, Any]) -> None:
        """Make the longest of this job's journal and backups the journal."""
        path = Path(self._stream.name)
        candidates = [file for file in (path, *_list_backups(path)) if _has_job(file, identity)]
        longest = max(candidates, key=lambda file: file.stat().st_size, default=path)
        if longest != path:
            self.create_backup()
            self._stream.truncate(0)
            with longest.open("rb") as source:
                shutil.copyfileobj(source, self._stream)
            self._stream.flush()
            longest.unlink()

    def resume_job(self, identity: dict[str, Any], every: int) -> None:
        path = self._stream.name
        self._stream.seek(0)
        try:
            header = json.loads(self._stream.readline())
            validate_version(header["format_version"], FORMAT_VERSION, f"The journal {path}")
            difference = describe_difference(header["job"], json.loads(json.dumps(identity)))
            self.is_replacing = header["is_replacing"]
        except (ValueError, KeyError, TypeError) as cause:
            raise Error(f"The journal {path} is damaged. Omit --resume to restart.") from cause
        if difference:
            raise Error(
                f"Cannot resume {self._output.destination}: {difference}. Revert that change, or "
                "omit --resume to restart."
            )
        end_offset = self._header_size = self._stream.tell()
        for record, end_offset in deque(self._read_records(), 1):  # noqa: B007
            event = deserialize_event(record, self._files, ())
            self.start = get_next_position(event, self._files.index(Path(event.source)), every)
            self._file_index = self.start.file_index
        self._stream.truncate(end_offset)  # A killed process can leave a partial record.

    def _read_records(self) -> Iterator[tuple[bytes, int]]:
        """Yield each record and its end offset, up to the first truncated or corrupt one."""
        offset = self._stream.seek(self._header_size)
        file_size = os.fstat(self._stream.fileno()).st_size
        while offset + _RECORD_PREFIX.size < file_size:
            length, checksum = _RECORD_PREFIX.unpack(self._stream.read(_RECORD_PREFIX.size))
            offset += _RECORD_PREFIX.size + length
            if not length or offset > file_size:
                return
            if zlib.crc32(record := self._stream.read(length)) != checksum:
                return
            yield record, offset

    def replay_events(self, labels: Sequence[str]) -> Iterator[StreamEvent]:
        for record, _ in self._read_records():
            yield deserialize_event(record, self._files, labels)

    def append_event(self, event: StreamEvent) -> None:
        record = serialize_event(event, self._file_index)
        self._append_bytes(_RECORD_PREFIX.pack(len(record), zlib.crc32(record)) + record)
        self._file_index += isinstance(event, SourceEnd)

    def _append_bytes(self, content: bytes) -> None:
        self._stream.write(content)
        self._stream.flush()


def _list_backups(path: Path) -> list[Path]:
    files = list_directory(path.parent)
    return [file for file in files if file.name.startswith(path.name) and file.suffix == ".bak"]


def _has_job(path: Path, identity: dict[str, Any]) -> bool:
    with suppress(ValueError, KeyError, TypeError), path.open("rb") as stream:
        return not describe_difference(
            json.loads(stream.readline())["job"], json.loads(json.dumps(identity))
        )
    return False


@contextmanager
def open_journal(
    output: ResultFile, files: Sequence[Path], identity: dict[str, Any], every: int, resume: bool
) -> Iterator[Journal | None]:
    """Yield None if another run holds the lock, as runs on other sources may share a directory."""
    path, destination = output.get_sidecar_path("journal"), output.destination
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as stream:
            if not _try_lock(stream):
                if resume:
                    raise Error(f"Another run is writing {destination}. Stop it, or wait for it.")
                _log.info("Another run is writing %s, so this one cannot be resumed.", destination)
                yield None
                return
            if not output.is_directory:
                copy_permissions(destination, path, 0o600)
            journal = Journal(stream, output, files)
            try:
                _start_journal(journal, output, identity, every, resume)
                yield journal
            finally:
                if journal.delete_backups_on_close:
                    for backup in _list_backups(path):
                        backup.unlink(missing_ok=True)
                if journal.delete_on_close or not journal.has_records:
                    if sys.platform == "win32":  # Windows cannot delete an open file.
                        stream.close()
                    path.unlink(missing_ok=True)
    except OSError as cause:
        raise Error(f"Cannot write {destination}: {summarize_exception(cause)}.") from cause


def _start_journal(
    journal: Journal, output: ResultFile, identity: dict[str, Any], every: int, resume: bool
) -> None:
    if resume:
        journal.restore_backup(identity)
        if journal.has_records:
            journal.resume_job(identity, every)
            return
        if output.has_existing_results():
            raise Error(
                f"{output.destination} has no interrupted job to resume, and is unchanged. "
                "Omit --resume to replace it."
            )
    elif journal.has_records:
        _log.info("Starting again. --resume can still continue the interrupted job.")
        journal.create_backup()
    journal.start_job(identity)


def _try_lock(stream: BinaryIO) -> bool:
    """Return False if another process holds the lock. The OS releases it on any process exit."""
    with suppress(OSError):  # Some network file systems have no locks.
        if sys.platform == "win32":
            import msvcrt

            stream.seek(_LOCK_OFFSET)
            try:
                msvcrt.locking(stream.fileno(), msvcrt.LK_NBLCK, 1)
            except PermissionError:
                return False
            finally:
                stream.seek(0)
        else:
            import fcntl

            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
    return True
