"""The layout and encoding of a detection head's tensors. Field names are JSON keys."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from boxwright.core.errors import Error
from boxwright.core.geometry import Size
from boxwright.core.selection import Selection

MAX_KEYPOINTS = 4096

Coding = Literal[
    "offset_exp",
    "sigmoid_exp",
    "sigmoid_square",
    "prior_exp",
    "prior_linear",
    "distances",
    "log_distances",
]
BoxForm = Literal["coded", "corners", "corners_yx", "centre_size", "corner_size"]
# Axis order, outermost first. Levels that share a tensor are concatenated in it.
Layout = Literal[
    "planes",  # anchor, column, y, x: a convolution's own output
    "rows",  # anchor, y, x, column
    "rows_by_cell",  # y, x, anchor, column: a channels-last map
    "columns",  # column, anchor, y, x
]
Anchors = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Level:
    """One feature map. `anchors` are (width, height) in input pixels, one per box of a cell.

    Coded sizes and distances are in units of the anchor, or else of the stride. `cell_centre` is
    the offset within a cell of a prior's center, or of the origin of distances. `centres`
    replaces it with an (x, y) offset per box. With `spans_input`, the distance between cells is
    the input size divided by the grid size, which differs from a stride that does not divide it.
    A side has (side + `grid_padding`) // stride cells. By default, the division rounds up.
    """

    stride: int
    boxes_per_cell: int = 1
    anchors: Anchors = ()
    centre_gain: float = 1.0
    cell_centre: float = 0.5
    size_gain: float = 1.0
    centres: tuple[tuple[float, float], ...] = ()
    spans_input: bool = False
    grid_padding: int | None = None

    def __post_init__(self) -> None:
        if self.stride < 1 or self.boxes_per_cell < 1:
            raise Error(
                f"A level has stride {self.stride} and boxes_per_cell {self.boxes_per_cell}; "
                "expected both to be at least 1."
            )
        if not 0 <= (self.grid_padding or 0) < self.stride:
            raise Error(f"grid_padding is {self.grid_padding}; expected 0 to {self.stride - 1}.")
        for name, pairs in (("anchors", self.anchors), ("centres", self.centres)):
            if len(pairs) not in (0, self.boxes_per_cell):
                raise Error(
                    f"The level of stride {self.stride} has {len(pairs)} {name}; expected "
                    f"{self.boxes_per_cell}, its boxes_per_cell."
                )
        if any(side <= 0 for anchor in self.anchors for side in anchor):
            raise Error(f"anchors is {self.anchors}; expected positive widths and heights.")

    def get_grid_size(self, input_size: Size) -> Size:
        padding = self.stride - 1 if self.grid_padding is None else self.grid_padding
        return (input_size[0] + padding) // self.stride, (input_size[1] + padding) // self.stride

    def get_cell_size(self, input_size: Size | None) -> tuple[float, float]:
        """Return the (x, y) distance between cells. None stands for a multiple of the stride."""
        if input_size is None or not self.spans_input:
            return self.stride, self.stride
        width, height = self.get_grid_size(input_size)
        return input_size[0] / max(width, 1), input_size[1] / max(height, 1)

    def get_decode_parameters(
        self, anchor_index: int, input_size: Size | None = None
    ) -> tuple[float, ...]:
        """Return the `level` argument of the decoding functions in `formulas`."""
        size = self.anchors[anchor_index] if self.anchors else (self.stride, self.stride)
        x, y = self.centres[anchor_index] if self.centres else (self.cell_centre,) * 2
        stride_x, stride_y = self.get_cell_size(input_size)
        return stride_x, self.centre_gain, *size, x, self.size_gain, stride_y, y


@dataclass(frozen=True)
class Keypoints:
    """Each keypoint has `columns` values: x, y and optionally a confidence.

    With coded boxes, x = value * gain * unit + (cell x + offset) * stride. The unit is the stride
    or, with `by_anchor`, the anchor width. An `offset` of None is that of the prior's center. With
    `by_box`, x = box left + value * gain * box width. With decoded boxes, keypoints are in the
    boxes' units.
    """

    count: int
    columns: int = 3
    gain: float = 1.0
    offset: float | None = 0.0
    by_anchor: bool = False
    by_box: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_KEYPOINTS or self.columns not in (2, 3):
            raise Error(
                f"keypoints has count {self.count} and columns {self.columns}; expected a count "
                f"of 1 to {MAX_KEYPOINTS:,}, and 2 or 3 columns."
            )

    def get_offsets[T](self, center_x: T, center_y: T) -> tuple[T | float, T | float]:
        """Return the origin of keypoints within a cell, given the prior's center within it."""
        return (center_x, center_y) if self.offset is None else (self.offset, self.offset)


@dataclass(frozen=True)
class View:
    """The columns from `start` of a tensor that has `columns` values per box.

    `activated` means that the model has applied the sigmoid to the columns that need one.
    """

    tensor: str
    layout: Layout
    columns: int
    start: int = 0
    activated: bool = False

    def matches_shape(
        self, shape: tuple[int, ...], grid_size: Size, boxes_per_cell: int, box_count: int
    ) -> bool:
        """Whether the trailing axes of `shape` match `layout`, given `box_count` boxes in total."""
        width, height = grid_size
        suffixes: dict[str, list[tuple[int, ...]]] = {
            "planes": [(height, width), (height * width,)],
            "rows": [(self.columns,)],
            "rows_by_cell": [(self.columns,), (boxes_per_cell * self.columns,)],
            "columns": [(box_count,), (height, width)],
        }
        if len(shape) == 4 and shape[2] * shape[3] == self.columns and shape[3] in (2, 3):
            suffixes["rows"].append(shape[2:])  # Keypoints with a separate coordinate axis.
        if len(shape) == 2:  # Caffe flattens each frame.
            suffixes["rows_by_cell"].append((box_count * self.columns,))
        squeezed = [axis for axis in shape if axis != 1]
        expected = ([axis for axis in suffix if axis != 1] for suffix in suffixes[self.layout])
        return any(suffix == squeezed[len(squeezed) - len(suffix) :] for suffix in expected)


@dataclass(frozen=True)
class LevelViews:
    """The views of one level. With `class_id`, `scores` is one column instead of one per class.

    `frame_index` is for tensors that concatenate the boxes of a batch. With `background`, scores
    are a softmax over the class columns and that column. With `size`, `box` has only the two
    center columns, and `size` the other two.
    """

    box: View
    scores: View
    objectness: View | None = None
    class_id: View | None = None
    frame_index: View | None = None
    background: View | None = None
    angle: View | None = None
    keypoints: View | None = None
    mask_weights: View | None = None
    size: View | None = None

    def to_dict(self) -> dict[str, View]:
        return {name: view for name, view in vars(self).items() if view is not None}

    @property
    def extra_views(self) -> dict[str, View]:
        fields = ("angle", "keypoints", "mask_weights")
        return {name: view for name, view in self.to_dict().items() if name in fields}

    def __iter__(self) -> Iterator[View]:
        return iter(self.to_dict().values())


@dataclass(frozen=True)
class Head:
    """The tensors that encode the detections.

    Attributes:
        views: One entry per level of the Spec if `gridded`; otherwise one, for a list of boxes.
        normalised: Box coordinates are in [0, 1].
        selected: The model has applied NMS or top-k.
        count: The name of the tensor with the number of valid rows in the list.
        root_scores: A score is the square root of class score times objectness.
        prototypes: Mask prototypes, which cover the input. A mask is where their sum, weighted by
            the box's `mask_weights`, is positive.
        custom_nms: The probed settings of an NMS that is built from ordinary operators.
        y_first: Coded boxes and their keypoints have y before x, and height before width.
        peaks_only: A score counts only if no adjacent cell has a higher one for that class.
        reduced_bins: Coded boxes hold each distance's expected value, instead of its bins.
    """

    views: tuple[LevelViews, ...]
    box_form: BoxForm = "coded"
    normalised: bool = False
    gridded: bool = True
    selected: bool = False
    count: str | None = None
    root_scores: bool = False
    prototypes: View | None = None
    custom_nms: Selection | None = None
    y_first: bool = False
    peaks_only: bool = False
    reduced_bins: bool = False

    @property
    def has_pixel_boxes(self) -> bool:
        """Whether boxes are decoded to pixel coordinates."""
        return self.box_form != "coded" and not self.normalised

    def map_views(self, function: Callable[[View], View]) -> Head:
        views = (
            LevelViews(**{k: function(v) for k, v in level.to_dict().items()})
            for level in self.views
        )
        prototypes = self.prototypes and function(self.prototypes)
        return dataclasses.replace(self, views=tuple(views), prototypes=prototypes)

    @functools.cached_property
    def real_valued_tensors(self) -> frozenset[str]:
        """The tensors that need a scale if quantized: those with more than ids and indices."""
        items = (item for views in self.views for item in views.to_dict().items())
        names = [view.tensor for field, view in items if field not in ("class_id", "frame_index")]
        return frozenset(names + ([self.prototypes.tensor] if self.prototypes else []))

    @functools.cached_property
    def tensor_names(self) -> tuple[str, ...]:
        names = [view.tensor for level in self.views for view in level]
        other_names = (self.count, self.prototypes.tensor if self.prototypes else None)
        return tuple(dict.fromkeys([*names, *filter(None, other_names)]))
