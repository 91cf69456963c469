"""Runs images under known shifts, scales and mirroring, and records the cells that score high."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from boxwright.analysis.passthrough import compute_softmax
from boxwright.core.frame import Frame
from boxwright.core.geometry import Size
from boxwright.core.head import View
from boxwright.core.spec import Spec

type FeatureMaps = Mapping[str, np.ndarray]

_MIN_SCORE, _MAX_CELLS_PER_WARP = 0.3, 60
# Objects occupy few cells. Columns that are not scores exceed _MIN_SCORE far more often.
_MAX_ACTIVE_FRACTION = 0.1
# Relative to the scale that fits the image. The range takes each object through several levels.
_ZOOMS = (0.3, 0.5, 0.72, 1.0, 1.45, 2.1, 3.2)
_MAX_SHIFT = 16
# More images than this cost time, and change the anchors by about 1%.
_SUFFICIENT_IMAGE_COUNT, _SUFFICIENT_ROW_COUNT = 12, 3000
_PAD_VALUE = 114


class Warp(NamedTuple):
    """input pixel = image pixel * scale + offset, as (x, y). A negative x scale mirrors."""

    scale: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class Observations:
    """One row for each box that scored high in a warped image.

    Attributes:
        anchor_indices: Indices into all levels' boxes per cell, concatenated.
        strides: The (x, y) distance between cells.
        values: The four raw box columns, after any expectation over bins.
        bounds: The corners of the visible part of the image, in input pixels.
    """

    image_indices: np.ndarray
    anchor_indices: np.ndarray
    class_ids: np.ndarray
    scores: np.ndarray
    strides: np.ndarray
    cells: np.ndarray
    values: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def select_rows(self, rows: np.ndarray) -> Observations:
        return Observations(*(column[rows] for column in vars(self).values()))

    def to_image_pixels(self, points: np.ndarray) -> np.ndarray:
        return (points - self.offsets) / self.scales

    def compute_cell_positions(self, cell_center: float = 0.5) -> np.ndarray:
        """Returns each cell's center in the pixels of the unwarped image."""
        return self.to_image_pixels((self.cells + cell_center) * self.strides)

    def compute_cell_sizes(self) -> np.ndarray:
        """Returns each cell's side in the pixels of the unwarped image."""
        return self.strides[:, 1] / self.scales[:, 1]


def _concatenate_observations(parts: Sequence[Observations]) -> Observations:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Observations(*map(np.concatenate, columns))


def _read_columns(feature_maps: FeatureMaps, view: View, width: int) -> np.ndarray:
    """Returns [anchor, column, y, x]."""
    tensor = feature_maps[view.tensor][0]
    return tensor.reshape(-1, view.columns, *tensor.shape[-2:])[:, view.start : view.start + width]


def _apply_activation(values: np.ndarray, view: View) -> np.ndarray:
    return values if view.activated else 0.5 + 0.5 * np.tanh(0.5 * values)


def compute_scores(layout: Spec, feature_maps: FeatureMaps) -> list[np.ndarray]:
    """Returns the best class's score for each level, as [anchor, y, x]."""
    level_scores = []
    for views in layout.head.views:
        logits = _read_columns(feature_maps, views.scores, layout.class_count or 1)
        if views.background:
            background = _read_columns(feature_maps, views.background, 1)
            scores = compute_softmax(np.concatenate([background, logits], 1), 1)[:, 1:].max(1)
        else:
            scores = _apply_activation(logits.max(1), views.scores)
        if views.objectness:
            objectness = _read_columns(feature_maps, views.objectness, 1)[:, 0]
            scores = scores * _apply_activation(objectness, views.objectness)
        level_scores.append(np.nan_to_num(scores))
    return level_scores


def are_scores_sparse(level_scores: Sequence[np.ndarray]) -> bool:
    """Checks each anchor separately, but not on coarse grids, which one object can fill."""
    return all(
        (scores > _MIN_SCORE).mean((1, 2)).max() < _MAX_ACTIVE_FRACTION
        for index, scores in enumerate(level_scores)
        if index == 0 or scores[0].size >= 400
    )


def _read_observations(
    layout: Spec, feature_maps: FeatureMaps, image_index: int, warp: Warp, bounds: np.ndarray
) -> Observations:
    parts, first_anchor = [], 0
    level_scores = compute_scores(layout, feature_maps)
    for level, views, scores in zip(layout.levels, layout.head.views, level_scores, strict=True):
        anchors, rows, columns = np.nonzero(scores > _MIN_SCORE)
        best = np.argsort(-scores[anchors, rows, columns])[: _MAX_CELLS_PER_WARP // 2]
        anchors, rows, columns, count = anchors[best], rows[best], columns[best], len(best)
        box_views = [views.box, views.size] if views.size else [views.box]
        width = 4 * layout.bins // len(box_views)
        values = np.hstack(
            [
                _read_columns(feature_maps, view, width)[anchors, :, rows, columns]
                for view in box_views
            ]
        )
        if layout.bins > 1:
            values = compute_softmax(values.reshape(count, 4, layout.bins), 2) @ np.arange(
                layout.bins
            )
        logits = _read_columns(feature_maps, views.scores, layout.class_count or 1)
        parts.append(
            Observations(
                np.full(count, image_index),
                anchors + first_anchor,
                logits[anchors, :, rows, columns].argmax(1),
                scores[anchors, rows, columns],
                np.full((count, 2), float(level.stride)),
                np.column_stack([columns, rows]),
                np.nan_to_num(values.astype(float)),
                *(np.tile(row, (count, 1)) for row in (*warp, bounds)),
            )
        )
        first_anchor += level.boxes_per_cell
    observations = _concatenate_observations(parts)
    return observations.select_rows(np.argsort(-observations.scores)[:_MAX_CELLS_PER_WARP])


def create_warp(
    image_size: Size, input_size: Size, zoom: float = 1.0, is_mirrored: bool = False
) -> Warp:
    """Returns the warp that centers the image. At a `zoom` of 1, the image just fits."""
    scale = np.divide(input_size, image_size).min() * zoom * np.array([1 - 2 * is_mirrored, 1])
    return Warp(scale, (input_size - scale * image_size) / 2)


def render_warp(image: Image.Image, warp: Warp, input_size: Size) -> tuple[Frame, np.ndarray]:
    """Returns the network's input, and the corners of the image's visible part within it."""
    corners = np.sort([warp.offset, warp.offset + warp.scale * image.size], 0)
    low, high = np.ceil(corners[0]).clip(0, input_size), np.floor(corners[1]).clip(0, input_size)
    canvas = Image.new("RGB", input_size, (_PAD_VALUE,) * 3)
    if (high > low).all():
        region = np.sort((np.array([low, high]) - warp.offset) / warp.scale, 0).clip(0, image.size)
        width, height = (high - low).astype(int).tolist()
        patch = image.resize((width, height), Image.Resampling.BILINEAR, tuple(region.ravel()))
        patch = patch.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if warp.scale[0] < 0 else patch
        canvas.paste(patch, (int(low[0]), int(low[1])))
    return Frame(np.asarray(canvas), "rgb"), np.concatenate([low, high])


def _generate_warps(
    image_size: Size, input_size: Size, target: np.ndarray, rng: np.random.Generator
) -> Iterator[Warp]:
    """`target` is a point near the center of an object, in image pixels."""
    for index, zoom in enumerate(_ZOOMS):
        scale, offset = create_warp(
            image_size, input_size, zoom * rng.uniform(0.9, 1.1), index % 2 > 0
        )
        if zoom > 1:
            slack = np.maximum(np.abs(scale) * image_size - input_size, 0) / 2
            offset = offset + (np.divide(input_size, 2) - target * scale - offset).clip(
                -slack, slack
            )
        yield Warp(scale, offset + rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2))
    # Only a box that is cut by the input's edge shows the absolute size of its anchor.
    for axis, side in np.ndindex(2, 2):
        scale, offset = create_warp(image_size, input_size, rng.uniform(0.8, 1.2))
        offset[axis] = input_size[axis] * side - target[axis] * scale[axis]
        yield Warp(scale, offset)


def collect_observations(
    run_network: Callable[[Frame], FeatureMaps],
    layouts: Sequence[Spec],
    images: Sequence[np.ndarray],
) -> list[Observations]:
    """Returns the observations of each layout. An image with no objects costs only one run."""
    input_size, rng = layouts[0].input.size, np.random.default_rng(0)
    parts: list[list[Observations]] = [[] for _ in layouts]

    def observe_warp(index: int, image: Image.Image, warp: Warp) -> None:
        frame, bounds = render_warp(image, warp, input_size)
        feature_maps = run_network(frame)
        for layout, layout_parts in zip(layouts, parts, strict=True):
            layout_parts.append(_read_observations(layout, feature_maps, index, warp, bounds))

    for index, image in enumerate(map(Image.fromarray, images)):
        observe_warp(index, image, create_warp(image.size, input_size))
        unwarped = _concatenate_observations([layout_parts[-1] for layout_parts in parts])
        if len(unwarped):
            target = unwarped.compute_cell_positions()[unwarped.scores.argmax()]
            for warp in _generate_warps(image.size, input_size, target, rng):
                observe_warp(index, image, warp)
        row_count = min(sum(map(len, layout_parts)) for layout_parts in parts)
        if index + 1 >= _SUFFICIENT_IMAGE_COUNT and row_count >= _SUFFICIENT_ROW_COUNT:
            break
    return [_concatenate_observations(layout_parts) for layout_parts in parts]
