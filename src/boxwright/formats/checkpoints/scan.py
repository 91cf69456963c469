"""Lists the class and tensor names in a checkpoint. Pickles are disassembled, never loaded."""

from __future__ import annotations

import io
import json
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

# Names come before tensor data, and take under 1 MB in published detectors.
_MAX_SCANNED_BYTES = 2_000_000
_LEGACY_PICKLE_COUNT = 4  # Before PyTorch 1.6: a magic number, a version, system info, the object.
_LENGTH_BYTES = 8


def scan_names(stream: IO[bytes]) -> list[str]:
    """Return the names up to the first defect. `stream` must be seekable, and may be remote."""
    names: list[str] = []
    # The errors of zipfile, its decompressors and an HTTP client share no base class.
    with suppress(Exception):
        for name in _iterate_names(stream):
            names.append(name)
    return names


def _iterate_names(stream: IO[bytes]) -> Iterator[str]:
    prefix = stream.read(_LENGTH_BYTES + 1)
    stream.seek(0)
    if prefix.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            yield from (entry_names := archive.namelist())
            for name in [name for name in entry_names if name.endswith("data.pkl")][:1]:
                with archive.open(name) as entry:
                    yield from _iterate_pickle_strings(entry, 1)
    elif prefix.endswith(b"{"):  # safetensors: a length, then that much JSON.
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        yield from json.loads(stream.read(min(length, _MAX_SCANNED_BYTES)))
    else:
        yield from _iterate_pickle_strings(stream, _LEGACY_PICKLE_COUNT)


def _iterate_pickle_strings(stream: IO[bytes], pickle_count: int) -> Iterator[str]:
    content = io.BytesIO(stream.read(_MAX_SCANNED_BYTES))
    for _ in range(pickle_count):
        for _, argument, _ in pickletools.genops(content):
            if isinstance(argument, str):
                yield from argument.split(" ", 1)  # GLOBAL's argument is "module name".
