"""A head's tensors in a graph, as tables with one row per cell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.core.formulas import maximum
from boxwright.core.geometry import LetterboxTransform
from boxwright.core.head import Level, View
from boxwright.fusion.plan import FusionPlan
from boxwright.graph.builder import GraphBuilder, Value, concatenate

_REJECTED_SCORE = -1e4  # Below any threshold, as a logit or a probability, and finite in float16.
_PARAMETER_COUNT = 2 + len(Level(1).get_decode_parameters(0))


def gather_rows(
    plan: FusionPlan, table: Value, row_count: Any, indices: Value, column_count: int
) -> Value:
    """Gather `indices` [batch, n] from `table` [batch, row_count, column_count]."""
    batch_size = plan.fusion.batch
    if batch_size is None or (batch_size > 1 and isinstance(row_count, Value)):
        return table.apply("GatherND", indices.astype(np.int64).reshape(0, -1, 1), batch_dims=1)
    if batch_size > 1:
        indices = indices + np.arange(batch_size)[:, None] * row_count
    return table.reshape(-1, column_count).take(indices, 0)


class HeadTables:
    """The head's tensors as [batch, cell, column], concatenated over all levels."""

    def __init__(
        self,
        plan: FusionPlan,
        tensors: Mapping[str, Value],
        transform: LetterboxTransform,
        row_count: int,
    ) -> None:
        self._plan, self.tensors, self._tables = plan, tensors, dict[Any, Value]()
        self.levels = plan.spec.levels if plan.head.gridded else (Level(1),)
        self.grid_sizes = [level.get_grid_size(transform.input_size) for level in self.levels]
        self.grid_sizes = self.grid_sizes if plan.head.gridded else [(row_count, 1)]
        self._cell_counts = [
            width * height * level.boxes_per_cell
            for level, (width, height) in zip(self.levels, self.grid_sizes, strict=True)
        ]
        self.cell_count = sum(self._cell_counts)

    def gather_field(self, field: str, indices: Value | None = None) -> Value:
        """Return a field of `LevelViews`, for every cell or only for `indices`."""
        views: list[View] = [getattr(level, field) for level in self._plan.head.views]
        first_view, field_width = views[0], self._plan.spec.get_column_count(field, self._plan.head)
        selects_peaks = field == "scores" and self._plan.head.peaks_only
        has_uniform_layout = (
            len({(view.columns, view.start) for view in views}) == 1 and not selects_peaks
        )
        key = tuple(
            replace(view, start=0, activated=False) if has_uniform_layout else (field, view)
            for view in views
        )
        if key not in self._tables:
            parts = [self._flatten_level(view, index) for index, view in enumerate(views)]
            if not has_uniform_layout:
                parts = [
                    part.slice(2, level_view.start, level_view.start + field_width)
                    for part, level_view in zip(parts, views, strict=True)
                ]
            if selects_peaks:
                parts = [self._select_peaks(part, index) for index, part in enumerate(parts)]
            self._tables[key] = concatenate(parts, 1)
        table = self._tables[key]
        columns = first_view.columns if has_uniform_layout else field_width
        if indices is not None:
            table = gather_rows(self._plan, table, self.cell_count, indices, columns)
        return (
            table
            if columns == field_width
            else table.slice(2, first_view.start, first_view.start + field_width)
        )

    def _select_peaks(self, scores: Value, index: int) -> Value:
        """Return a level's `scores` [batch, cell, class], with all but the 3x3 maxima rejected."""
        width, height = self.grid_sizes[index]
        class_count = self._plan.spec.get_column_count("scores", self._plan.head)
        planes = scores.transpose(0, 2, 1).reshape(0, -1, height, width)
        maxima = planes.apply("MaxPool", kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[1, 1])
        maxima = maxima.reshape(0, class_count, -1).transpose(0, 2, 1)
        if not self._plan.fusion.selection.multi_label:  # Only a cell's best class competes.
            maxima = maximum(maxima, scores.max(2))
        return (~(scores < maxima)).where(scores, _REJECTED_SCORE)

    def _flatten_level(self, view: View, index: int) -> Value:
        tensor, columns = self.tensors[view.tensor], view.columns
        anchor_count, count = self.levels[index].boxes_per_cell, self._cell_counts[index]
        sharing_levels = [
            i
            for i, views in enumerate(self._plan.head.views)
            if view.tensor in {level_view.tensor for level_view in views}
        ]
        row_offset = (
            sum(self._cell_counts[i] for i in sharing_levels if i < index)
            if sharing_levels[1:]
            else 0
        )
        if view.layout == "columns":
            rows = tensor.reshape(0, columns, -1)
            return (
                rows.slice(2, row_offset, row_offset + count) if sharing_levels[1:] else rows
            ).transpose(0, 2, 1)
        if sharing_levels[1:]:
            tensor = tensor.reshape(0, -1).slice(
                1, row_offset * columns, (row_offset + count) * columns
            )
        if view.layout == "planes" and anchor_count == 1 and self._plan.head is self._plan.spec.cut:
            tensor = tensor.transpose(0, 2, 3, 1)  # Free in a channels-last runtime.
        elif view.layout == "planes":
            tensor = tensor.reshape(0, anchor_count, columns, -1).transpose(0, 1, 3, 2)
        elif view.layout == "rows_by_cell":
            tensor = tensor.reshape(0, -1, anchor_count, columns).transpose(0, 2, 1, 3)
        return tensor.reshape(0, -1, columns)

    def gather_cell_parameters(self, builder: GraphBuilder, indices: Value) -> list[Value]:
        """Return the cells' column, row and `Level.get_decode_parameters`, each [batch, n, 1]."""
        parts, input_size = [], self._plan.input_size
        if len(self.levels) == 1 == self.levels[0].boxes_per_cell:
            return self._compute_cell_parameters(indices.reshape(0, -1, 1))
        for level, (width, height) in zip(self.levels, self.grid_sizes, strict=True):
            max_grid_size = level.get_grid_size(input_size or self._plan.spec.input.size)
            table = np.empty(
                (level.boxes_per_cell, *max_grid_size[::-1], _PARAMETER_COUNT), np.float32
            )
            table[..., 1], table[..., 0] = np.indices(max_grid_size[::-1])
            parameters = [
                level.get_decode_parameters(anchor, input_size)
                for anchor in range(level.boxes_per_cell)
            ]
            table[..., 2:] = np.reshape(parameters, (level.boxes_per_cell, 1, 1, -1))
            part: Any = table
            if isinstance(width, Value):
                part = (
                    builder.add_constant(table, np.float32).slice(1, 0, height).slice(2, 0, width)
                )
            parts.append(part.reshape(-1, _PARAMETER_COUNT))
        all_levels = concatenate(parts, 0) if isinstance(parts[0], Value) else np.concatenate(parts)
        selected = builder.add_constant(all_levels, np.float32).take(indices, 0)
        return [selected.slice(2, index, index + 1) for index in range(_PARAMETER_COUNT)]

    def _compute_cell_parameters(self, indices: Value) -> list[Value]:
        """A heatmap has one grid, whose table would take megabytes."""
        width: Any = self.grid_sizes[0][0]
        width = width.astype(np.int32) if isinstance(width, Value) else width
        row = indices // width
        parameters = self.levels[0].get_decode_parameters(0, self._plan.input_size)
        return [
            (indices - row * width).astype(np.float32),
            row.astype(np.float32),
            *(indices.builder.add_constant([[[value]]], np.float32) for value in parameters),
        ]
