"""Finds the grids, boxes per cell and views of a raw prior head. It knows no prior sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from boxwright.analysis.passthrough import (
    PassthroughProbe,
    arrange_values,
    compute_softmax,
    group_maps_by_grid,
    infer_levels,
)
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.formulas import sigmoid
from boxwright.core.geometry import Size
from boxwright.core.head import Coding, Head, Keypoints, Level, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec
from boxwright.graph import structure

# Column 0 is the background of a softmax. `sigmoid_background` ignores that column.
Scoring = Literal["softmax", "sigmoid", "sigmoid_background"]
_MIN_KEYPOINT_COLUMNS = 4
_PACKED_COLUMNS = 17  # One map with a box, five keypoints, two class logits and an IoU.
# A softmax's gradients sum to zero, so its logits stay centered. A sigmoid's are mostly negative.
_MAX_SOFTMAX_BIAS = 0.3


class ColumnCounts(NamedTuple):
    """The columns of one box, apart from its four coordinates. `iou` is 0 or 1."""

    scores: int
    keypoints: int = 0
    iou: int = 0


@dataclass(frozen=True)
class PriorHead:
    """A head whose tail passes box offsets through. `levels` have no anchors.

    `cut_views` and `output_views` have an entry per level, whose `scores` view starts at the first
    score column, background included. `is_scoring_probed` means that the tail applies `scoring`.
    `score_means` are the finest level's mean logits for noise, per score column.
    """

    levels: tuple[Level, ...]
    cut_views: tuple[LevelViews, ...]
    output_views: tuple[LevelViews, ...] | None
    column_counts: ColumnCounts
    scoring: Scoring
    is_scoring_probed: bool
    is_layout_probed: bool
    score_means: tuple[float, ...]

    def create_spec(
        self,
        input_spec: InputSpec,
        levels: Sequence[Level],
        coding: Coding = "prior_exp",
        y_first: bool = False,
    ) -> Spec:
        """`levels` are `self.levels`, in the same order, with their anchors and gains."""
        has_background, counts = self.scoring != "sigmoid", self.column_counts

        def select_scores(views: LevelViews) -> LevelViews:
            scores = views.scores
            return replace(
                views,
                scores=replace(scores, start=scores.start + has_background),
                background=scores if self.scoring == "softmax" and not scores.activated else None,
            )

        cut, outputs = (
            Head(tuple(map(select_scores, views)), root_scores=bool(counts.iou), y_first=y_first)
            if views
            else None
            for views in (self.cut_views, self.output_views)
        )
        return Spec(
            input_spec,
            counts.scores - has_background,
            tuple(levels),
            coding,
            cut=cut,
            outputs=outputs,
            keypoints=Keypoints(
                counts.keypoints // 2, 2, levels[0].centre_gain, None, by_anchor=True
            )
            if counts.keypoints
            else None,
        )


def find_prior_head(
    probe_result: ProbeResult,
    box_tensors: Sequence[str] = (),
    accepts: Callable[[Sequence[Level], ColumnCounts], bool] = lambda *_: True,
) -> PriorHead | None:
    """Returns the reading with the most boxes per cell that the tail confirms, or None.

    `accepts` filters the readings by shape, finest level first, before the tail runs.
    """
    probe_result = _include_upsampling(probe_result)
    grids = group_maps_by_grid(probe_result)
    if not (base_levels := infer_levels(list(grids), probe_result.input_spec.size)):
        return None
    divisors = {grid: math.gcd(*channel_counts.values()) for grid, channel_counts in grids.items()}
    common_divisor, probe = math.gcd(*divisors.values()), PassthroughProbe(probe_result)
    for factor in (n for n in range(1, common_divisor + 1) if common_divisor % n == 0):
        box_counts = {grid: divisor // factor for grid, divisor in divisors.items()}
        levels = {
            grid: replace(level, boxes_per_cell=box_counts[grid])
            for grid, level in zip(grids, base_levels, strict=True)
        }
        candidates = [[*_generate_views(grids[grid], box_counts[grid])] for grid in grids]
        for counts in dict.fromkeys(counts for counts, _ in candidates[0]):
            views = [[view for key, view in level if key == counts] for level in candidates]
            if not (all(views) and accepts([*levels.values()], counts)):
                continue
            reader = _LevelReader(probe_result, probe, box_counts, counts, box_tensors)
            readings = dict(zip(grids, map(reader.select_reading, views), strict=True))
            if head := _create_head(probe, levels, readings, counts):
                return head
    return None


def _include_upsampling(probe_result: ProbeResult) -> ProbeResult:
    """Moves the cut past a DepthToSpace that spreads each map's channels over a finer grid."""
    graph = probe_result.graph
    consumers = [node for name in probe_result.feature_maps for node in graph.consumers[name]]
    if {node.op for node in consumers} != {"DepthToSpace"}:
        return probe_result
    names = [structure.find_affine_output(graph, node) for node in consumers]
    upsampled = ProbeResult(graph, probe_result.input_spec, names, probe_result.preprocessing)
    upsampled.output_shapes = probe_result.output_shapes
    return upsampled


def _generate_views(
    channel_counts: Mapping[str, int], box_count: int
) -> Iterator[tuple[ColumnCounts, LevelViews]]:
    """Yields each assignment of one level's maps to fields, those with a plain box map first."""
    maps = [View(name, "planes", count // box_count) for name, count in channel_counts.items()]
    if len(maps) == 1 and maps[0].columns == _PACKED_COLUMNS:
        keypoints, scores, iou = (replace(maps[0], start=start) for start in (4, 14, 16))
        packed = LevelViews(maps[0], scores, replace(iou, activated=True), keypoints=keypoints)
        yield ColumnCounts(2, 10, 1), packed
    if not 2 <= len(maps) <= 3:
        return
    for box, scores, *others in itertools.permutations(sorted(maps, key=lambda v: v.columns != 4)):
        views, keypoint_columns = LevelViews(box, scores), box.columns - 4
        if keypoint_columns:
            views = replace(views, keypoints=replace(box, start=4))
        if others and others[0].columns == 1 and scores.columns == 2:
            views = replace(views, objectness=replace(others[0], activated=True))
        elif others and not keypoint_columns:
            views, keypoint_columns = replace(views, keypoints=others[0]), others[0].columns
        elif others:
            continue
        if not views.keypoints or (
            keypoint_columns >= _MIN_KEYPOINT_COLUMNS and keypoint_columns % 2 == 0
        ):
            counts = ColumnCounts(scores.columns, keypoint_columns, int(bool(views.objectness)))
            yield counts, views
            if box_count > 1 and scores.columns == 2:  # MXNet puts the class axis first.
                yield counts, replace(views, scores=replace(scores, layout="columns"))


class _LevelReading(NamedTuple):
    """`activation` is the one that the tail applies. `score_means` are per column, for noise."""

    cut: LevelViews
    outputs: LevelViews
    activation: Scoring | None
    score_means: np.ndarray
    is_probed: bool = True


@dataclass(frozen=True)
class _LevelReader:
    probe_result: ProbeResult
    probe: PassthroughProbe
    box_counts: Mapping[Size, int]
    counts: ColumnCounts
    box_tensors: Sequence[str]

    def select_reading(self, candidates: Sequence[LevelViews]) -> _LevelReading | None:
        readings = [reading for views in candidates if (reading := self._read_views(views))]
        # With four score columns, only the logits' magnitude may tell them from the offsets.
        best = max(
            readings,
            key=lambda reading: (
                reading.activation is not None,
                reading.cut.box.tensor in self.box_tensors,
                np.abs(reading.score_means).max(),
            ),
            default=None,
        )
        if best is None or best.activation or best.cut.box.tensor in self.box_tensors:
            return best
        return best._replace(is_probed=len({reading.cut.box for reading in readings}) == 1)

    def _read_views(self, views: LevelViews) -> _LevelReading | None:
        counts, outputs = self.counts, {}
        for field, width in (("box", 4), ("keypoints", counts.keypoints), ("objectness", 1)):
            if source := getattr(views, field):
                if not (view := self.probe.find_view(source, width, self.box_counts)):
                    return None
                outputs[field] = replace(view, activated=source.activated)
        activations: dict[Scoring | None, Callable[[np.ndarray], np.ndarray] | None] = {
            "sigmoid": sigmoid,
            None: None,
        }
        if counts.scores > 1:
            activations = {"softmax": compute_softmax, **activations}
        for name, function in activations.items():
            view = self.probe.find_view(views.scores, counts.scores, self.box_counts, function)
            if view:
                return _LevelReading(
                    views, LevelViews(scores=view, **outputs), name, self._compute_means(views)
                )
        return None

    def _compute_means(self, views: LevelViews) -> np.ndarray:
        view = views.scores
        values = self.probe_result.feature_maps[view.tensor][0].astype(np.float32)
        table = arrange_values(values, view.layout, len(values) // view.columns, view.columns)
        return np.asarray(table.mean((0, 1))[view.start : view.start + self.counts.scores])


def _create_head(
    probe: PassthroughProbe,
    levels: Mapping[Size, Level],
    optional_readings: Mapping[Size, _LevelReading | None],
    counts: ColumnCounts,
) -> PriorHead | None:
    readings = {grid: reading for grid, reading in optional_readings.items() if reading}
    activations = {reading.activation for reading in readings.values()}
    if len(readings) < len(levels) or len(activations) > 1:
        return None
    activation, means = activations.pop(), next(iter(readings.values())).score_means
    has_background = counts.scores > 1 and means.argmax() == 0 and means[0] > 0
    is_centered = abs(means.mean()) < _MAX_SOFTMAX_BIAS * np.ptp(means)
    scoring: Scoring = activation or ("softmax" if has_background and is_centered else "sigmoid")
    if scoring == "sigmoid" and has_background:
        scoring = "sigmoid_background"
    output_order = probe.get_grid_order(
        [view.tensor for reading in readings.values() for view in reading.outputs]
    )
    order = output_order or list(levels)
    return PriorHead(
        tuple(levels[grid] for grid in order),
        tuple(readings[grid].cut for grid in order),
        tuple(readings[grid].outputs for grid in order) if output_order else None,
        counts,
        scoring,
        is_scoring_probed=activation is not None,
        is_layout_probed=all(reading.is_probed for reading in readings.values()),
        score_means=tuple(means.tolist()),
    )
