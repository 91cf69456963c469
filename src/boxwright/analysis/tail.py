"""Runs a model's tail on synthetic feature maps, and splits its outputs by level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from boxwright.analysis.probe_result import ProbeResult
from boxwright.backends.probe import Probe, Tensors
from boxwright.core.geometry import Size
from boxwright.core.head import Layout, View
from boxwright.graph import structure
from boxwright.graph.base import QUANTIZATION_OPS, Port, Subgraph

_LAYOUTS: tuple[Layout, ...] = ("planes", "rows", "columns", "rows_by_cell")
_SAMPLED_CELL_COUNT = 48


class Tail:
    """Maps the head's feature maps to `outputs`, skipping a quantized model's rounding."""

    def __init__(self, probe_result: ProbeResult, outputs: Sequence[str]) -> None:
        graph, self._feature_maps = probe_result.graph, probe_result.feature_maps
        self._outputs = outputs
        computed_names = [name for name in outputs if name not in self._feature_maps]
        # A dynamic export builds its grids from the shapes of tensors inside the body.
        shapes = {}
        for node in graph.nodes:
            if node.op == "Shape" and node.inputs[0] in probe_result.shapes:
                axes = slice(node.attributes.get("start"), node.attributes.get("end"))
                shapes[node.outputs[0]] = np.array(
                    probe_result.shapes[node.inputs[0]][axes], np.int64
                )
        ports = [
            Port(name, value.shape, value.dtype.name) for name, value in self._feature_maps.items()
        ]
        self.subgraph = subgraph = Subgraph(
            ports, computed_names, constants=shapes, skip_quantization=True
        )
        ops = {node.op for node in graph.find_subgraph_nodes(subgraph)}
        # Quantized grids and strides are off by a fraction of a cell.
        self.is_quantized = not ops.isdisjoint(QUANTIZATION_OPS | {"DynamicQuantizeLinear"})
        self.is_quantized |= graph.is_dequantized
        self._probe: Any = Probe(graph.extract(subgraph)) if computed_names else lambda _: {}

    def __call__(self, feature_maps: Mapping[str, np.ndarray]) -> Tensors:
        feeds = {
            name: value.astype(self._feature_maps[name].dtype)
            for name, value in feature_maps.items()
        }
        results = {**feeds, **self._probe(feeds)}
        return {name: results[name] for name in self._outputs}


def create_random_maps(probe_result: ProbeResult, seed: int) -> Tensors:
    rng = np.random.default_rng(seed)
    return {
        name: rng.uniform(-3, 3, value.shape).astype(value.dtype).astype(np.float32)
        for name, value in probe_result.feature_maps.items()
    }


class LevelSegment(NamedTuple):
    """One level's cells in a tensor. `values` is the tensor's entire first frame, flattened."""

    tensor: str
    shape: tuple[int, ...]
    values: np.ndarray
    cell_offset: int
    total_cells: int


class OutputTable(NamedTuple):
    """`values` are [anchor, cell, column]."""

    view: View
    values: np.ndarray


@dataclass
class LevelProbe:
    """One grid's synthetic maps, as [channel, cell], and its segments of the tail's outputs."""

    stride: int
    grid: Size
    synthetic_maps: dict[str, np.ndarray]
    segments: list[LevelSegment]

    def generate_tables(self, anchor_count: int) -> Iterator[OutputTable]:
        """Yields this level's values under each layout that the tail's output shapes allow."""
        cell_count = self.grid[0] * self.grid[1]
        for tensor, shape, values, cell_offset, total_cells in self.segments:
            columns, remainder = divmod(values.size, total_cells * anchor_count)
            if remainder:
                continue
            row_range = slice(cell_offset * anchor_count, (cell_offset + cell_count) * anchor_count)
            rows = values.reshape(-1, columns)[row_range]
            values_by_layout = {
                "planes": rows.reshape(anchor_count, columns, cell_count).transpose(0, 2, 1),
                "rows": rows.reshape(anchor_count, cell_count, columns),
                "columns": values.reshape(columns, -1)
                .T[row_range]
                .reshape(anchor_count, cell_count, columns),
                "rows_by_cell": rows.reshape(cell_count, anchor_count, columns).transpose(1, 0, 2),
            }
            for layout in _LAYOUTS:
                view = View(tensor, layout, columns)
                if view.matches_shape(shape, self.grid, anchor_count, total_cells * anchor_count):
                    yield OutputTable(view, values_by_layout[layout])


def find_columns(
    tables: Sequence[OutputTable], source: np.ndarray, activation: Any = None
) -> View | None:
    """Finds the columns equal to `source` [anchor, cell, column], after any `activation`."""
    cells = np.linspace(0, source.shape[1] - 1, _SAMPLED_CELL_COUNT).astype(int)
    expected, width = (
        activation(source[:, cells]) if activation else source[:, cells],
        source.shape[2],
    )
    for view, values in tables:
        values = values[:, cells]
        first_column_errors = np.abs(values - expected[..., :1]).max((0, 1))
        for start in np.flatnonzero(first_column_errors[: max(view.columns - width + 1, 0)] < 0.01):
            if np.allclose(values[..., start : start + width], expected, rtol=0, atol=0.01):
                return replace(view, start=int(start))
    return None


def infer_stride(grid: Size, size: Size) -> int | None:
    ratio = size[0] / grid[0]
    for stride in (2 ** round(np.log2(max(ratio, 1))), round(ratio)):
        if stride and all(
            -(-side // stride) == cells for side, cells in zip(size, grid, strict=True)
        ):
            return int(stride)
    return None


def probe_levels(
    probe_result: ProbeResult, prototypes: str | None
) -> tuple[list[LevelProbe], bool]:
    """Returns the levels in the tail's concatenation order, and whether the tail is quantized.

    The list is empty if the feature maps are not grids over the input.
    """
    grids: dict[Size, list[str]] = {}
    for name, value in probe_result.feature_maps.items():
        if name == prototypes:
            continue
        if value.ndim != 4 or not infer_stride(value.shape[:1:-1], probe_result.input_spec.size):
            return [], False
        grids.setdefault(value.shape[:1:-1], []).append(name)
    tail = Tail(
        probe_result,
        structure.find_dense_tensors(probe_result.graph, list(probe_result.feature_maps)),
    )
    base_maps, other_maps = create_random_maps(probe_result, 1), create_random_maps(probe_result, 2)
    results = tail(base_maps)
    probe_result.output_shapes |= {name: value.shape for name, value in results.items()}

    def flatten_first_frame(value: np.ndarray) -> np.ndarray:
        return (value[0] if value.ndim > 2 else value).astype(np.float32).ravel()

    # Changing one level's maps shows which tensors hold that level, and at what offset.
    positions: dict[str, list[tuple[float, Size]]] = {name: [] for name in results}
    for grid, names in grids.items():
        replaced_maps = {
            name: np.concatenate([other_maps[name][:1], base_maps[name][1:]]) for name in names
        }
        for name, value in tail({**base_maps, **replaced_maps}).items():
            difference = np.abs(flatten_first_frame(value) - flatten_first_frame(results[name]))
            # A dynamic quantizer's scale couples the levels, but only slightly.
            changed = np.flatnonzero(
                difference > 0.1 * tail.is_quantized * (1 + np.abs(flatten_first_frame(value)))
            )
            if changed.size:
                positions[name].append((changed[0], grid))

    levels = {}
    for grid in sorted(grids, reverse=True):
        level_maps = {
            name: base_maps[name][0].reshape(-1, grid[0] * grid[1]) for name in grids[grid]
        }
        levels[grid] = LevelProbe(
            infer_stride(grid, probe_result.input_spec.size) or 0, grid, level_maps, []
        )
    order = list(levels)
    for name, level_positions in positions.items():
        tensor_grids = [grid for _, grid in sorted(level_positions)]
        order = tensor_grids if len(tensor_grids) == len(order) else order
        cell_counts = [width * height for width, height in tensor_grids]
        for index, grid in enumerate(tensor_grids):
            values = flatten_first_frame(results[name])
            segment = LevelSegment(
                name, results[name].shape, values, sum(cell_counts[:index]), sum(cell_counts)
            )
            levels[grid].segments.append(segment)
    return [levels[grid] for grid in order], tail.is_quantized
