"""Files that grow by one record at a time, and stay valid after SIGKILL or on a full disk."""

from __future__ import annotations

import io
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from boxwright.core.errors import Error
from boxwright.core.files import atomic_write

COCO_HEADER = '{"info": {"description": "Model-labelled detections"},\n"images": [\n'
COCO_SEPARATOR = '\n],\n"annotations": [\n'
_MIN_PADDING_BYTES = 4096
_CHUNK_BYTES = 1 << 20
_MIN_SNAPSHOT_INTERVAL_SECONDS = 0.5
_MAX_SNAPSHOT_DUTY_CYCLE = 0.05


def append_record(stream: io.FileIO, record: bytes) -> None:
    """Write all of `record` at the end of `stream`, or none of it."""
    byte_count = 0
    try:
        while byte_count < len(record):
            byte_count += stream.write(record[byte_count:])
    except OSError:
        if byte_count:
            with suppress(OSError):
                stream.truncate(stream.tell() - byte_count)
        raise


def append_text(stream: io.FileIO, text: str) -> None:
    append_record(stream, text.encode(errors="backslashreplace"))


def drain_buffer(buffer: io.StringIO) -> str:
    text = buffer.getvalue()
    buffer.seek(0)
    buffer.truncate()
    return text


def _write_at_offset(stream: io.FileIO, offset: int, content: bytes) -> None:
    stream.seek(offset)
    while content:
        content = content[stream.write(content) :]


class LiveCocoFile:
    """A COCO dataset that is valid JSON after each record.

    Images overwrite whitespace reserved at the end of their array, and annotations overwrite the
    trailer. The file is rewritten when the whitespace runs out, with an amortized constant cost.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._images_end = self._padding_end = len(COCO_HEADER)
        self._trailer_start = self._padding_end + len(COCO_SEPARATOR)
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(f"{COCO_HEADER}{COCO_SEPARATOR}]}}".encode())
        self._stream = io.FileIO(path, "r+")

    def append_image(self, image: bytes, annotations: bytes, trailer: bytes) -> None:
        if self._images_end + len(image) > self._padding_end:
            self._resize_padding(max(self._images_end, _MIN_PADDING_BYTES) + len(image))
        tail, size = annotations + trailer, self._stream.seek(0, os.SEEK_END)
        # A full disk fails here, where the only change is trailing whitespace.
        append_record(self._stream, b" " * (self._trailer_start + len(tail) - size))
        _write_at_offset(self._stream, self._images_end, image)
        _write_at_offset(self._stream, self._trailer_start, tail.ljust(size - self._trailer_start))
        self._images_end += len(image)
        self._trailer_start += len(annotations)

    def close(self) -> None:
        with suppress(Error):  # On a full disk the padding stays, and the file is still valid.
            self._resize_padding(0)
        self._stream.close()

    def _resize_padding(self, byte_count: int) -> None:
        self._stream.close()  # Windows cannot replace an open file.
        with (
            atomic_write(self._path) as temporary_path,
            self._path.open("rb") as source,
            temporary_path.open("wb") as target,
        ):
            for offset in range(0, self._images_end, _CHUNK_BYTES):
                target.write(source.read(min(_CHUNK_BYTES, self._images_end - offset)))
            target.write(b" " * byte_count)
            source.seek(self._padding_end)
            shutil.copyfileobj(source, target)
        self._trailer_start += self._images_end + byte_count - self._padding_end
        self._padding_end = self._images_end + byte_count
        self._stream = io.FileIO(self._path, "r+")


class LiveParquetFile:
    """Parquet cannot be appended to, so a thread replaces the file with cumulative snapshots."""

    def __init__(self, path: Path, schema: Any) -> None:
        self._path, self._schema, self._has_snapshot = path, schema, False
        self._pending_rows: deque[Sequence[Any]] = deque()
        self._error: Exception | None = None
        self._write_snapshot()
        self._close_event = Event()
        self._thread = Thread(target=self._write_snapshots, name="boxwright parquet", daemon=True)
        self._thread.start()

    def append_rows(self, rows: Iterable[Sequence[Any]]) -> None:
        if self._error:
            raise self._error
        self._pending_rows.extend(rows)

    def close(self) -> None:
        self._close_event.set()
        self._thread.join()
        if self._error:
            raise self._error
        if self._pending_rows:
            self._write_snapshot()

    def _write_snapshots(self) -> None:
        interval = _MIN_SNAPSHOT_INTERVAL_SECONDS
        try:
            while not self._close_event.wait(interval):
                if self._pending_rows:
                    interval = self._write_snapshot() / _MAX_SNAPSHOT_DUTY_CYCLE
                    interval = max(interval, _MIN_SNAPSHOT_INTERVAL_SECONDS)
        except Exception as error:  # The caller's thread raises it.
            self._error = error

    def _write_snapshot(self) -> float:
        """Return the CPU seconds spent on copying the previous snapshot, which grow with it."""
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile, ParquetWriter

        rows = [self._pending_rows.popleft() for _ in range(len(self._pending_rows))]
        with (
            atomic_write(self._path) as temporary_path,
            temporary_path.open("wb") as target,
            ParquetWriter(target, self._schema) as writer,
        ):
            start = time.thread_time()
            if self._has_snapshot:
                with self._path.open("rb") as source:
                    for batch in ParquetFile(source).iter_batches(use_threads=False):
                        writer.write_batch(batch)
            copy_seconds = time.thread_time() - start
            if rows:
                writer.write_table(pa.table([*zip(*rows, strict=True)], schema=self._schema))
        self._has_snapshot = True
        return copy_seconds
