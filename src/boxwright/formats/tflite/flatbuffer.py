"""Minimal FlatBuffers and FlexBuffers readers. A read out of bounds raises ValueError."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

_FLEX_INT, _FLEX_UINT, _FLEX_FLOAT, _FLEX_MAP, _FLEX_BOOL = 1, 2, 3, 9, 26


def _unpack(data: bytes, code: str, offset: int) -> Any:
    if not 0 <= offset <= len(data) - struct.calcsize(code):
        raise ValueError(f"offset {offset:,} is outside its {len(data):,} bytes")
    return struct.unpack_from(f"<{code}", data, offset)[0]


class Table:
    """A FlatBuffers table. Fields are addressed by their index in the schema.

    An absent table has `offset` None, is false, and returns the default of every field.
    """

    def __init__(self, data: bytes, offset: int | None) -> None:
        self._data, self._offset = data, offset

    @classmethod
    def read_root(cls, data: bytes) -> Table:
        return cls(data, _unpack(data, "I", 0))

    def __bool__(self) -> bool:
        return self._offset is not None

    def _find_field(self, field: int) -> int | None:
        if self._offset is None:
            return None
        vtable = self._offset - _unpack(self._data, "i", self._offset)
        if 4 + 2 * field >= _unpack(self._data, "H", vtable):
            return None
        relative_offset = _unpack(self._data, "H", vtable + 4 + 2 * field)
        return self._offset + relative_offset if relative_offset else None

    def _find_target(self, field: int) -> int | None:
        offset = self._find_field(field)
        return None if offset is None else offset + _unpack(self._data, "I", offset)

    def get_scalar(self, field: int, code: str = "i", default: Any = 0) -> Any:
        """`code` is a format character of the struct module."""
        offset = self._find_field(field)
        return default if offset is None else _unpack(self._data, code, offset)

    def get_table(self, field: int) -> Table:
        return Table(self._data, self._find_target(field))

    def get_array(self, field: int, dtype: Any = np.int32) -> np.ndarray:
        if (offset := self._find_target(field)) is None:
            return np.empty(0, dtype)
        count = _unpack(self._data, "I", offset)
        if offset + 4 + count * np.dtype(dtype).itemsize > len(self._data):
            raise ValueError(f"a vector of {count:,} elements ends beyond the last byte")
        return np.frombuffer(self._data, dtype, count, offset + 4)

    def get_bytes(self, field: int) -> bytes:
        return self.get_array(field, np.uint8).tobytes()

    def get_string(self, field: int) -> str:
        return self.get_bytes(field).decode(errors="replace")

    def get_tables(self, field: int) -> list[Table]:
        start = (self._find_target(field) or 0) + 4
        offsets = self.get_array(field, np.uint32).tolist()
        return [Table(self._data, start + 4 * i + offset) for i, offset in enumerate(offsets)]


def read_flexbuffer_scalars(data: bytes) -> dict[str, float]:
    """Return the numeric and boolean entries of a FlexBuffers map."""

    def read_number(offset: int, width: int, value_type: int = _FLEX_UINT) -> Any:
        codes = {_FLEX_INT: "bhiq", _FLEX_FLOAT: "Befd"}.get(value_type, "BHIQ")
        if width not in (1, 2, 4, 8):
            raise ValueError(f"custom options have a byte width of {width}")
        return _unpack(data, codes[width.bit_length() - 1], offset)

    def follow_offset(offset: int, width: int) -> int:
        return offset - read_number(offset, width)

    root_width, root_type = (read_number(len(data) - index, 1) for index in (1, 2))
    if root_type >> 2 != _FLEX_MAP:
        raise ValueError("custom options are not a map")
    values, width = follow_offset(len(data) - 2 - root_width, root_width), 1 << (root_type & 3)
    keys = follow_offset(values - 3 * width, width)
    key_width, count = (read_number(values - index * width, width) for index in (2, 1))
    entries = {}
    for index in range(count):
        key = data[follow_offset(keys + index * key_width, key_width) :].partition(b"\0")[0]
        value_type = read_number(values + count * width + index, 1) >> 2
        if value_type in (_FLEX_INT, _FLEX_UINT, _FLEX_FLOAT, _FLEX_BOOL):
            entries[key.decode()] = read_number(values + index * width, width, value_type)
    return entries
