"""Finds damage and truncation in a video container, which FFmpeg skips without an error.

Timestamps cannot show lost frames, since a variable frame rate has gaps too. The chain of record
headers can, so each validator follows it from the start of the file to the end.
"""

from __future__ import annotations

import os
import re
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np

_BLOCK_BYTES = 1 << 20
_EBML_HEADER, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_MATROSKA_IDS = frozenset(
    (
        *(_EBML_HEADER, _SEGMENT, _CLUSTER, 0xEC, 0xBF),  # Void and CRC-32 occur at any level.
        *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1043A770, 0x1941A469, 0x1254C367),
        *(0xE7, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF, 0x5854),  # The children of a cluster.
    )
)
_UNKNOWN_RIFF_SIZES = (0, 0xFFFFFFFF)
_FLV_TAG_TYPES = (8, 9, 15, 18)
_MP4_MEDIA_BOXES = (b"mdat", b"moof", b"moov")
_TS_SYNC_BYTE, _TS_PACKET_SIZES, _TS_PROBE_PACKETS, PAT_PID = 0x47, (188, 192, 204), 8, 0
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_HEADER = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_DATA = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")
_MXF_FOOTER = bytes.fromhex("020501010d0102010104")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_CONCATENATED_MESSAGE = "has another file appended, which cannot be read until they are split"
_GIF_TRAILER, _GIF_TAIL_BYTES = b"\0;", 64  # Some writers leave a few bytes after the trailer.


class _DamageError(Exception):
    """The message follows the file name in an `Error`, as in "a.mp4 is cut short"."""


class _ForwardReader:
    """Never seeks backward, so `file` may be an HTTP response."""

    def __init__(self, file: BinaryIO, size: int, stream_ids: Sequence[int]) -> None:
        self._file, self.size, self.stream_ids, self.offset = file, size, stream_ids, 0

    @property
    def remaining_bytes(self) -> int:
        return self.size - self.offset

    def require_bytes(self, byte_count: int) -> None:
        if byte_count > self.remaining_bytes:
            raise _DamageError("is cut short")

    def require_valid(self, is_valid: object) -> None:
        if not is_valid:
            raise _DamageError(f"is damaged near byte {self.offset:,}")

    def read_bytes(self, byte_count: int) -> bytes:
        self.require_bytes(byte_count)
        content = self._file.read(byte_count)
        if len(content) < byte_count:
            raise _DamageError("is cut short")
        self.offset += byte_count
        return content

    def read_block(self, max_byte_count: int = _BLOCK_BYTES) -> bytes:
        return self.read_bytes(min(max_byte_count, self.remaining_bytes))

    def skip_bytes(self, byte_count: int) -> None:
        self.require_valid(byte_count >= 0)
        self.require_bytes(byte_count)
        end = self.offset + byte_count
        if self._file.seekable():
            self._file.seek(byte_count, os.SEEK_CUR)
            self.offset = end
        while self.offset < end:
            self.read_bytes(min(end - self.offset, _BLOCK_BYTES))


def has_validator(format_name: str) -> bool:
    return format_name in _VALIDATORS


def find_damage(
    file: BinaryIO, size: int, format_name: str, stream_ids: Sequence[int]
) -> str | None:
    """Return a description such as "is cut short", or None if the structure is intact.

    `format_name` is FFmpeg's name for the demuxer. In MPEG-TS, the packets of `stream_ids` are
    checked for continuity.
    """
    try:
        _VALIDATORS[format_name](_ForwardReader(file, size, stream_ids))
    except _DamageError as damage:
        return str(damage)
    return None


def _read_ebml_integer(reader: _ForwardReader) -> tuple[int, int]:
    """Return the value with its length marker, and the marker. Leading zeros give the length."""
    (first_byte,) = reader.read_bytes(1)
    reader.require_valid(first_byte)
    length = 9 - first_byte.bit_length()
    return int.from_bytes(bytes([first_byte]) + reader.read_bytes(length - 1)), 1 << 7 * length


def _validate_matroska(reader: _ForwardReader) -> None:
    segment_ends: list[int] = []
    while reader.remaining_bytes:
        if reader.offset in segment_ends:
            if reader.read_block(4) != _EBML_HEADER.to_bytes(4):
                return
            if len(segment_ends) > 1:  # FFmpeg reads one appended file, and ignores the rest.
                raise _DamageError(_CONCATENATED_MESSAGE)
            element_id = _EBML_HEADER
        else:
            element_id, _ = _read_ebml_integer(reader)
        reader.require_valid(element_id in _MATROSKA_IDS)
        value, marker = _read_ebml_integer(reader)
        size = value - marker
        if element_id not in (_SEGMENT, _CLUSTER):
            reader.skip_bytes(size)
        elif 0 < size < marker - 1:  # A live recording has all ones, for an unknown size.
            reader.require_bytes(size)
            segment_ends += [reader.offset + size] * (element_id == _SEGMENT)


def _validate_avi(reader: _ForwardReader) -> None:
    riff_end = None
    while reader.remaining_bytes:
        is_after_riff = riff_end is not None and reader.offset >= riff_end
        chunk_id = reader.read_block(4)
        if is_after_riff and chunk_id != b"RIFF":  # Past 1 GB, further RIFF chunks follow.
            return
        size = int.from_bytes(reader.read_bytes(4), "little")
        reader.require_valid(re.fullmatch(rb"[\w ]{4}", chunk_id))
        if chunk_id not in (b"RIFF", b"LIST"):
            reader.skip_bytes(size)
            reader.read_block(size % 2)
            continue
        has_size = size not in _UNKNOWN_RIFF_SIZES
        reader.require_bytes(size if has_size else 0)
        if chunk_id == b"RIFF":
            riff_end = reader.offset + size if has_size else None
        # Cameras put unstructured data in their own lists, which hold no frames.
        if reader.read_bytes(4) not in (b"AVI ", b"AVIX", b"movi", b"rec ") and has_size:
            reader.skip_bytes(size - 4)
            reader.read_block(size % 2)


def _validate_flv(reader: _ForwardReader) -> None:
    reader.skip_bytes(int.from_bytes(reader.read_bytes(9)[5:]) - 9 + 4)
    while reader.remaining_bytes:
        header = reader.read_bytes(11)
        if header.startswith(b"FLV"):
            raise _DamageError(_CONCATENATED_MESSAGE)
        tag_type, size = header[0] & 0x1F, int.from_bytes(header[1:4])
        reader.require_valid(tag_type in _FLV_TAG_TYPES and not any(header[8:]))
        if tag_type != 18:
            reader.skip_bytes(size)
        elif match := re.search(rb"\x08filesize\0(.{8})", reader.read_bytes(size), re.DOTALL):
            reader.require_bytes(struct.unpack(">d", match[1])[0] - reader.offset)
        reader.read_block(4)


def _validate_mp4(reader: _ForwardReader) -> None:
    expects_fragment = has_movie = has_second_header = False
    while reader.remaining_bytes >= 8:
        start = reader.offset
        size, box_type = struct.unpack(">I4s", reader.read_bytes(8))
        size = int.from_bytes(reader.read_bytes(8)) if size == 1 else size
        if has_movie and box_type == b"moov" and has_second_header:
            raise _DamageError(_CONCATENATED_MESSAGE)
        has_second_header |= has_movie and box_type == b"ftyp"
        has_movie |= box_type == b"moov"
        expects_fragment = box_type == b"moof" or (expects_fragment and box_type != b"mfra")
        if box_type not in _MP4_MEDIA_BOXES and not 8 <= size <= reader.size - start:
            # Phones append other data, which loses nothing if the index lists every frame.
            reader.require_valid(not expects_fragment)
            return
        if size == 0:  # The box extends to the end of the file.
            return
        reader.skip_bytes(start + size - reader.offset)


def _find_ts_layout(block: bytes) -> tuple[int, int] | None:
    """Return the packet size and the first sync byte's offset. A capture may start mid-packet."""
    for packet_size in _TS_PACKET_SIZES:
        for offset in range(packet_size):
            if set(block[offset::packet_size][:_TS_PROBE_PACKETS]) == {_TS_SYNC_BYTE}:
                return packet_size, offset
    return None


def _validate_mpegts(reader: _ForwardReader) -> None:
    block = reader.read_block()
    if (layout := _find_ts_layout(block)) is None:
        raise _DamageError("is damaged at its start")
    packet_size, offset = layout
    block = block[offset:]
    # For each stream, its last packet and a PAT that follows it.
    contexts = dict.fromkeys(reader.stream_ids, np.empty((0, 6), np.uint8))
    while True:
        # The last packet lacks the bytes that precede the next one's sync byte.
        block += reader.read_block() or bytes(packet_size - 188)
        packet_count = len(block) // packet_size
        packets = np.frombuffer(block, np.uint8, packet_count * packet_size)
        block = block[packets.size :]
        for pid, context in contexts.items():
            headers = np.concatenate([context, packets.reshape(-1, packet_size)[:, :6]])
            invalid_index, contexts[pid] = _find_invalid_ts_packet(headers, pid)
            if invalid_index is not None:
                reader.offset = max(reader.offset - (len(headers) - invalid_index) * packet_size, 0)
                reader.require_valid(False)
        if not reader.remaining_bytes and len(block) < 188:
            reader.require_bytes(block.startswith(bytes([_TS_SYNC_BYTE])))
            return


def _find_invalid_ts_packet(headers: np.ndarray, pid: int) -> tuple[int | None, np.ndarray]:
    """Return the index of a packet that shows a loss, and the context for the next block."""
    sync, flags, pid_low, control, adaptation_length, adaptation_flags = headers.T
    pids = (flags & 0x1F).astype(np.int32) << 8 | pid_low
    indices = np.flatnonzero((pids == pid) & (control & 0x10 > 0))
    counters, later_indices = control[indices] & 0x0F, indices[1:]
    has_discontinuity_flag = (
        (control & 0x20 > 0) & (adaptation_length > 0) & (adaptation_flags & 0x80 > 0)
    )
    # A concatenated recording starts with a PAT, and then a new frame with the counter at 0.
    follows_pat = np.diff(np.cumsum(pids == PAT_PID)[indices]) > 0
    is_restart = follows_pat & (flags[later_indices] & 0x40 > 0) & (counters[1:] == 0)
    is_invalid = (sync != _TS_SYNC_BYTE) | ((pids == pid) & (flags & 0x80 > 0))
    is_duplicate = (headers[later_indices] == headers[indices[:-1]]).all(axis=1)
    is_expected = (
        (np.diff(counters) & 0x0F == 1)
        | is_duplicate
        | is_restart
        | has_discontinuity_flag[later_indices]
    )
    is_invalid[later_indices] |= ~is_expected
    context = list(indices[-1:])
    if context and pid != PAT_PID:
        context += list(context[0] + np.flatnonzero(pids[context[0] :] == PAT_PID)[:1])
    return int(is_invalid.argmax()) if is_invalid.any() else None, headers[context]


def _validate_ogg(reader: _ForwardReader) -> None:
    next_page_numbers: dict[int, int] = {}
    while reader.remaining_bytes:
        header = reader.read_block(27)
        if not next_page_numbers and not header.startswith(b"OggS"):
            return
        reader.require_bytes(27 - len(header))
        magic, flags, serial, page_number, checksum, segment_count = struct.unpack(
            "<4sxB8xIIIB", header
        )
        expected_number = next_page_numbers.pop(serial, page_number)
        reader.require_valid(magic == b"OggS" and page_number == expected_number)
        if not flags & 4:  # The flag for a stream's last page.
            next_page_numbers[serial] = page_number + 1
        segment_sizes = reader.read_bytes(segment_count)
        page = header[:22] + bytes(4) + header[26:] + segment_sizes
        reader.require_valid(
            _compute_ogg_crc(page + reader.read_bytes(sum(segment_sizes))) == checksum
        )
    reader.require_bytes(len(next_page_numbers))


def _compute_ogg_crc(page: bytes) -> int:
    """Ogg uses zlib's CRC-32 with the opposite bit order, and without the inversions."""
    crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_REVERSED_BITS))


def _validate_asf(reader: _ForwardReader) -> None:
    header_size = int.from_bytes(reader.read_bytes(24)[16:], "little")
    header = reader.read_bytes(max(header_size - 24, 0))
    _, _, properties = header.partition(_ASF_FILE_PROPERTIES)
    if len(properties) < 80 or properties[72] & 1:  # A broadcast declares no sizes.
        return
    file_size, packet_count, packet_size = struct.unpack_from("<24xQ8xQ28xI", properties)
    reader.require_bytes(file_size - reader.offset)
    reader.require_valid(reader.read_bytes(50).startswith(_ASF_DATA) and packet_size > 3)
    has_error_correction = False
    for _ in range(packet_count):
        has_error_correction_data = reader.read_bytes(packet_size).startswith(b"\x82\0\0")
        has_error_correction |= has_error_correction_data
        reader.require_valid(has_error_correction_data or not has_error_correction)
    reader.skip_bytes(max(file_size - reader.offset, 0))
    if reader.read_block(16) == _ASF_HEADER:
        raise _DamageError(_CONCATENATED_MESSAGE)


def _validate_mxf(reader: _ForwardReader) -> None:
    has_footer = False
    while reader.remaining_bytes:
        key = reader.read_bytes(17)
        if not key.startswith(b"\x06\x0e\x2b\x34"):
            # Other data may precede the header partition, or follow the footer partition.
            reader.require_valid(reader.offset == len(key) or has_footer)
            return
        has_footer |= key[4:14] == _MXF_FOOTER
        length = key[16]
        reader.skip_bytes(
            length if length < 128 else int.from_bytes(reader.read_bytes(length - 128))
        )
    reader.require_bytes(not has_footer)


def _validate_gif(reader: _ForwardReader) -> None:
    reader.skip_bytes(max(reader.size - _GIF_TAIL_BYTES, 0))
    reader.require_bytes(_GIF_TRAILER not in reader.read_block())


_VALIDATORS: dict[str, Callable[[_ForwardReader], None]] = {
    "matroska,webm": _validate_matroska,
    "avi": _validate_avi,
    "flv": _validate_flv,
    "mov,mp4,m4a,3gp,3g2,mj2": _validate_mp4,
    "mpegts": _validate_mpegts,
    "ogg": _validate_ogg,
    "asf": _validate_asf,
    "mxf": _validate_mxf,
    "gif": _validate_gif,
}
