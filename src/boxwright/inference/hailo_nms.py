"""Parses Hailo's NMS output: per class, rows of normalized top, left, bottom, right, score."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.head import Head, LevelViews, View

TENSOR_NAME = "by_class"
HEAD = Head(
    (
        LevelViews(
            View(TENSOR_NAME, "rows", 6),
            View(TENSOR_NAME, "rows", 6, 4, activated=True),
            class_id=View(TENSOR_NAME, "rows", 6, 5),
        ),
    ),
    "corners_yx",
    normalised=True,
    gridded=False,
    selected=True,
)


def parse_nms_output(outputs: Any, class_count: int) -> np.ndarray | None:
    """Return float32 [frames, rows, 6] with the class id last, or None for another format."""
    if isinstance(outputs, Mapping) and len(outputs) == 1:
        outputs = next(iter(outputs.values()))
    frames = [_parse_frame(outputs, class_count)]
    if frames[0] is None and isinstance(outputs, list | tuple | np.ndarray) and len(outputs):
        frames = [_parse_frame(outputs[0], class_count)]
        frames += (
            [_parse_frame(frame, class_count) for frame in outputs[1:]]
            if frames[0] is not None
            else []
        )
    parsed_frames = [frame for frame in frames if frame is not None]
    if len(parsed_frames) < len(frames):
        return None
    table = np.zeros(
        (len(parsed_frames), max(sum(map(len, frame)) for frame in parsed_frames), 6), np.float32
    )
    for rows, by_class in zip(table, parsed_frames, strict=True):
        counts = [len(class_rows) for class_rows in by_class]
        rows[: sum(counts), :5] = np.concatenate(by_class)
        rows[: sum(counts), 5] = np.repeat(np.arange(class_count), counts)
    return table


def _parse_frame(frame: Any, class_count: int) -> list[np.ndarray] | None:
    if isinstance(frame, np.ndarray) and frame.ndim == 1 and frame.dtype == np.float32:
        return _unpack_buffer(frame, class_count)
    if not isinstance(frame, list | tuple) or len(frame) != class_count:
        return None
    if not all(
        isinstance(class_rows, np.ndarray) and (class_rows.shape[1:] == (5,) or not class_rows.size)
        for class_rows in frame
    ):
        return None
    return [class_rows.reshape(-1, 5) for class_rows in frame]


def _unpack_buffer(buffer: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Split a buffer that has, for each class, a row count and then the rows, without padding."""
    by_class, start = [], 0
    for class_id in range(class_count):
        count = float(buffer[start]) if start < len(buffer) else -1.0
        if not (count.is_integer() and 0 <= 5 * count < len(buffer) - start):
            raise Error(
                f"This flat output is not Hailo's by-class NMS buffer for {class_count} classes: "
                f"the count of class {class_id} is {count}. Do not flatten feature maps."
            )
        end = start + 1 + 5 * int(count)
        by_class.append(buffer[start + 1 : end].reshape(-1, 5))
        start = end
    return by_class
