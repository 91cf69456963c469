"""Greedy NMS in a graph: unrolled, with ONNX's operator, or with TensorRT's plugin."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from boxwright.core.formulas import HALF, cos, is_iou_above, is_rotated_iou_above, sin
from boxwright.fusion.candidates import Candidates
from boxwright.fusion.plan import FusionPlan
from boxwright.fusion.tables import gather_rows
from boxwright.graph.builder import Value, concatenate

_PLUGIN_OP = "EfficientNMS_TRT"
# OpenVINO suppresses at iou >= threshold, and Boxwright at iou > threshold.
_IOU_EPSILON = 1e-6
# Later rounds take only the undecided candidates: an eighth of them at the default 16 rounds. On
# COCO images at a threshold of 0.001, four rounds left at most 59 of 1,507 undecided.
_FULL_ROUNDS, _REDUCTION, _MIN_REDUCED_COUNT = 4, 128, 128


class NmsResult(NamedTuple):
    """Rows in descending score order. `scores` and `class_ids` are [batch, rows], zero-padded.

    `indices` refer to the candidates. `converged` is set only by unrolled NMS.
    """

    boxes: Value
    scores: Value
    class_ids: Value
    indices: Value | None = None
    converged: Value | None = None


def build_unrolled_nms(plan: FusionPlan, candidates: Candidates, iou: Any) -> NmsResult:
    """In each round, keep the boxes that no kept box of a higher rank overlaps.

    Greedy NMS is the only fixed point of this iteration, so a round without changes is exact.
    """
    builder, count, round_count = (
        candidates.scores.builder,
        candidates.count,
        plan.fusion.rounds or 1,
    )
    if isinstance(count, Value):
        ranks = (candidates.scores * 0 + 1).apply("CumSum", builder.add_constant(1, np.int32))
        reduced_count = None
    else:
        ranks = builder.add_constant(np.arange(count).reshape(1, -1, 1), np.int32)
        reduced_count = max(count * round_count // _REDUCTION, _MIN_REDUCED_COUNT)
        reduced_count = reduced_count if reduced_count <= count // 2 else None

    is_reduced = reduced_count is not None and round_count > _FULL_ROUNDS
    matrix = _create_suppression_matrix(plan, candidates, ranks, iou)
    valid_mask = (candidates.scores > 0).astype(np.float32)
    previous_mask, keep_mask = _run_rounds(
        matrix, valid_mask, _FULL_ROUNDS if is_reduced else round_count
    )
    changes = abs(keep_mask - previous_mask)
    if is_reduced:
        # An odd round keeps only boxes that survive, and the even one after it drops only boxes
        # that do not. The few that differ can be suppressed only by each other.
        assert reduced_count is not None
        has_overflow = changes.sum(1) > reduced_count
        is_undecided, indices = changes.reshape(0, -1).top_k(reduced_count)
        undecided = _gather_candidates(plan, candidates, indices)
        matrix = _create_suppression_matrix(plan, undecided, indices.reshape(0, -1, 1), iou)
        previous_survivors, survivors = _run_rounds(
            matrix, is_undecided.reshape(0, -1, 1), round_count - _FULL_ROUNDS
        )
        keep_mask = (
            previous_mask + (indices.reshape(0, 1, -1) == ranks).astype(np.float32) @ survivors
        )
        changes = abs(survivors - previous_survivors) + has_overflow.astype(np.float32)
    converged = changes.max(1).reshape(0, 1) < HALF
    return compact_candidates(plan, candidates, candidates.scores * keep_mask)._replace(
        converged=converged
    )


def _create_suppression_matrix(
    plan: FusionPlan, candidates: Candidates, ranks: Value, iou: Any
) -> Value:
    """Return [batch, i, j], which is 1 where candidate j ranks before i and overlaps it."""
    row_boxes: Any = [side.transpose(0, 2, 1) for side in candidates.box]
    if candidates.angle is None:
        matrix = is_iou_above(row_boxes, candidates.box, iou)
    else:
        cos_sin = cos(candidates.angle), sin(candidates.angle)
        row_cos_sin = [part.transpose(0, 2, 1) for part in cos_sin]
        matrix = is_rotated_iou_above(row_boxes, row_cos_sin, candidates.box, cos_sin, iou)
    matrix = matrix & (ranks.transpose(0, 2, 1) < ranks)
    if not plan.fusion.selection.agnostic:
        matrix = matrix & (candidates.class_ids == candidates.class_ids.transpose(0, 2, 1))
    return matrix.astype(np.float32)


def _run_rounds(matrix: Value, valid_mask: Value, round_count: int) -> tuple[Value, Value]:
    """Return the last two keep masks [batch, count, 1]. Column vectors avoid a transpose."""
    previous_mask = keep_mask = valid_mask
    for _ in range(round_count):
        previous_mask, keep_mask = keep_mask, (valid_mask - matrix @ keep_mask).apply("Relu")
    return previous_mask, keep_mask


def _gather_candidates(plan: FusionPlan, candidates: Candidates, indices: Value) -> Candidates:
    boxes = gather_rows(plan, concatenate(candidates.box, 2), candidates.count, indices, 4)
    return candidates._replace(
        box=[boxes.slice(2, side, side + 1) for side in range(4)],
        class_ids=gather_rows(plan, candidates.class_ids, candidates.count, indices, 1),
        angle=None
        if candidates.angle is None
        else gather_rows(plan, candidates.angle, candidates.count, indices, 1),
    )


def _scatter_by_class(plan: FusionPlan, candidates: Candidates, values: Value) -> Value:
    """Return [batch, candidate, class], with `values` at each candidate's class and 0 elsewhere."""
    classes = np.arange(plan.spec.class_count or 1).reshape(1, 1, -1)
    return (candidates.class_ids == classes).astype(np.float32) * values


def build_operator_nms(plan: FusionPlan, candidates: Candidates, iou: Any) -> NmsResult:
    builder, (left, top, right, bottom) = candidates.scores.builder, candidates.box
    # The operator would swap inverted corners. Clamp such a box to zero area instead.
    boxes = concatenate([left, top, np.maximum(left, right), np.maximum(top, bottom)], 2)
    # Ranks replace the scores, so that the result does not depend on how a runtime breaks ties.
    valid_mask = (candidates.scores > 0).astype(np.float32)
    ranks = valid_mask.apply("CumSum", builder.add_constant(1, np.int32), reverse=1) * valid_mask
    max_boxes = builder.add_int64_vector([plan.fusion.selection.max_det])
    iou_threshold: Any = np.minimum(iou + _IOU_EPSILON, 1)
    thresholds = [
        builder.add_constant(threshold, np.float32).reshape(1)
        for threshold in (iou_threshold, HALF)
    ]
    scores = (
        ranks if plan.fusion.selection.agnostic else _scatter_by_class(plan, candidates, ranks)
    ).transpose(0, 2, 1)
    selected_indices = boxes.apply(
        "NonMaxSuppression", scores, max_boxes, *thresholds, dtype=np.int64
    ).take([0, 2], 1)
    flat_scores = candidates.scores.reshape(0, -1)
    survivors = (flat_scores * 0).apply(
        "ScatterND", selected_indices, flat_scores.apply("GatherND", selected_indices)
    )
    return compact_candidates(plan, candidates, survivors)


def build_plugin_nms(plan: FusionPlan, candidates: Candidates, iou: float) -> NmsResult:
    selection, builder = plan.fusion.selection, candidates.scores.builder
    _, boxes, scores, class_ids = builder.add_node(
        _PLUGIN_OP,
        [concatenate(candidates.box, 2), _scatter_by_class(plan, candidates, candidates.scores)],
        [np.int32, np.float32, np.float32, np.int32],
        plugin_version="1",
        score_threshold=max(selection.conf, 1e-4),
        iou_threshold=iou,
        max_output_boxes=selection.max_det,
        background_class=-1,
        score_activation=0,
        box_coding=0,
        class_agnostic=int(selection.agnostic),
    )
    return NmsResult(boxes, scores, class_ids)


def compact_candidates(plan: FusionPlan, candidates: Candidates, scores: Value) -> NmsResult:
    """Return the top `plan.fusion.rows` candidates whose `scores` are nonzero."""
    builder, row_count, scores = scores.builder, plan.fusion.rows, scores.reshape(0, -1)
    if isinstance(candidates.count, Value) or candidates.count < row_count:
        scores = (
            scores.reshape(0, 1, 1, -1)
            .apply("Pad", builder.add_int64_vector([0] * 7 + [row_count]))
            .reshape(0, -1)
        )
    scores, indices = scores.top_k(row_count)
    indices = (scores > 0).where(indices, 0)
    boxes = gather_rows(plan, concatenate(candidates.box, 2), candidates.count, indices, 4)
    class_ids = gather_rows(plan, candidates.class_ids, candidates.count, indices, 1).reshape(0, -1)
    return NmsResult(boxes, scores, class_ids, indices)
