"""Single-scale HOG: the descriptor or the SVM score of each window."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.classic.cpu_scanner import HostScanner
from boxwright.classic.hog_file import Hog
from boxwright.classic.pipeline import get_scan_plan
from boxwright.classic.scan_plan import ScanPlan, compute_hog_strides, create_hog_plan
from boxwright.classic.search import SearchOptions
from boxwright.core.frame import Frame


def _create_plan(
    hog: Hog, options: SearchOptions, frame: Frame, parallelism: int, locations: Any
) -> tuple[ScanPlan, Any]:
    """Return the plan and, with `locations`, a mask of those inside the padded frame."""
    if locations is None or not len(locations):
        return get_scan_plan(hog, options, frame.size, parallelism), None
    corners, padding = (
        np.array(locations, np.int64).reshape(-1, 2),
        compute_hog_strides(hog, options)[2],
    )
    is_inside = ((corners >= -padding) & (corners + hog.window <= padding + frame.size)).all(1)
    return create_hog_plan(hog, options, frame.size, parallelism, corners[is_inside]), is_inside


def score_windows(
    scanner: HostScanner, hog: Hog, options: SearchOptions, frame: Frame, locations: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top left corners and the scores of the windows that pass the threshold."""
    plan, _ = _create_plan(hog, options, frame, scanner.parallelism, locations)
    scanner.preprocess(frame, plan)
    scanner.scan()
    hits = scanner.get_hits()
    return plan.compute_boxes(hits)[:, :2], hits["score"]


def compute_descriptors(
    scanner: HostScanner, hog: Hog, options: SearchOptions, frame: Frame, locations: Any
) -> np.ndarray:
    """Return float32 [windows, hog.length]. A location outside the frame gets zeros."""
    if len(hog.coefficients):
        hog = replace(hog, coefficients=hog.coefficients[:0])
    (plan, is_inside), (stride, grid, _) = (
        _create_plan(hog, options, frame, 1, locations),
        compute_hog_strides(hog, options),
    )
    scanner.preprocess(frame, plan)
    (step_x, step_y), (block_x, block_y) = stride // grid, hog.block_stride // grid
    parts = [np.empty((0, hog.length), np.float32)]
    for index, band in enumerate(plan.bands):
        y, x, column, row = np.ix_(
            *map(np.arange, (band["window_rows"], band["window_columns"], *hog.blocks))
        )
        blocks = scanner.compute_blocks(index)[
            y * step_y + row * block_y, :, x * step_x + column * block_x
        ]
        parts.append(blocks.reshape(-1, hog.length))
    if is_inside is None:
        return np.concatenate(parts)
    descriptors = np.zeros((len(is_inside), hog.length), np.float32)
    descriptors[is_inside] = np.concatenate(parts)
    return descriptors
