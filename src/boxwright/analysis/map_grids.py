"""Groups a head's feature maps by grid, with no assumption about what their channels hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from boxwright.analysis.passthrough import infer_levels
from boxwright.core.geometry import Size
from boxwright.core.head import Level

_MAX_BOXES_PER_CELL = 24


class MapGrid(NamedTuple):
    """The maps with `size` cells, in graph order. `level` is None if no stride gives `size`."""

    size: Size
    level: Level | None
    channel_counts: dict[str, int]


def group_maps(shapes: Mapping[str, tuple[int, ...]], input_size: Size) -> list[MapGrid]:
    """Returns the grids of the NCHW tensors in `shapes`, finest first."""
    grids: dict[Size, dict[str, int]] = {}
    for name, shape in shapes.items():
        if len(shape) == 4 and all(shape):
            grids.setdefault((shape[3], shape[2]), {})[name] = shape[1]
    sizes = sorted(grids, key=math.prod, reverse=True)
    levels: list[Level | None] = [*(infer_levels(sizes, input_size) or ())]
    levels = levels or [_infer_level(size, input_size) for size in sizes]
    return [MapGrid(size, level, grids[size]) for size, level in zip(sizes, levels, strict=True)]


def _infer_level(grid_size: Size, input_size: Size) -> Level | None:
    """Allows a stride that is not a power of two."""
    level = Level(-(-input_size[0] // grid_size[0]))
    return level if level.get_grid_size(input_size) == grid_size else None


def list_column_splits(grids: list[MapGrid]) -> list[tuple[list[int], list[int]]]:
    """Returns each (boxes per cell by grid, ascending columns per box by map) that fits `grids`."""
    channel_counts = [sorted(grid.channel_counts.values()) for grid in grids]
    splits = []
    for box_count in range(1, _MAX_BOXES_PER_CELL + 1) if grids else ():
        widths = [count // box_count for count in channel_counts[0]]
        box_counts = [sum(counts) // max(sum(widths), 1) for counts in channel_counts]
        if channel_counts == [[width * count for width in widths] for count in box_counts]:
            splits.append((box_counts, widths))
    return splits
