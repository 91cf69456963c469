"""Locates a head's raw values in the model's outputs, for a tail that does not decode boxes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from boxwright.analysis.probe_result import ProbeResult
from boxwright.analysis.tail import OutputTable, Tail, create_random_maps, find_columns
from boxwright.core.geometry import Size
from boxwright.core.head import Layout, Level, View
from boxwright.graph import structure

# Each layout's axes, outermost first: anchor (a), cell (n) and column (c).
_AXES: dict[Layout, str] = {"planes": "acn", "rows_by_cell": "nac", "rows": "anc", "columns": "can"}


def group_maps_by_grid(probe_result: ProbeResult) -> dict[Size, dict[str, int]]:
    """Returns the channel count of each feature map, by grid size, finest grid first."""
    grids: dict[Size, dict[str, int]] = {}
    for name, value in probe_result.feature_maps.items():
        if value.ndim != 4:
            return {}
        grids.setdefault((value.shape[3], value.shape[2]), {})[name] = value.shape[1]
    return dict(sorted(grids.items(), reverse=True))


def infer_levels(grids: Sequence[Size], input_size: Size) -> list[Level] | None:
    """Returns levels that have these grid sizes, with strides that are powers of two.

    Padded convolutions round a grid up. Pooling rounds it down, perhaps after one convolution.
    """
    strides = [2**power for power in range(1, max(input_size).bit_length() + 1)]
    for padding in (None, 1, 0):
        # The first stride is kept where several give one cell.
        levels = [Level(stride, grid_padding=padding) for stride in reversed(strides)]
        by_grid = {level.get_grid_size(input_size): level for level in levels}
        if all(grid in by_grid for grid in grids):
            return [by_grid[grid] for grid in grids]
    return None


def arrange_values(values: np.ndarray, layout: Layout, box_count: int, columns: int) -> np.ndarray:
    """Returns one level's `values` as [anchor, cell, column], for `box_count` boxes per cell."""
    axes, lengths = _AXES[layout], {"a": box_count, "n": -1, "c": columns}
    table = values.reshape([lengths[axis] for axis in axes])
    return table.transpose([axes.index(axis) for axis in "anc"])


def compute_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


class PassthroughProbe:
    """Runs the tail on synthetic maps, when first asked, and searches its dense outputs."""

    def __init__(self, probe_result: ProbeResult) -> None:
        self._probe_result, self._grids = probe_result, group_maps_by_grid(probe_result)

    @functools.cached_property
    def _maps(self) -> dict[str, np.ndarray]:
        return create_random_maps(self._probe_result, 1)

    @functools.cached_property
    def _outputs(self) -> list[tuple[str, np.ndarray, list[Size]]]:
        """Each output's name, its first frame, and the grids that it concatenates, in order."""
        graph = self._probe_result.graph
        dense_names = structure.find_dense_tensors(graph, list(self._maps))
        names = [port.name for port in graph.outputs if port.name in dense_names]
        tail = Tail(self._probe_result, names)
        results, other_maps = tail(self._maps), create_random_maps(self._probe_result, 2)
        self._probe_result.output_shapes |= {name: value.shape for name, value in results.items()}
        positions: dict[str, list[tuple[int, Size]]] = {name: [] for name in names}
        for grid, channel_counts in self._grids.items():
            changed = tail(self._maps | {name: other_maps[name] for name in channel_counts})
            for name in names:
                indices = np.flatnonzero(changed[name] != results[name])
                positions[name] += [(int(indices[0]), grid)] if indices.size else []
        batch_size = len(self._probe_result.input_tensor)
        return [
            (name, value[:1] if batch_size > 1 else value, [grid for _, grid in sorted(starts)])
            for name, value in results.items()
            if (starts := positions[name])
        ]

    def get_grid_order(self, tensor_names: Sequence[str]) -> list[Size] | None:
        """Returns the order of the grids in these outputs, or None if they disagree."""
        orders = [grids for name, _, grids in self._outputs if name in tensor_names]
        order = next((grids for grids in orders if len(grids) == len(self._grids)), [*self._grids])
        is_consistent = all(grids == sorted(grids, key=order.index) for grids in orders)
        return order if is_consistent else None

    def find_view(
        self,
        source: View,
        width: int,
        box_counts: Mapping[Size, int],
        activation: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> View | None:
        """Returns the output view that equals `width` columns of `source` after `activation`.

        `box_counts` is the number of boxes per cell of every grid.
        """
        values = self._maps[source.tensor]
        grid = (values.shape[3], values.shape[2])
        table = arrange_values(values[0], source.layout, box_counts[grid], source.columns)
        view = find_columns(
            self._create_tables(grid, box_counts),
            table[..., source.start : source.start + width],
            activation,
        )
        return view and replace(view, activated=activation is not None)

    def _create_tables(self, grid: Size, box_counts: Mapping[Size, int]) -> list[OutputTable]:
        tables = []
        for name, value, grids in self._outputs:
            row_counts = [box_counts[size] * math.prod(size) for size in grids]
            columns, remainder = divmod(value.size, sum(row_counts))
            if grid not in grids or remainder:
                continue
            start = sum(row_counts[: grids.index(grid)])
            rows = slice(start, start + row_counts[grids.index(grid)])
            for layout in _AXES:
                view = View(name, layout, columns)
                if view.matches_shape(value.shape, grid, box_counts[grid], sum(row_counts)):
                    part = (
                        value.reshape(columns, -1)[:, rows]
                        if layout == "columns"
                        else value.reshape(-1, columns)[rows]
                    )
                    table = arrange_values(part, layout, box_counts[grid], columns)
                    tables.append(OutputTable(view, table.astype(np.float32)))
        return tables
