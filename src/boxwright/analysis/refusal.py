"""Explains why a head is not recognized: what it has, the nearest family, and the next command."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from boxwright.analysis.map_grids import MapGrid, group_maps, list_column_splits
from boxwright.analysis.probe_result import ProbeResult
from boxwright.backends.probe import Tensors
from boxwright.core.errors import UnknownHeadError
from boxwright.graph import structure

_MAX_LISTED_ITEMS = 9
_LAYOUT_OPS = {"Reshape", "Transpose", "Concat", "Identity", "Squeeze", "Unsqueeze", "Flatten"}


class _HeadSignature(NamedTuple):
    """`box_widths` are the column counts that a family's box map can have, for each box."""

    name: str
    grid_counts: range
    map_counts: range
    box_counts: range
    box_widths: Collection[int]


_SIGNATURES = (
    _HeadSignature("SSD", range(2, 8), range(2, 3), range(2, 10), (4,)),
    _HeadSignature("RetinaFace", range(3, 6), range(3, 4), range(2, 4), (4,)),
    _HeadSignature("BlazeFace", range(2, 4), range(2, 3), range(2, 7), range(8, 25, 2)),
    _HeadSignature("YOLOv3 or YOLOv5", range(2, 5), range(1, 2), range(3, 4), range(6, 9999)),
    _HeadSignature("YOLOX", range(3, 5), range(3, 4), range(1, 2), (4,)),
    _HeadSignature("YOLOv8 or PicoDet", range(3, 6), range(2, 3), range(1, 2), range(4, 133, 4)),
    _HeadSignature("NanoDet", range(3, 5), range(1, 2), range(1, 2), range(13, 9999)),
    _HeadSignature("CenterNet", range(1, 2), range(3, 5), range(1, 2), (2,)),
)


class _Comparison(NamedTuple):
    family: str
    differences: list[str]
    box_counts: list[int]
    widths: list[int]


def create_refusal(probe_result: ProbeResult, outputs: Tensors) -> UnknownHeadError:
    """`outputs` are the model's outputs for a synthetic input."""
    graph, (width, height) = probe_result.graph, probe_result.input_spec.size
    shapes = {name: value.shape for name, value in probe_result.feature_maps.items()}
    grids = [grid for grid in group_maps(shapes, (width, height)) if grid.level]
    has_grids = any(grid.size != (1, 1) for grid in grids)
    lines = [
        "This model's outputs are not those of any supported detector.",
        f"Outputs for a synthetic {width}x{height} input: "
        f"{_join_items(_describe_output(*item) for item in outputs.items())}.",
    ]
    comparison = _find_nearest_family(grids) if has_grids else None
    if has_grids:
        lines.append(f"Grids at its last convolutions: {_join_items(map(_describe_grid, grids))}.")
    if comparison:
        lines += _describe_comparison(comparison, probe_result)
    else:
        lines.append(_describe_ungridded_outputs(probe_result, outputs, has_grids))
    path = shlex.quote(str(graph.files[0])) if graph.files else "MODEL"
    command = f"boxwright doctor {path} PHOTOS -o spec.json"
    lines.append(
        f"To fit a Spec from 12 or more images of its objects, run: {command}\n"
        "Then pass --spec spec.json."
        if comparison
        else "If it is a detector, describe its head in a Spec file (docs/spec.md) and pass that "
        f"with --spec. To check it for numeric faults, run: {command}"
    )
    return UnknownHeadError("\n".join(lines))


def _join_items(items: Iterable[object], separator: str = "; ") -> str:
    texts = [str(item) for item in items]
    omitted_count = len(texts) - _MAX_LISTED_ITEMS
    return separator.join(
        texts[:_MAX_LISTED_ITEMS] + [f"and {omitted_count} more"] * (omitted_count > 0)
    )


def _describe_output(name: str, value: np.ndarray) -> str:
    finite = value[np.isfinite(value)].astype(float)
    if not finite.size:
        return f"{name} {list(value.shape)}, {'not finite' if value.size else 'empty'}"
    return f"{name} {list(value.shape)}, {finite.min():.3g} to {finite.max():.3g}"


def _describe_grid(grid: MapGrid) -> str:
    channel_counts = _join_items(grid.channel_counts.values(), "+")
    stride = grid.level and grid.level.stride
    return f"{grid.size[0]}x{grid.size[1]} (stride {stride}, {channel_counts} channels)"


def _list_differences(
    signature: _HeadSignature, grid_count: int, box_counts: list[int], widths: list[int]
) -> Iterator[str]:
    for noun, actual, expected in (
        ("grids", [grid_count], signature.grid_counts),
        ("maps per grid", [len(widths)], signature.map_counts),
        ("boxes per cell", box_counts, signature.box_counts),
    ):
        if unexpected := sorted(set(actual) - set(expected)):
            expected_text = " to ".join(map(str, sorted({expected[0], expected[-1]})))
            yield f"{noun}: {_join_items(unexpected, ', ')}, expected {expected_text}"
    if not any(width in signature.box_widths for width in widths):
        yield f"no map has the column count of its boxes (at least {min(signature.box_widths)})"


def _find_nearest_family(grids: list[MapGrid]) -> _Comparison | None:
    comparisons = [
        _Comparison(signature.name, [*_list_differences(signature, len(grids), *split)], *split)
        for signature in _SIGNATURES
        for split in list_column_splits(grids)
        if sum(split[1]) > 4
    ]
    return min(comparisons, key=lambda item: len(item.differences), default=None)


def _describe_comparison(comparison: _Comparison, probe_result: ProbeResult) -> list[str]:
    graph = probe_result.graph
    tail = structure.find_tail_nodes(graph, list(probe_result.feature_maps))
    ops = sorted({node.op for node in tail if graph.get_activation_inputs(node)} - _LAYOUT_OPS)
    if comparison.differences:
        difference = f"It differs in {'; '.join(comparison.differences)}."
    elif set(ops) <= {"Sigmoid", "Softmax", "Cast", "Shape", "Gather"}:
        difference = (
            "The shapes match, but the file does not decode its boxes, and no known column order, "
            "box coding or set of priors applies."
        )
    else:
        difference = (
            "The shapes match, but the operators after the last convolutions "
            f"({_join_items(ops, ', ')}) "
            "compute no known decoding."
        )
    return [
        f"That can be {_join_items(comparison.box_counts, ', ')} boxes per cell, with "
        f"{_join_items(comparison.widths, '+')} columns per box.",
        f"Nearest family: {comparison.family}. {difference}",
    ]


def _describe_ungridded_outputs(
    probe_result: ProbeResult, outputs: Tensors, has_grids: bool
) -> str:
    shapes = [[length for length in value.shape[1:] if length > 1] for value in outputs.values()]
    if all(len(shape) < 2 for shape in shapes) and len(shapes) == 1:
        return "One vector per image is the output of a classifier, which gives no boxes."
    if structure.has_decoder(probe_result.graph):
        return (
            "Nearest family: DETR, as attention follows the last convolutions. Expected "
            "[1, queries, 4] boxes from 0 to 1, and [1, queries, classes] scores."
        )
    if any(len(shape) == 2 and 4 <= shape[1] <= 7 for shape in shapes):
        return (
            "Nearest family: a list of detections. Expected four box columns, a score column from "
            "0 to 1 and an integer class column, but no order of these columns matches."
        )
    if has_grids:
        return (
            "No family is near: a detector has at least 4 box columns and a score for each box, "
            "in the same ratio on every grid. These may be segmentation or feature maps."
        )
    return "No family is near: no output derives from a grid of convolution outputs."
