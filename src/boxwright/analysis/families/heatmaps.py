"""CenterNet and CenterFace: class heatmaps on one grid, with a size map and an offset map."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from boxwright.analysis.box_lists import infer_list_head
from boxwright.analysis.families.conventions import adopt_frame_size, assume_coco_labels
from boxwright.analysis.families.family import Family
from boxwright.analysis.hints import Hints
from boxwright.analysis.passthrough import PassthroughProbe, group_maps_by_grid, infer_levels
from boxwright.analysis.probe_result import ProbeResult
from boxwright.analysis.tail import Tail, create_random_maps
from boxwright.backends.probe import Tensors
from boxwright.core.errors import Error
from boxwright.core.formulas import compute_corners, sigmoid
from boxwright.core.geometry import Size
from boxwright.core.head import Head, Keypoints, Level, LevelViews, View
from boxwright.core.selection import Selection
from boxwright.core.spec import Spec
from boxwright.graph import structure

_CENTERNET = Family(
    "CenterNet",
    "prior_linear",
    {"channels": "bgr", "mean": (0.408, 0.447, 0.47), "std": (0.289, 0.274, 0.278), "pad": 0.0},
    cell_centre=0,
)
_TENSORFLOW_CENTERNET = replace(
    _CENTERNET, name="CenterNet (TensorFlow)", input_defaults={"fit": "stretch"}
)
_CENTERFACE = Family(
    "CenterFace", "prior_exp", {"fit": "stretch"}, normalized_defaults={"fit": "stretch"}
)
_LANDMARKS = Keypoints(5, 2, by_box=True)
_CENTERNET_SELECTION = Selection("top_k", max_det=100, multi_label=True)
# On noise, a heatmap's logits are below this, and an offset is near the mean of its targets.
_MAX_HEATMAP_MEAN = -1.0
_MAX_OFFSET_ERROR = 0.3


def match_heatmaps(probe_result: ProbeResult, hints: Hints) -> Spec | None:
    grids = group_maps_by_grid(probe_result)
    if len(grids) != 1:
        return None
    ((grid, channel_counts),) = grids.items()
    levels = infer_levels([grid], probe_result.input_spec.size)
    if levels is None or not (cut := _assign_maps(probe_result, channel_counts, hints)):
        return None
    family = _CENTERFACE if cut.keypoints else _CENTERNET
    level = replace(levels[0], cell_centre=family.cell_centre)
    views = _find_output_views(probe_result, cut, grid)
    if views.keys() | {"scores"} != cut.to_dict().keys():
        return None if cut.keypoints else _match_decoding_tail(probe_result, cut, level)
    tail = structure.find_tail_nodes(probe_result.graph, list(probe_result.feature_maps))
    if "scores" not in views and not any(node.op == "MaxPool" for node in tail):
        return None
    offset_mean = _compute_mean(probe_result, cut.box.tensor)
    is_offset_expected = abs(offset_mean + family.cell_centre - 0.5) < _MAX_OFFSET_ERROR
    if not is_offset_expected and cut.box.tensor not in hints.box_tensors:
        raise Error(
            f"This model has {family.name}'s outputs, but {cut.box.tensor} has a mean of "
            f"{offset_mean:.2f}; expected offsets near {0.5 - family.cell_centre:g}. Name the "
            "offset map with --box-tensors, or describe the head in a Spec file for --spec."
        )
    head = Head((cut,), y_first=family is _CENTERFACE, peaks_only=family is _CENTERNET)
    outputs = replace(head, views=(LevelViews(**views),)) if "scores" in views else None
    spec = _create_spec(probe_result, family, level, head, outputs)
    if family is _CENTERNET:  # Its ports differ in the order and the unit of the size columns.
        return spec.with_origin("assumed", "layout", "coding")
    spec = spec.with_origin("probed", "layout").with_origin("assumed", "coding", "keypoints")
    return adopt_frame_size(spec, probe_result, hints)


def _create_spec(
    probe_result: ProbeResult, family: Family, level: Level, cut: Head, outputs: Head | None
) -> Spec:
    spec = Spec(
        family.create_input_spec(probe_result),
        cut.views[0].scores.columns,
        (level,),
        family.coding,
        cut=cut,
        outputs=outputs,
        selection=_CENTERNET_SELECTION if cut.peaks_only else Selection(),
        family=family.name,
        origins=family.get_origins(probe_result),
        keypoints=_LANDMARKS if cut.views[0].keypoints else None,
    )
    return assume_coco_labels(spec)


def _compute_mean(probe_result: ProbeResult, name: str) -> float:
    return float(probe_result.feature_maps[name].mean(dtype=np.float32))


def _assign_maps(
    probe_result: ProbeResult, channel_counts: dict[str, int], hints: Hints
) -> LevelViews | None:
    """Two maps have two channels. Of those, the sizes have the larger mean."""
    means = {name: _compute_mean(probe_result, name) for name in channel_counts}
    scores, *others = (
        View(name, "planes", channel_counts[name]) for name in sorted(means, key=means.__getitem__)
    )
    pairs = [view for view in others if view.columns == 2]
    extras = [view for view in others if view.columns != 2]
    has_landmarks = [view.columns for view in (scores, *extras)] == [1, 2 * _LANDMARKS.count]
    if (
        len(pairs) != 2
        or means[scores.tensor] > _MAX_HEATMAP_MEAN
        or (extras and not has_landmarks)
    ):
        return None
    offset, size = sorted(
        pairs, key=lambda view: (view.tensor not in hints.box_tensors, abs(means[view.tensor]))
    )
    return LevelViews(offset, scores, keypoints=extras[0] if extras else None, size=size)


def _find_output_views(probe_result: ProbeResult, cut: LevelViews, grid: Size) -> dict[str, View]:
    """Returns the fields that the tail passes through, by name."""
    probe, views = PassthroughProbe(probe_result), {}
    for field, source in cut.to_dict().items():
        view = probe.find_view(source, source.columns, {grid: 1})
        if view is None and field == "scores":
            view = probe.find_view(source, source.columns, {grid: 1}, sigmoid)
        if view:
            views[field] = view
    return views


def _match_decoding_tail(probe_result: ProbeResult, cut: LevelViews, level: Level) -> Spec | None:
    """Plants one peak, whose box in the tail's list shows the order of the columns."""
    assert cut.size is not None
    size, graph = probe_result.input_spec.size, probe_result.graph
    maps = create_random_maps(probe_result, 1)
    grid = level.get_grid_size(size)
    column, row = grid[0] // 2, grid[1] // 3
    offset, extent = np.array([0.25, 0.75]), np.array([1.5, 2.5])
    maps[cut.scores.tensor] -= 9
    maps[cut.scores.tensor][:, -1, row, column] = 3
    maps[cut.size.tensor] = np.abs(maps[cut.size.tensor])
    maps[cut.box.tensor][:, :, row, column], maps[cut.size.tensor][:, :, row, column] = (
        offset,
        extent,
    )
    outputs = Tail(probe_result, [port.name for port in graph.outputs])(maps)
    units = {
        "cells": (1, 1),
        "pixels": (level.stride,) * 2,
        "normalized": np.reciprocal(grid, dtype=float),
    }
    size_gains = (1.0, 2.0, 1 / level.stride)  # The cut may hold half sizes, or pixels.
    for y_first, size_gain, unit, is_output_y_first in itertools.product(
        (False, True), size_gains, units, (False, True)
    ):
        step = -1 if y_first else 1
        corners = compute_corners(
            *(np.add(offset[::step], (column, row))), *extent[::step] * size_gain
        )
        box = np.reshape(corners, (2, 2)) * units[unit]
        if not _has_first_box(outputs, box[:, :: -1 if is_output_y_first else 1].ravel()):
            continue
        # No Head describes a list in cells.
        head = None if unit == "cells" else infer_list_head(outputs, probe_result.input_spec)
        head = head and replace(
            head,
            box_form="corners_yx" if is_output_y_first else "corners",
            normalised=unit == "normalized",
        )
        family = _TENSORFLOW_CENTERNET if y_first else _CENTERNET
        cut_head = Head((cut,), y_first=y_first, peaks_only=True)
        spec = _create_spec(
            probe_result, family, replace(level, size_gain=size_gain), cut_head, head
        )
        row_count = max(value.shape[1] for value in outputs.values() if value.ndim > 1)
        spec = replace(spec, selection=replace(spec.selection, max_det=row_count))
        return spec.with_origin("probed", "layout", "coding", "selection")
    return None


def _has_first_box(outputs: Tensors, box: np.ndarray) -> bool:
    """Whether the first row of a batched list has `box` in consecutive columns."""
    rows = [value[0, 0] for value in outputs.values() if value.ndim == 3 and value.size]
    return any(
        np.allclose(row[start : start + 4], box, rtol=2e-3, atol=0)
        for row in rows
        for start in range(len(row) - 3)
    )
