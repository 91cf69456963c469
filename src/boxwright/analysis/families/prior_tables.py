"""The published prior tables. No other file holds a prior's size.

A table is selected by a head's shapes and traits, so it is always an assumption.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from boxwright.analysis.families.family import IMAGENET, create_normalization
from boxwright.analysis.prior_layout import ColumnCounts, Scoring
from boxwright.core.geometry import Size
from boxwright.core.head import Anchors, Coding, Layout, Level


class PriorTraits(NamedTuple):
    """What distinguishes tables of equal shape. `ops` are the body's operator types."""

    input_size: Size
    column_counts: ColumnCounts
    scoring: Scoring
    is_nhwc: bool
    takes_raw_pixels: bool
    has_separable_head: bool
    ops: frozenset[str]


@dataclass(frozen=True)
class PriorTable:
    """One family's priors and input recipe. Levels are ordered from the finest.

    Attributes:
        box_counts: Each level's boxes per cell.
        strides: Each level's stride, or empty if the priors scale with the input.
        create_levels: Completes the levels that the head's shapes give.
        column_counts: The accepted columns per box, or empty for any class count and no extras.
        scorings: The scorings that the family uses, the usual one first.
        raw_mean: The mean of a family that takes pixels from 0 to 255.
        runs_at_frame_size: Its authors do not resize a frame, if the export allows that.
    """

    name: str
    box_counts: tuple[int, ...]
    strides: tuple[int, ...]
    create_levels: Callable[[Sequence[Level], PriorTraits], list[Level]]
    input_defaults: Mapping[str, Any]
    column_counts: tuple[ColumnCounts, ...] = ()
    applies: Callable[[PriorTraits], bool] = field(default=lambda _: True)
    scorings: tuple[Scoring, ...] = ("softmax",)
    coding: Coding = "prior_exp"
    y_first: bool = False
    score_layout: Layout = "planes"
    raw_mean: tuple[float, float, float] | None = None
    runs_at_frame_size: bool = False

    def matches_shapes(self, levels: Sequence[Level], counts: ColumnCounts) -> bool:
        return (
            tuple(level.boxes_per_cell for level in levels) == self.box_counts
            and self.strides in ((), tuple(level.stride for level in levels))
            and counts in (self.column_counts or [ColumnCounts(counts.scores)])
        )


def _create_level(level: Level, anchors: Sequence[tuple[float, float]], **fields: Any) -> Level:
    """SSD's variances are the default gains."""
    sizes = tuple((round(width, 3), round(height, 3)) for width, height in anchors)
    return replace(level, anchors=sizes, **{"centre_gain": 0.1, "size_gain": 0.2, **fields})


def _use_squares(*sides: Sequence[float], **fields: Any) -> Callable[..., list[Level]]:
    return lambda levels, _: [
        _create_level(level, [(side, side) for side in level_sides], **fields)
        for level, level_sides in zip(levels, sides, strict=True)
    ]


def _scale_to_ratio(side: float, aspect_ratio: float) -> tuple[float, float]:
    return side * math.sqrt(aspect_ratio), side / math.sqrt(aspect_ratio)


def _create_faceboxes_levels(levels: Sequence[Level], traits: PriorTraits) -> list[Level]:
    """The smallest priors repeat on a 4x4 and a 2x2 grid that starts at the cell's corner."""
    priors = [
        (side, (x / density, y / density))
        for side, density in ((32, 4), (64, 2))
        for y, x in itertools.product(range(density), repeat=2)
    ] + [(128, (0.5, 0.5))]
    dense_level = _create_level(
        levels[0],
        [(side, side) for side, _ in priors],
        centres=tuple(center for _, center in priors),
    )
    return [dense_level, *_use_squares([256], [512])(levels[1:], traits)]


def _create_insightface_levels(levels: Sequence[Level], _: PriorTraits) -> list[Level]:
    """Every level's first prior is centered on the same 16-pixel square."""
    return [
        _create_level(
            level,
            [(2 * side, 2 * side), (side, side)],
            cell_centre=7.5 / level.stride,
            centre_gain=1.0,
            size_gain=1.0,
        )
        for level, side in zip(levels, (16, 64, 256), strict=True)
    ]


def _create_yunet_levels(levels: Sequence[Level], traits: PriorTraits) -> list[Level]:
    """Its pooling rounds grids down, which a size that every stride divides does not show."""
    if not any(side % levels[-1].stride for side in traits.input_size):
        levels = [replace(level, grid_padding=1) for level in levels]
    return _use_squares(*_SLIM_SIDES)(levels, traits)


def _create_blaze_levels(levels: Sequence[Level], _: PriorTraits) -> list[Level]:
    """Offsets and sizes are in pixels, so every anchor is 1x1."""
    return [
        replace(level, anchors=((1.0, 1.0),) * level.boxes_per_cell, spans_input=True)
        for level in levels
    ]


def _create_caffe_anchors(side: float, next_side: float, box_count: int) -> Anchors:
    """Caffe's PriorBox order. A level of three has no intermediate square."""
    squares = [side] if box_count == 3 else [side, math.sqrt(side * next_side)]
    rectangles = [_scale_to_ratio(side, ratio) for ratio in (2, 1 / 2, 3, 1 / 3)]
    return (*((square, square) for square in squares), *rectangles)[:box_count]


def _use_caffe_order(
    *scales: float, strides: Sequence[int] = (), clips: bool = False
) -> Callable[..., list[Level]]:
    """`scales` are in 300ths of the input's side. `strides` are those of a 300x300 input."""

    def create_levels(levels: Sequence[Level], traits: PriorTraits) -> list[Level]:
        size, results = traits.input_size, []
        has_strides = bool(strides) and size == (300, 300)
        limit = 300 if clips else math.inf
        for index, level in enumerate(levels):
            anchors = _create_caffe_anchors(scales[index], scales[index + 1], level.boxes_per_cell)
            results.append(
                _create_level(
                    replace(level, stride=strides[index]) if has_strides else level,
                    [
                        (min(width, limit) * min(size) / 300, min(height, limit) * min(size) / 300)
                        for width, height in anchors
                    ],
                    spans_input=not has_strides,
                )
            )
        return results

    return create_levels


def _create_tensorflow_levels(levels: Sequence[Level], traits: PriorTraits) -> list[Level]:
    """The Object Detection API's `ssd_anchor_generator`, with scales from 0.2 to 0.95."""
    sides = [scale * min(traits.input_size) for scale in (0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1)]
    results: list[Level] = []
    for level, side, next_side in zip(levels, sides, sides[1:], strict=False):
        anchors = [_scale_to_ratio(side, ratio) for ratio in (1, 2, 1 / 2, 3, 1 / 3)]
        anchors.append(_scale_to_ratio(math.sqrt(side * next_side), 1))
        if not results:
            anchors = [(side / 2, side / 2), *anchors[1:3]]
        results.append(_create_level(level, anchors, spans_input=True))
    return results


def _create_tensorflow_fpn_levels(levels: Sequence[Level], traits: PriorTraits) -> list[Level]:
    """Its `multiscale_anchor_generator` centers a level at 0 unless the stride divides a side."""
    results = []
    for level in levels:
        shapes = itertools.product((1, 2, 1 / 2), (1, math.sqrt(2)))
        anchors = [_scale_to_ratio(4 * level.stride * scale, ratio) for ratio, scale in shapes]
        center = tuple(0.5 * (side % level.stride == 0) for side in traits.input_size)
        centers = () if center == (0.5, 0.5) else (center,) * len(anchors)
        results.append(_create_level(level, anchors, centres=centers))
    return results


def _is_efficientdet_lite(traits: PriorTraits) -> bool:
    return not traits.ops & {"Sigmoid", "Swish", "QuickGelu"}


def _create_efficientdet_levels(levels: Sequence[Level], traits: PriorTraits) -> list[Level]:
    """Lite0 to Lite2, which take up to 448 pixels, have smaller priors."""
    base_scale = 3 if _is_efficientdet_lite(traits) and max(traits.input_size) <= 448 else 4
    shapes = [
        _scale_to_ratio(base_scale * 2 ** (octave / 3), ratio)
        for octave, ratio in itertools.product(range(3), (1, 2, 1 / 2))
    ]
    results = []
    for level in (replace(level, spans_input=True) for level in levels):
        cell_width, cell_height = level.get_cell_size(traits.input_size)
        anchors = [(width * cell_width, height * cell_height) for width, height in shapes]
        results.append(_create_level(level, anchors, centre_gain=1.0, size_gain=1.0))
    return results


_STRETCH = {"fit": "stretch"}
_BGR_STRETCH = {"channels": "bgr", **_STRETCH}
_SIGNED_UNIT = create_normalization(127.5, 127.5)
_CAFFE_MEAN = (104.0, 117.0, 123.0)
_FACE, _FACE_WITH_LANDMARKS = ColumnCounts(2), ColumnCounts(2, 10)
_SLIM_SHAPE = ((3, 2, 2, 3), (8, 16, 32, 64))
_SLIM_SIDES = ((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))
_MOBILENET_BOX_COUNTS = (3, 6, 6, 6, 6, 6)
_MOBILENET_SCALES = (60, 105, 150, 195, 240, 285)
_VGG_BOX_COUNTS, _VGG_STRIDES = (4, 6, 6, 6, 4, 4), (8, 16, 32, 64, 100, 300)
_PYRAMID_STRIDES = (8, 16, 32, 64, 128)
_CAFFE_FACE: dict[str, Any] = {"raw_mean": _CAFFE_MEAN, "runs_at_frame_size": True}
_TENSORFLOW: dict[str, Any] = {"scorings": ("sigmoid_background", "softmax"), "y_first": True}
_EFFICIENTDET: dict[str, Any] = {"scorings": ("sigmoid",), "y_first": True}


def _create_blaze_table(
    name: str,
    box_counts: tuple[int, ...],
    strides: tuple[int, ...],
    keypoint_count: int,
    normalization: Mapping[str, Any],
) -> PriorTable:
    return PriorTable(
        name,
        box_counts,
        strides,
        _create_blaze_levels,
        {**normalization, "pad": 0.0},
        (ColumnCounts(1, 2 * keypoint_count),),
        scorings=("sigmoid",),
        coding="prior_linear",
    )


# The first table that fits is used.
PUBLISHED_PRIORS: tuple[PriorTable, ...] = (
    PriorTable(
        "RetinaFace",
        (2, 2, 2),
        (8, 16, 32),
        _use_squares((16, 32), (64, 128), (256, 512)),
        _BGR_STRETCH,
        (_FACE_WITH_LANDMARKS, _FACE),
        **_CAFFE_FACE,
    ),
    PriorTable(
        "RetinaFace (InsightFace)",
        (2, 2, 2),
        (8, 16, 32),
        _create_insightface_levels,
        _STRETCH,
        (_FACE_WITH_LANDMARKS,),
        score_layout="columns",
        raw_mean=(0.0, 0.0, 0.0),
        runs_at_frame_size=True,
    ),
    PriorTable(
        "FaceBoxes",
        (21, 1, 1),
        (32, 64, 128),
        _create_faceboxes_levels,
        _BGR_STRETCH,
        (_FACE,),
        **_CAFFE_FACE,
    ),
    PriorTable(
        "YuNet (first)",
        *_SLIM_SHAPE,
        _create_yunet_levels,
        _BGR_STRETCH,
        (ColumnCounts(2, 10, 1),),
        raw_mean=(0.0, 0.0, 0.0),
        runs_at_frame_size=True,
    ),
    PriorTable(
        "RetinaFace (slim or RFB)",
        *_SLIM_SHAPE,
        _use_squares(*_SLIM_SIDES),
        _BGR_STRETCH,
        (_FACE_WITH_LANDMARKS,),
        **_CAFFE_FACE,
    ),
    PriorTable(
        "UltraFace",
        *_SLIM_SHAPE,
        _use_squares(*_SLIM_SIDES, spans_input=True),
        {**create_normalization(127, 128), **_STRETCH},
    ),
    _create_blaze_table("BlazeFace", (2, 6), (8, 16), 6, _SIGNED_UNIT),
    _create_blaze_table("BlazeFace (back)", (2, 6), (16, 32), 6, _SIGNED_UNIT),
    _create_blaze_table("BlazeFace (full range)", (1,), (4,), 6, _SIGNED_UNIT),
    _create_blaze_table("BlazePalm", (2, 6), (8, 16), 7, {}),
    _create_blaze_table("BlazePalm (first)", (2, 2, 6), (8, 16, 32), 7, _SIGNED_UNIT),
    _create_blaze_table("BlazePose", (2, 2, 6), (8, 16, 32), 4, _SIGNED_UNIT),
    _create_blaze_table("BlazePose (first)", (2, 6), (8, 16), 4, _SIGNED_UNIT),
    PriorTable(
        "SSD (TensorFlow)",
        _MOBILENET_BOX_COUNTS,
        (),
        _create_tensorflow_levels,
        {**_SIGNED_UNIT, **_STRETCH},
        applies=lambda traits: traits.is_nhwc or traits.scoring != "softmax",
        **_TENSORFLOW,
    ),
    PriorTable(
        "SSD (Caffe)",
        _MOBILENET_BOX_COUNTS,
        (),
        _use_caffe_order(*_MOBILENET_SCALES, 300),
        {**_SIGNED_UNIT, **_BGR_STRETCH},
    ),
    PriorTable(
        "SSD (pytorch-ssd)",
        (6,) * 6,
        (),
        _use_caffe_order(*_MOBILENET_SCALES, 330, strides=(16, 32, 64, 100, 150, 300), clips=True),
        {**create_normalization(127, 128), **_STRETCH},
        applies=lambda traits: traits.input_size == (300, 300),
    ),
    PriorTable(
        "SSDLite (torchvision)",
        (6,) * 6,
        (),
        _use_caffe_order(*_MOBILENET_SCALES, 300, clips=True),
        {**_SIGNED_UNIT, **_STRETCH},
        applies=lambda traits: traits.input_size == (320, 320),
    ),
    *(
        PriorTable(
            "SSD300 (VGG)",
            _VGG_BOX_COUNTS,
            (),
            _use_caffe_order(*scales, strides=_VGG_STRIDES),
            _BGR_STRETCH,
            tuple(map(ColumnCounts, score_counts)),
            applies=lambda traits: traits.takes_raw_pixels,
            raw_mean=_CAFFE_MEAN,
        )
        for scales, score_counts in (
            ((30, 60, 111, 162, 213, 264, 315), (21,)),  # Pascal VOC
            ((21, 45, 99, 153, 207, 261, 315), (81,)),  # COCO
        )
    ),
    PriorTable(
        "SSD with FPN (TensorFlow)",
        (6,) * 5,
        _PYRAMID_STRIDES,
        _create_tensorflow_fpn_levels,
        {**_SIGNED_UNIT, **_STRETCH},
        applies=lambda traits: traits.is_nhwc,
        **_TENSORFLOW,
    ),
    # RetinaNet has the same shapes and another order of priors, but no separable convolutions.
    PriorTable(
        "EfficientDet-Lite",
        (9,) * 5,
        _PYRAMID_STRIDES,
        _create_efficientdet_levels,
        {**create_normalization(127, 128), **_STRETCH},
        applies=lambda traits: traits.has_separable_head and _is_efficientdet_lite(traits),
        **_EFFICIENTDET,
    ),
    PriorTable(
        "EfficientDet",
        (9,) * 5,
        _PYRAMID_STRIDES,
        _create_efficientdet_levels,
        {**IMAGENET, "fit": "top_left", "pad": 114.0},
        applies=lambda traits: traits.has_separable_head,
        **_EFFICIENTDET,
    ),
)
