"""Locates a level's keypoints in the tail's outputs, and fits their coding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.analysis.tail import LevelProbe, OutputTable
from boxwright.core import formulas
from boxwright.core.head import Keypoints, Level, View

_SAMPLED_CELL_COUNT = 48


def decode_keypoints(keypoints: Keypoints, level: Level, raw: np.ndarray, cell: Any) -> np.ndarray:
    """Returns pixels [anchor, cell, point, 2] for raw values of the same shape."""
    unit = np.reshape(level.anchors, (-1, 1, 1, 2)) if keypoints.by_anchor else level.stride
    cell_xy = np.stack(cell, -1).reshape(-1, 1, 2)
    return formulas.decode_keypoint(
        raw, cell_xy, level.stride, unit, (keypoints.gain, keypoints.offset)
    )


def fit_keypoints(
    tables: Sequence[OutputTable],
    raw: np.ndarray,
    level_probe: LevelProbe,
    level: Level,
    unit: Any,
    is_quantized: bool,
) -> tuple[View, Keypoints, bool] | None:
    """Returns (view, coding, whether the tail decodes them). `raw` is [anchor, cell, column]."""
    cells = np.unique(np.linspace(0, raw.shape[1] - 1, _SAMPLED_CELL_COUNT).astype(int))
    raw, cell_xy, width = raw[:, cells], np.divmod(cells, level_probe.grid[0])[::-1], raw.shape[2]
    design_matrix = np.column_stack([raw[0, :, 0], np.ones(len(cells))])
    tolerance = (0.25 + is_quantized * 4) * level.stride / 8
    for view, values in tables:
        values = values[:, cells]
        # Treat each column as the first x, and regress its offset in cells on the raw value.
        first_x = values[0, :, : max(view.columns - width + 1, 0)]
        cell_offsets = np.nan_to_num(first_x * unit[0] / level.stride - cell_xy[0][:, None])
        coefficients = np.linalg.lstsq(design_matrix, cell_offsets, rcond=None)[0]
        is_linear = (
            np.abs(design_matrix @ coefficients - cell_offsets).max(0) * level.stride < tolerance
        )
        is_raw = np.abs(first_x - raw[0, :, :1]).max(0) < 0.01
        for start in np.flatnonzero(is_linear | is_raw).tolist():
            for columns in (count for count in (3, 2) if width % count == 0):
                shape = (*raw.shape[:2], -1, columns)
                raw_points, actual = (
                    raw.reshape(shape),
                    values[..., start : start + width].reshape(shape),
                )
                is_activated = columns == 3 and _are_close(
                    actual[..., 2], formulas.sigmoid(raw_points[..., 2])
                )
                if not (is_activated or _are_close(actual[..., 2:], raw_points[..., 2:])):
                    continue
                keypoint_view, keypoints = (
                    replace(view, start=start, activated=is_activated),
                    Keypoints(width // columns, columns),
                )
                if _are_close(actual[..., :2], raw_points[..., :2]):
                    return keypoint_view, keypoints, False
                for coding in _list_codings(keypoints, level, *coefficients[:, start]):
                    expected = decode_keypoints(coding, level, raw_points[..., :2], cell_xy)
                    if np.allclose(
                        actual[..., :2] * unit, expected, 0.002 + is_quantized * 0.01, tolerance
                    ):
                        return keypoint_view, coding, True
    return None


def _are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(actual, expected, 0, 0.01)


def _list_codings(
    keypoints: Keypoints, level: Level, slope: float, offset: float
) -> list[Keypoints]:
    """`slope` is in cells. Exports use round numbers, which quantized constants perturb."""
    keypoints = replace(keypoints, offset=round(float(offset) * 4) / 4 + 0.0)
    codings = [replace(keypoints, gain=round(float(slope), 1))]
    if level.anchors:
        gain = round(float(slope * level.stride / level.anchors[0][0]), 1)
        codings.append(replace(keypoints, gain=gain, by_anchor=True))
    return codings
