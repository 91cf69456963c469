"""Describes the axes and columns of a model's output tensors."""

from __future__ import annotations

from collections.abc import Iterator

from boxwright.core.head import Head, Level, LevelViews, View
from boxwright.core.spec import Spec, TensorSpec
from boxwright.reporting.summary import format_count

_BOX_FORM_DESCRIPTIONS = {
    "corners": "left, top, right, bottom",
    "corners_yx": "top, left, bottom, right",
    "centre_size": "centre x, centre y, width, height",
    "corner_size": "left, top, width, height",
}


def describe_output(spec: Spec, tensor: TensorSpec) -> Iterator[str]:
    head = spec.outputs
    if head is None:
        yield "Its layout is not known. Boxwright reads this model at its last convolutions."
        return
    level_indices = [
        index
        for index, views in enumerate(head.views)
        if any(view.tensor == tensor.name for view in views)
    ]
    if head.prototypes and head.prototypes.tensor == tensor.name:
        yield f"{head.prototypes.columns} mask prototypes, which cover the input, padding and all."
        return
    if not level_indices:
        yield "How many rows are real." if tensor.name == head.count else "Not needed for boxes."
        return
    views = head.views[level_indices[0]]
    first_view = next(view for view in views if view.tensor == tensor.name)
    levels = [spec.levels[index] for index in level_indices] if head.gridded else []
    yield f"Axes: {_describe_axes(spec, tensor, first_view, levels)}."
    start = 0
    for level in levels:
        (width, height), boxes_per_cell = level.get_grid_size(spec.input.size), level.boxes_per_cell
        box_count = width * height * boxes_per_cell
        order = (
            "cell by cell" if first_view.layout == "rows_by_cell" else "one anchor after another"
        )
        anchors = f", {boxes_per_cell} boxes a cell, {order}" * (boxes_per_cell > 1)
        grid = f"a grid of {width}x{height} at stride {level.stride}, row by row{anchors}"
        yield f"Boxes {start} to {start + box_count - 1}: {grid}."
        start += box_count
    for view, width, description in sorted(
        _describe_columns(spec, head, views), key=lambda part: part[0].start
    ):
        if view.tensor == tensor.name:
            last_column = view.start + width - 1
            yield f"Column{f's {view.start} to' * (width > 1)} {last_column}: {description}."


def _describe_axes(spec: Spec, tensor: TensorSpec, view: View, levels: list[Level]) -> str:
    columns, rank = f"the {format_count(view.columns, 'column')} below", len(tensor.shape)
    boxes_per_cell = levels[0].boxes_per_cell if levels else 1
    stacked_columns = (
        f"{boxes_per_cell} anchors, each with {columns}" if boxes_per_cell > 1 else columns
    )
    axes_by_rank = {
        "planes": [
            [stacked_columns, "cell"],
            [stacked_columns, "y", "x"],
            ["anchor", columns, "y", "x"],
        ],
        "rows": [["box", columns], ["anchor", "cell", columns], ["anchor", "y", "x", columns]],
        "rows_by_cell": [
            ["box", columns],
            ["y", "x", stacked_columns],
            ["y", "x", "anchor", columns],
        ],
        "columns": [[columns, "box"], [columns, "y", "x"], [columns, "anchor", "y", "x"]],
    }[view.layout]
    if rank < 3:
        is_batched = rank == 2 and view.columns == 1 and tensor.shape[1] != 1
        return "batch, box" if is_batched else ", ".join(["box", columns][:rank])
    if rank == 4 and view.layout == "rows" and boxes_per_cell == 1:
        is_feature_map = (
            bool(levels) and tensor.shape[1:3] == levels[0].get_grid_size(spec.input.size)[::-1]
        )
        return f"batch, {'y, x' if is_feature_map else 'box, a spare axis'}, {columns}"
    return ", ".join(["batch", *axes_by_rank[min(rank, 5) - 3]])


def _describe_columns(spec: Spec, head: Head, views: LevelViews) -> Iterator[tuple[View, int, str]]:
    def describe_probability(view: View) -> str:
        return "from 0 to 1" if view.activated else "as a logit (a raw number, before the sigmoid)"

    if head.box_form != "coded":
        unit = "shares of the input's size" if head.normalised else "the network's pixels"
        unit = _describe_restored_pixels(spec, head) or unit
        box = f"the box's {_BOX_FORM_DESCRIPTIONS[head.box_form]}, in {unit}"
    elif spec.coding in ("distances", "log_distances"):
        bins = f", as {spec.bins} bins each" * (spec.get_bin_count(head) > 1)
        box = f"distances left, up, right and down from the cell's middle{bins}"
    else:
        center, size = ("ty, tx", "th, tw") if head.y_first else ("tx, ty", "tw, th")
        box = f"{center}, {size}: a box coded against its cell, not yet in pixels"
        if views.size:
            box = f"{center}: the box's centre, coded against its cell"
            yield views.size, 2, f"{size}: the box's size, not yet in pixels"
    yield views.box, spec.get_column_count("box", head), box
    if views.objectness:
        yield (
            views.objectness,
            1,
            f"objectness (is anything there?), {describe_probability(views.objectness)}",
        )
    scores = "the score" if views.class_id else "a score for each class"
    yield (
        views.scores,
        spec.get_column_count("scores", head),
        f"{scores}, {describe_probability(views.scores)}",
    )
    if views.class_id:
        yield views.class_id, 1, "the class number"
    if views.frame_index:
        yield views.frame_index, 1, "which frame of the batch the box is in"
    if views.background:
        yield views.background, 1, "the logit of no object"
    if views.angle:
        is_raw = head.box_form == "coded" and spec.angle_coding == "sigmoid"
        yield views.angle, 1, "the angle in radians" + ", as (sigmoid(v) - 0.25) * pi" * is_raw
    if views.keypoints and (keypoints := spec.keypoints):
        axes = "y, x" if head.y_first else "x, y"
        fields = (
            f"{axes} and a confidence {describe_probability(views.keypoints)}"
            if keypoints.columns > 2
            else axes
        )
        yield (
            views.keypoints,
            spec.get_column_count("keypoints", head),
            f"{keypoints.count} keypoints: {fields}",
        )
    if views.mask_weights:
        yield (
            views.mask_weights,
            spec.get_column_count("mask_weights", head),
            "a weight for each prototype",
        )


def _describe_restored_pixels(spec: Spec, head: Head) -> str | None:
    resize = spec.input.graph_resize
    if spec.input.has_frame_coordinates(head):
        return "the frame's pixels"
    return "the pixels of the model's input" if resize and resize.restores_boxes else None
