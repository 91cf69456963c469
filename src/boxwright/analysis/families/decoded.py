"""YOLO models that cannot be cut, recognized by decoded boxes that follow a grid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from boxwright.analysis.box_fit import generate_corner_candidates
from boxwright.analysis.box_lists import are_fractions
from boxwright.analysis.families.family import Family
from boxwright.analysis.families.yolo import YOLOX
from boxwright.analysis.hints import Hints
from boxwright.analysis.probe_result import ProbeResult
from boxwright.backends.probe import Tensors
from boxwright.core.head import Head, Layout, Level, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec

_STRIDES = (4, 8, 16, 32, 64, 128)


def _generate_pyramids(input_spec: InputSpec, box_count: int) -> Iterator[list[Level]]:
    for first, end in itertools.combinations(range(len(_STRIDES) + 1), 2):
        for boxes_per_cell, direction in itertools.product((1, 3), (1, -1)):
            levels = [Level(stride, boxes_per_cell) for stride in _STRIDES[first:end][::direction]]
            if (
                boxes_per_cell
                * sum(np.prod(level.get_grid_size(input_spec.size)) for level in levels)
                == box_count
            ):
                yield levels


def _follows_grid(corners: np.ndarray, levels: list[Level], input_spec: InputSpec) -> bool:
    """Whether nearly every box contains, or is close to, the center of its own cell."""
    cells = np.array(
        [
            (x + 0.5, y + 0.5, level.stride)
            for level in levels
            for _ in range(level.boxes_per_cell)
            for y, x in np.ndindex(level.get_grid_size(input_spec.size)[::-1])
        ]
    )
    cell_centers, stride = cells[:, :2] * cells[:, 2:], cells[:, 2:]
    low, high = (
        np.minimum(corners[:, :2], corners[:, 2:]),
        np.maximum(corners[:, :2], corners[:, 2:]),
    )
    is_near = (low - 4 * stride <= cell_centers) & (cell_centers <= high + 4 * stride)
    is_centered = np.median(np.abs((low + high) / 2 - cell_centers) / stride) < 2
    return bool(
        is_near.all(1).mean() > 0.98
        and is_centered
        and (corners[:, 2:] >= corners[:, :2]).mean() > 0.4
    )


def match_decoded_yolo(probe_result: ProbeResult, outputs: Tensors, hints: Hints) -> Spec | None:
    (name, value), input_spec = next(iter(outputs.items())), probe_result.input_spec
    if value.ndim != 3 or len(outputs) > 1:
        return None
    first_frame = value[0].astype(np.float32)
    tables: dict[Layout, np.ndarray] = {"rows": first_frame, "columns": first_frame.T}
    for layout, rows in tables.items():
        column_count = rows.shape[1]
        if column_count < 5 or not are_fractions(rows[:, 4:]):
            continue
        candidates = list(generate_corner_candidates(rows[:, :4], input_spec.size))
        candidates.sort(key=lambda candidate: candidate[0] != "centre_size")
        for levels, (form, is_normalized, corners) in itertools.product(
            _generate_pyramids(input_spec, len(rows)), candidates
        ):
            if not _follows_grid(corners, levels, input_spec):
                continue
            matches_class_count = hints.class_count in (column_count - 4, column_count - 5)
            # Exporters write rows where there is objectness, and columns where there is none.
            has_objectness = (
                hints.class_count == column_count - 5
                if matches_class_count
                else layout == "rows" and column_count > 5
            )
            box = View(name, layout, column_count)
            objectness = replace(box, start=4, activated=True) if has_objectness else None
            views = LevelViews(
                box, replace(box, start=4 + has_objectness, activated=True), objectness
            )
            is_yolox = has_objectness and levels[0].boxes_per_cell == 1
            family = YOLOX if is_yolox else Family("decoded YOLO")
            head = Head((views,) * len(levels), form, is_normalized)
            spec = Spec(
                family.create_input_spec(probe_result),
                column_count - views.scores.start,
                tuple(levels),
                outputs=head,
                family="decoded YOLO",
                origins=family.get_origins(probe_result),
            )
            return spec.with_origin("probed" if matches_class_count else "assumed", "layout")
    return None
