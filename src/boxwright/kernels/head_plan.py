"""Converts a Spec's views into the records that the postprocessing kernels read."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.formulas import BOX_FORMS
from boxwright.core.geometry import LetterboxTransform, Size
from boxwright.core.head import Head, Level, View
from boxwright.core.options import PostprocessOptions
from boxwright.core.spec import MAX_CLASSES, Spec

# An anchor slice is the boxes of one anchor on one level, with the fields below. Addresses are in
# bytes, and zero for an absent field. Steps are in elements.
FIELDS = "box scores objectness class_id background angle keypoints mask_weights size".split()
BOX, SCORES, OBJECTNESS, CLASS_ID, BACKGROUND, ANGLE, KEYPOINTS, MASK_WEIGHTS, SIZE = range(9)
_LEVEL_FIELDS = (
    *("stride", "center_gain", "anchor_width", "anchor_height", "cell_center", "size_gain"),
    *("stride_y", "cell_center_y"),
)
_FIELD_PROPERTIES = ("address", "cell_step", "column_step", "dtype_code", "activated")
ANCHOR_SLICE = np.dtype(
    [(name, "i8", len(FIELDS)) for name in _FIELD_PROPERTIES]
    + [(name, "i8") for name in ("cells", "first_cell", "grid_width")]
    + [(name, "f4") for name in _LEVEL_FIELDS]
    + [("scale", "f4", len(FIELDS)), ("zero_point", "f4", len(FIELDS))]
    + [("box_unit", "f4", 2), ("keypoint_offset", "f4", 2)]
    + [("raw_score_threshold", "f4"), ("raw_objectness_threshold", "f4")],
    align=True,
)
DECODE_PARAMS = np.dtype(
    [(name, "i8") for name in ("box_form", "bins", "score_columns", "class_span", "max_det")]
    + [(name, "i8") for name in ("multi_label", "suppress", "agnostic", "root_scores")]
    + [(name, "i8") for name in ("is_rotated", "angle_is_logit", "mask_weights", "extra_columns")]
    + [(name, "i8") for name in ("keypoints", "keypoint_columns", "keypoints_by_anchor")]
    + [(name, "i8") for name in ("keypoints_by_box", "y_first", "peaks_only")]
    + [(name, "f4") for name in ("keypoint_gain", "conf", "iou")]
    + [("softmax_threshold", "f4")],
    align=True,
)
FLOAT32, FLOAT16, INT32, INT64, UINT8, INT8, UINT16, INT16 = range(8)
DTYPE_CODES = {
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.int32): INT32,
    np.dtype(np.int64): INT64,
    np.dtype(np.uint8): UINT8,
    np.dtype(np.int8): INT8,
    np.dtype(np.uint16): UINT16,
    np.dtype(np.int16): INT16,
}
MAX_CANDIDATES = 1 << 32  # Cells times classes must fit the low half of a sort key.
_ANCHOR_SLICE_WORDS = ANCHOR_SLICE.itemsize // 8


class TensorFormat(NamedTuple):
    """`quantization` is (scale, zero point): an integer q represents (q - zero point) * scale."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quantization: tuple[float, float]


class HeadPlan:
    """The kernel records for one head, input size and set of tensor shapes.

    The constructor validates the shapes, so that kernels can read through raw addresses.
    """

    def __init__(
        self,
        spec: Spec,
        head: Head,
        options: PostprocessOptions,
        input_size: Size,
        formats: Mapping[str, TensorFormat],
    ) -> None:
        self.tensor_names = tuple(formats)
        levels = spec.levels if head.gridded else (Level(1),)
        grids = [level.get_grid_size(input_size) for level in levels]
        box = head.views[0].box
        if not head.gridded:
            shape = formats[box.tensor].shape
            frame_count = shape[0] if len(shape) > 2 else 1
            grids = [(math.prod(shape) // (box.columns * max(frame_count, 1)), 1)]
        box_counts = [
            level.boxes_per_cell * w * h for level, (w, h) in zip(levels, grids, strict=True)
        ]
        self.cell_count = sum(box_counts)

        # Each tensor's total box count, and its box offset at the start of each level.
        total_boxes = dict.fromkeys(formats, 0)
        level_offsets = []
        for views, count in zip(head.views, box_counts, strict=True):
            level_offsets.append(dict(total_boxes))
            for name in {view.tensor for view in views}:
                total_boxes[name] += count
        self.batch_size = _infer_batch_size(head, levels, grids, total_boxes, formats, input_size)

        anchor_slices = np.zeros(
            (self.batch_size, sum(level.boxes_per_cell for level in levels)), ANCHOR_SLICE
        )
        tensor_indices = np.full((*anchor_slices.shape, len(FIELDS)), len(formats))
        index = first_cell = 0
        for level, views, grid, offsets in zip(
            levels, head.views, grids, level_offsets, strict=True
        ):
            for anchor in range(level.boxes_per_cell):
                records = anchor_slices[:, index]
                _set_grid(
                    records, level.get_decode_parameters(anchor, input_size), grid, first_cell
                )
                if spec.keypoints:
                    records["keypoint_offset"] = spec.keypoints.get_offsets(
                        records["cell_center"][0], records["cell_center_y"][0]
                    )
                records["box_unit"] = input_size if head.normalised else 1
                for field, field_name in enumerate(FIELDS):
                    if view := getattr(views, field_name):
                        name = view.tensor
                        strides = _compute_strides(
                            view, level, grid, offsets[name], total_boxes[name]
                        )
                        _set_field(records, field, view, anchor, strides, formats[name])
                        tensor_indices[:, index, field] = self.tensor_names.index(name)
                min_score = options.conf ** (1 + head.root_scores)
                records["raw_score_threshold"] = _compute_raw_threshold(
                    0 if views.background else min_score, views.scores
                )
                records["raw_objectness_threshold"] = _compute_raw_threshold(
                    min_score, views.objectness or views.scores
                )
                index, first_cell = index + 1, first_cell + grid[0] * grid[1]
        self._words = anchor_slices.view(np.int64).reshape(
            *anchor_slices.shape, _ANCHOR_SLICE_WORDS
        )
        self._tensor_indices, self.slice_count = tensor_indices, anchor_slices.shape[1]
        self._cached_slices: tuple[Sequence[int], np.ndarray] = ((), anchor_slices)
        self.params, self.class_mask = _create_params(spec, head, options, self.cell_count)
        self.is_rotated, self.keypoint_count, self.extra_columns = (
            int(self.params[0][name]) for name in ("is_rotated", "keypoints", "extra_columns")
        )
        self.prototype_grid: Size | None = None
        self._prototypes, self._prototype_tensor_index = np.zeros(self.batch_size, ANCHOR_SLICE), 0
        if head.prototypes:
            self._set_prototypes(head.prototypes, formats[head.prototypes.tensor])

    def _set_prototypes(self, view: View, tensor_format: TensorFormat) -> None:
        shape, is_planar = tensor_format.shape, view.layout in ("planes", "columns")
        shape = (shape[0], shape[-1], *shape[1:-1]) if shape and not is_planar else shape
        if (
            len(shape) != 4
            or shape[:2] != (self.batch_size, view.columns)
            or view.start
            or 0 in shape
        ):
            raise Error(
                f"{view.tensor} has shape {list(tensor_format.shape)}; expected "
                f"{self.batch_size} frame(s) of {view.columns} prototypes in layout "
                f"{view.layout}. Check the output order."
            )
        self.prototype_grid = grid = shape[3], shape[2]
        self._prototype_tensor_index, self._prototypes["grid_width"] = (
            self.tensor_names.index(view.tensor),
            grid[0],
        )
        strides = _compute_strides(view, Level(1), grid, 0, grid[0] * grid[1])
        _set_field(self._prototypes, MASK_WEIGHTS, view, 0, strides, tensor_format)

    def get_prototype_slice(self, addresses: Sequence[int], frame: int) -> np.ndarray:
        """Return one ANCHOR_SLICE record whose mask-weights field is the frame's prototypes."""
        anchor_slice = self._prototypes[frame : frame + 1].copy()
        anchor_slice["address"] += addresses[self._prototype_tensor_index]
        return anchor_slice

    def get_anchor_slices(self, addresses: Sequence[int]) -> np.ndarray:
        """Return cached ANCHOR_SLICE records [batch, slice] for `addresses`. Do not modify."""
        cached_addresses, anchor_slices = self._cached_slices
        if cached_addresses != addresses:
            words = self._words.copy()
            words[..., : len(FIELDS)] += np.array([*addresses, 0])[self._tensor_indices]
            anchor_slices = words.view(ANCHOR_SLICE)[..., 0]
            self._cached_slices = addresses, anchor_slices
        return anchor_slices


@functools.lru_cache(maxsize=1024)
def compute_inverse_transform(transform: LetterboxTransform) -> np.ndarray:
    """Return float32 [3, 2]: padding, scale and frame size, each as (x, y)."""
    scale = np.divide(transform.frame_size, transform.resized_size)
    return np.array([transform.offset, scale, transform.frame_size], np.float32)


class _ElementStrides(NamedTuple):
    frame: int
    level: int
    anchor: int
    cell: int
    column: int


def _compute_strides(
    view: View, level: Level, grid: Size, box_offset: int, box_count: int
) -> _ElementStrides:
    cell_count, columns = grid[0] * grid[1], view.columns
    strides_by_layout = {
        "planes": (box_offset * columns, cell_count * columns, 1, cell_count),
        "rows": (box_offset * columns, cell_count * columns, columns, 1),
        "rows_by_cell": (box_offset * columns, columns, level.boxes_per_cell * columns, 1),
        "columns": (box_offset, cell_count, 1, box_count),
    }
    return _ElementStrides(box_count * columns, *strides_by_layout[view.layout])


def _set_grid(records: Any, parameters: Sequence[float], grid: Size, first_cell: int) -> None:
    records["cells"], records["grid_width"] = grid[0] * grid[1], grid[0]
    records["first_cell"] = first_cell
    for name, value in zip(_LEVEL_FIELDS, parameters, strict=True):
        records[name] = value


def _set_field(
    records: Any,
    field: int,
    view: View,
    anchor: int,
    strides: _ElementStrides,
    tensor: TensorFormat,
) -> None:
    dtype = tensor.dtype
    records["scale"][:, field], records["zero_point"][:, field] = tensor.quantization
    element_offset = strides.level + anchor * strides.anchor + view.start * strides.column
    records["address"][:, field] = (
        element_offset + np.arange(len(records)) * strides.frame
    ) * dtype.itemsize
    records["cell_step"][:, field], records["column_step"][:, field] = (
        strides.cell,
        strides.column,
    )
    records["dtype_code"][:, field], records["activated"][:, field] = (
        DTYPE_CODES[dtype],
        view.activated,
    )


def _compute_raw_threshold(conf: float, view: View) -> float:
    """Return a conservative bound: raw values at or below it cannot score above `conf`."""
    if view.activated:
        return conf
    lower_bound = conf * (1 - 1e-5)
    return math.log(lower_bound / (1 - lower_bound)) if lower_bound > 0 else -math.inf


def _infer_batch_size(
    head: Head,
    levels: Sequence[Level],
    grids: Sequence[Size],
    total_boxes: Mapping[str, int],
    formats: Mapping[str, TensorFormat],
    input_size: Size,
) -> int:
    """Validate each tensor's size and layout against its view, and return the batch size."""
    batch_sizes = set()
    for views, level, (width, height) in zip(head.views, levels, grids, strict=True):
        for view in views:
            shape, box_count = formats[view.tensor].shape, total_boxes[view.tensor]
            batch_size, remainder = divmod(math.prod(shape), box_count * view.columns or 1)
            matches_shape = view.matches_shape(
                shape, (width, height), level.boxes_per_cell, box_count
            )
            if box_count and (
                remainder
                or not matches_shape
                or not batch_size
                or (batch_size > 1 and shape[0] != batch_size)
            ):
                raise Error(
                    f"{view.tensor} has shape {list(shape)}; for input size "
                    f"{input_size[0]}x{input_size[1]}, expected {box_count} boxes of "
                    f"{view.columns} values in layout {view.layout}. "
                    "Check the order of the outputs, their layout and the input size."
                )
            batch_sizes.add(batch_size or 1)
    if len(batch_sizes) > 1:
        raise Error(
            f"The outputs have batch sizes {sorted(batch_sizes)}; expected them to be equal."
        )
    return batch_sizes.pop()


def _create_params(
    spec: Spec, head: Head, options: PostprocessOptions, cell_count: int
) -> tuple[Any, np.ndarray]:
    """Return the DECODE_PARAMS record, and a uint8 mask of the requested classes."""
    has_class_ids = head.views[0].class_id is not None
    class_span = spec.class_count or min(MAX_CLASSES, MAX_CANDIDATES // max(cell_count, 1))
    if cell_count * class_span > MAX_CANDIDATES:
        raise Error(f"{cell_count:,} boxes of {class_span:,} classes exceed 2^32 scores per frame.")
    multi_label = options.multi_label and not has_class_ids
    views, is_coded = head.views[0], head.box_form == "coded"
    keypoints = spec.keypoints if views.keypoints else None
    mask_weight_count = head.prototypes.columns if head.prototypes else 0
    fields = {
        "box_form": BOX_FORMS.index((spec.coding or "") if is_coded else head.box_form),
        "bins": spec.get_bin_count(head),
        "score_columns": spec.get_column_count("scores", head),
        "class_span": class_span,
        "max_det": min(options.max_det, cell_count * (class_span if multi_label else 1)),
        "multi_label": multi_label,
        "suppress": spec.selection.method == "nms" and not head.selected,
        "agnostic": options.agnostic,
        "root_scores": head.root_scores,
        "is_rotated": views.angle is not None,
        "angle_is_logit": is_coded and spec.angle_coding == "sigmoid",
        "mask_weights": mask_weight_count,
        "extra_columns": 5 * bool(views.angle)
        + 3 * (keypoints.count if keypoints else 0)
        + mask_weight_count,
        "conf": options.conf,
        "iou": options.iou,
        "softmax_threshold": _compute_raw_threshold(
            options.conf ** (1 + head.root_scores), views.scores
        ),
        "y_first": head.y_first,
        "peaks_only": head.peaks_only,
    }
    if keypoints:
        fields |= {"keypoints": keypoints.count, "keypoint_columns": keypoints.columns}
        fields |= {"keypoint_gain": keypoints.gain}
        fields |= {"keypoints_by_anchor": keypoints.by_anchor, "keypoints_by_box": keypoints.by_box}
    record = tuple(fields.get(name, 0) for name in DECODE_PARAMS.names or ())
    class_mask = np.full(class_span, options.classes is None, np.uint8)
    class_mask[[class_id for class_id in options.classes or () if class_id < class_span]] = 1
    return np.array([record], DECODE_PARAMS), class_mask
