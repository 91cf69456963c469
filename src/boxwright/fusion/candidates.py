"""Builds the nodes that rank a head's cells and decode only the top candidates."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from boxwright.core import formulas
from boxwright.core.formulas import minimum
from boxwright.core.geometry import LetterboxTransform
from boxwright.core.head import View
from boxwright.fusion.plan import FusionPlan, to_float32
from boxwright.fusion.tables import HeadTables, gather_rows
from boxwright.graph.builder import Value, concatenate

# IoU is computed with the input scaled to at most this size, so that areas fit in float16.
_IOU_INPUT_SIZE = 32.0


class Candidates(NamedTuple):
    """Candidates in descending score order. Values are [batch, count, 1] unless stated.

    Attributes:
        box: The corners, in input pixels times `scale`. A rotated box is stored unrotated.
        scores: Zero marks a padding row.
        count: An int, or a Value if it depends on the data.
        is_complete: [batch, 1]. False if candidates above the threshold were dropped.
        cell_indices: [batch, count].
        angle: The rotation of `box`, or None for an axis-aligned head.
    """

    box: formulas.Box
    scale: float
    scores: Value
    class_ids: Value
    count: Any
    is_complete: Value
    cell_indices: Value
    angle: Value | None


def select_candidates(
    plan: FusionPlan, tables: HeadTables, transform: LetterboxTransform, conf: Any
) -> Candidates:
    spec, fusion, views = plan.spec, plan.fusion, plan.head.views[0]
    score_column_count = spec.get_column_count("scores", plan.head)
    builder = tables.gather_field("scores").builder
    multi_label = fusion.selection.multi_label and views.class_id is None
    requested_classes = list(fusion.classes or range(spec.class_count or 1))

    def compute_scores(raw_values: Value, cell_indices: Value | None = None) -> Value:
        if views.background:
            class_logits, background_logit = (
                tables.gather_field(part, cell_indices) for part in ("scores", "background")
            )
            max_logit = formulas.maximum(class_logits.max(2), background_logit)
            exponentials: Any = np.exp(class_logits - max_logit)
            scores = np.exp(raw_values - max_logit) / (
                exponentials.sum(2) + np.exp(background_logit - max_logit)
            )
        else:
            scores = _apply_activation(raw_values, views.scores)
        if views.objectness:
            objectness = _apply_activation(
                tables.gather_field("objectness", cell_indices), views.objectness
            )
            if views.objectness.activated:  # An IoU regressor has no sigmoid to bound it.
                objectness = formulas.clamp(objectness, formulas.ONE)
            scores = scores * objectness
        scores = np.sqrt(scores) if plan.head.root_scores else scores
        return (scores > conf).where(scores, 0)

    # Each cell's maximum score. The class filter is applied before any top-k limit.
    raw_values = tables.gather_field("scores")
    max_raw_values = (
        raw_values.take(requested_classes, 2)
        if fusion.classes and not views.class_id
        else raw_values
    ).max(2)
    cell_scores = compute_scores(max_raw_values)
    if plan.head.count:
        is_valid = (
            tables.tensors[plan.head.count].reshape(0, 1, 1) > np.arange(tables.cell_count)[:, None]
        )
        cell_scores = is_valid.where(cell_scores, 0)
    if fusion.classes and views.class_id:
        cell_scores = cell_scores * _create_class_mask(
            tables.gather_field("class_id"), requested_classes
        )
    elif fusion.classes and not multi_label:
        cell_scores = (~(max_raw_values < raw_values.max(2))).where(cell_scores, 0)
    scores, cell_indices, count, is_complete = _select_top_scores(
        plan, cell_scores.reshape(0, -1), tables.cell_count
    )

    if views.class_id:
        class_ids = tables.gather_field("class_id", cell_indices).astype(np.int32)
    elif multi_label:
        raw_values = tables.gather_field("scores", cell_indices)
        pair_scores = compute_scores(
            raw_values.take(requested_classes, 2) if fusion.classes else raw_values, cell_indices
        )
        cell_count = count
        scores, pair_indices, count, has_all_pairs = _select_top_scores(
            plan, pair_scores.reshape(0, -1), cell_count * len(requested_classes)
        )
        row = pair_indices // len(requested_classes)
        class_ids = (
            builder.add_constant(requested_classes, np.int32)
            .take(pair_indices - row * len(requested_classes), 0)
            .reshape(0, -1, 1)
        )
        cell_indices = gather_rows(
            plan, cell_indices.reshape(0, -1, 1), cell_count, row, 1
        ).reshape(0, -1)
        is_complete = is_complete & has_all_pairs
    else:
        raw_values = tables.gather_field("scores", cell_indices)
        class_ids = (
            (raw_values > -np.inf)
            .where(raw_values, -np.inf)
            .apply("ArgMax", dtype=np.int64, axis=2)
            .astype(np.int32)
        )
        if fusion.classes:  # ArgMax resolves a tie to the first class, which may be filtered out.
            class_mask = builder.add_constant(
                np.isin(np.arange(score_column_count), requested_classes), np.float32
            )
            scores = scores * class_mask.take(class_ids.reshape(0, -1), 0)

    scale = 2.0 ** np.floor(np.log2(_IOU_INPUT_SIZE / max(spec.input.size)))
    box, angle, is_finite = decode_boxes(plan, tables, cell_indices, transform, scale)
    scores = is_finite.where(scores.reshape(0, -1, 1), 0)
    left, top, right, bottom = (is_finite.where(side, 0) for side in box)
    box, angle = (left, top, right, bottom), None if angle is None else is_finite.where(angle, 0)
    return Candidates(box, scale, scores, class_ids, count, is_complete, cell_indices, angle)


def _apply_activation(raw_values: Value, view: View) -> Value:
    """Return scores, with 0 for NaN and infinity, which both fail the comparison."""
    return (abs(raw_values) < np.inf).where(
        raw_values if view.activated else raw_values.apply("Sigmoid"), 0
    )


def _create_class_mask(class_ids: Value, requested_classes: list[int]) -> Value:
    return (
        (class_ids.astype(np.int32) == np.reshape(requested_classes, (1, 1, -1)))
        .astype(np.float32)
        .max(2)
    )


def _select_top_scores(
    plan: FusionPlan, scores: Value, score_count: Any
) -> tuple[Value, Value, Any, Value]:
    """Return the top `scores` [batch, score_count], their indices, count and completeness."""
    count: Any = plan.fusion.candidates
    if count is None or plan.has_dynamic_candidate_count:
        passing_count = (scores > 0).astype(np.float32).sum(1)
        max_count = np.maximum(passing_count.max(0), np.float32(1)).reshape(1).astype(np.int64)
        if count is not None:
            max_count = minimum(max_count, count)
            return *scores.top_k(max_count), max_count, passing_count < count + 1
        count = max_count
    elif isinstance(score_count, Value):
        count = minimum(score_count, count)
    else:
        count = min(count, score_count)
    top_scores, indices = scores.top_k(count)
    includes_all = (
        plan.fusion.candidates is None or isinstance(count, Value) or count == score_count
    )
    last_score = (
        top_scores.slice(1, 0, 1) * 0 if includes_all else top_scores.slice(1, count - 1, count)
    )
    return top_scores, indices, count, ~(last_score > 0)


def decode_boxes(
    plan: FusionPlan,
    tables: HeadTables,
    cell_indices: Value,
    transform: LetterboxTransform,
    scale: float,
) -> tuple[formulas.Box, Value | None, Value]:
    """Return the scaled box, its angle, and a mask of the rows in which both are finite."""
    spec, head = plan.spec, plan.head
    raw_box = tables.gather_field("box", cell_indices)
    if head.views[0].size:
        raw_box = concatenate([raw_box, tables.gather_field("size", cell_indices)], 2)
    angle = tables.gather_field("angle", cell_indices) if head.views[0].angle else None
    if spec.get_bin_count(head) > 1:
        probabilities = raw_box.reshape(0, -1, spec.bins).apply("Softmax", axis=2)
        raw_box = (probabilities * np.arange(spec.bins).reshape(1, 1, -1)).sum(2).reshape(0, -1, 4)
    columns = (1, 0, 3, 2) if head.y_first else range(4)
    values: Any = [raw_box.slice(2, index, index + 1) for index in columns]
    if head.box_form == "coded":
        column, row, *level = tables.gather_cell_parameters(raw_box.builder, cell_indices)
        form_index = formulas.BOX_FORMS.index(spec.coding or "")
        is_activated = head.views[0].box.activated
        box = formulas.decode_grid_box(form_index, values, is_activated, (column, row), level)
        if angle is not None and spec.angle_coding == "sigmoid":
            angle = formulas.decode_angle_logit(angle)
        if angle is not None and form_index >= formulas.DISTANCES:
            box = formulas.rotate_box(
                box, formulas.compute_cell_center((column, row), level), angle
            )
    else:
        unit = [to_float32(side) for side in transform.input_size] if head.normalised else (1, 1)
        box = formulas.convert_to_corners(formulas.BOX_FORMS.index(head.box_form), values, unit)
    scaled_box = (box[0] * scale, box[1] * scale, box[2] * scale, box[3] * scale)
    magnitude = abs(raw_box).sum(2) if angle is None else abs(raw_box).sum(2) + abs(angle)
    return (
        scaled_box,
        angle,
        (abs(formulas.compute_area(scaled_box)) < np.inf) & (magnitude < np.inf),
    )
