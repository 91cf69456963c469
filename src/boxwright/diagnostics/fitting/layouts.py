"""Enumerates the ways to read a head's feature maps as boxes and scores."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from boxwright.analysis.map_grids import MapGrid, list_column_splits
from boxwright.core.head import Head, Keypoints, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import MAX_CLASSES, Spec

_MAX_MAPS_PER_GRID, _MAX_KEYPOINT_COUNT, _MAX_BIN_COUNT = 4, 21, 33
_SINGLE_MAP_BIN_COUNTS = (8, 17)


class _Columns(NamedTuple):
    """`fields` maps a LevelViews field to (map index, start column)."""

    fields: dict[str, tuple[int, int]]
    class_count: int
    bin_count: int = 1
    keypoint_count: int = 0


def generate_layouts(grids: list[MapGrid], input_spec: InputSpec) -> Iterator[Spec]:
    """Yields Specs that differ in their views. Their coding and anchors are placeholders."""
    if any(grid.level is None or len(grid.channel_counts) > _MAX_MAPS_PER_GRID for grid in grids):
        return
    for box_counts, widths in list_column_splits(grids):
        levels = tuple(
            replace(grid.level, boxes_per_cell=count)
            for grid, count in zip(grids, box_counts, strict=True)
            if grid.level
        )
        assignments = (
            [*_split_maps(widths), *_split_center_maps(widths)]
            if widths[1:]
            else _split_single_map(widths[0])
        )
        for columns in assignments:
            has_valid_bins = columns.bin_count == 1 or max(box_counts) == 1
            if has_valid_bins and 1 <= columns.class_count <= MAX_CLASSES:
                yield Spec(
                    input_spec,
                    columns.class_count,
                    levels,
                    "distances",
                    columns.bin_count,
                    Head(tuple(_create_views(grid, widths, columns) for grid in grids)),
                    keypoints=(
                        Keypoints(columns.keypoint_count, 2) if columns.keypoint_count else None
                    ),
                )


def _create_views(grid: MapGrid, widths: list[int], columns: _Columns) -> LevelViews:
    names = sorted(grid.channel_counts, key=grid.channel_counts.__getitem__)
    views = {
        field: View(names[index], "planes", widths[index], start)
        for field, (index, start) in columns.fields.items()
    }
    return LevelViews(**views)


def _split_single_map(width: int) -> Iterator[_Columns]:
    for fields, class_count in (
        ({"box": 0, "objectness": 4, "scores": 5}, width - 5),
        ({"objectness": 0, "box": 1, "scores": 5}, width - 5),
        ({"box": 0, "scores": 4}, width - 4),
        ({"scores": 0, "box": width - 4}, width - 4),
    ):
        yield _Columns({field: (0, start) for field, start in fields.items()}, class_count)
    for bin_count in _SINGLE_MAP_BIN_COUNTS:
        class_count = width - 4 * bin_count
        yield _Columns({"scores": (0, 0), "box": (0, class_count)}, class_count, bin_count)


def _split_center_maps(widths: list[int]) -> Iterator[_Columns]:
    """Center offsets and sizes have a map each. Any fourth map is ignored."""
    for box, size, scores in itertools.permutations(range(len(widths)), 3):
        if widths[box] == widths[size] == 2:
            fields = {"box": (box, 0), "size": (size, 0), "scores": (scores, 0)}
            yield _Columns(fields, widths[scores])


def _split_maps(widths: list[int]) -> Iterator[_Columns]:
    """Each map has one role, except that keypoints may follow the box in its map."""
    for box, scores in itertools.permutations(range(len(widths)), 2):
        columns = _Columns({"box": (box, 0), "scores": (scores, 0)}, widths[scores])
        for index in sorted(set(range(len(widths))) - {box, scores}):
            if widths[index] == 1 and "objectness" not in columns.fields:
                columns.fields["objectness"] = (index, 0)
            elif _is_keypoint_width(widths[index]) and not columns.keypoint_count:
                columns.fields["keypoints"] = (index, 0)
                columns = columns._replace(keypoint_count=widths[index] // 2)
            else:
                break
        else:
            for variant in _split_box_map(columns, widths[box]):
                yield variant
                if "objectness" not in variant.fields:
                    yield from _add_background(variant)


def _is_keypoint_width(width: int) -> bool:
    return width % 2 == 0 and 2 <= width // 2 <= _MAX_KEYPOINT_COUNT


def _split_box_map(columns: _Columns, width: int) -> Iterator[_Columns]:
    if width % 4 == 0 and width // 4 <= _MAX_BIN_COUNT:
        yield columns._replace(bin_count=width // 4)
    if _is_keypoint_width(width - 4) and not columns.keypoint_count:
        fields = {**columns.fields, "keypoints": (columns.fields["box"][0], 4)}
        yield columns._replace(fields=fields, keypoint_count=(width - 4) // 2)


def _add_background(columns: _Columns) -> Iterator[_Columns]:
    index, class_count = columns.fields["scores"][0], columns.class_count - 1
    for background_start, scores_start in ((0, 1), (class_count, 0)):
        fields = {"background": (index, background_start), "scores": (index, scores_start)}
        yield columns._replace(fields=columns.fields | fields, class_count=class_count)


def remove_anchors(spec: Spec) -> Spec:
    """Returns the layout of a recognized head, so that no assumed value can reach the fit."""
    levels = tuple(replace(level, anchors=()) for level in spec.levels)
    return replace(spec, levels=levels, coding="distances", outputs=None)
