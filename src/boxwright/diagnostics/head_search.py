"""Ranks the plausible box codings and anchors of an anchor-based head."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from boxwright.analysis.families.anchored import PUBLISHED_ANCHORS
from boxwright.analysis.hints import Hints
from boxwright.analysis.overrides import apply_options, assign_anchors
from boxwright.core.head import Anchors, Coding
from boxwright.core.spec import Spec
from boxwright.diagnostics.findings import Certainty, Fault, Finding, RankedAnswer
from boxwright.diagnostics.fitting.assumed_anchors import have_same_boxes
from boxwright.diagnostics.trials import MIN_VIEW_COUNT, TrialRunner, compute_margin

_CODINGS: dict[Coding, str] = {"sigmoid_square": "v5", "sigmoid_exp": "darknet"}
_MIN_GAIN, _MIN_Z_SCORE, _SURE_Z_SCORE = 0.04, 3.0, 3.5
_MIN_BOXES_PER_ANCHOR = 4


def _get_anchors(spec: Spec) -> Anchors:
    levels = sorted(spec.levels, key=lambda level: level.stride)
    return tuple(anchor for level in levels for anchor in level.anchors)


def _apply_coding(spec: Spec, coding: Coding, anchors: Anchors) -> Spec:
    return apply_options(spec, Hints(anchors=anchors, coding=coding), spec.labels)


def _get_key(spec: Spec) -> tuple[Coding | None, Anchors]:
    return spec.coding, _get_anchors(spec)


def _describe_head(spec: Spec) -> str:
    sizes = ",".join(f"{side:.0f}" for anchor in _get_anchors(spec) for side in anchor)
    return f"{_CODINGS.get(spec.coding or 'distances', spec.coding)} coding with anchors {sizes}"


def _fit_anchors(runner: TrialRunner, spec: Spec) -> Anchors | None:
    """Fits anchors so that boxes have the sizes of the labeled objects at their centers."""
    anchors = np.array(_get_anchors(spec))
    # Widening each anchor by a distinct small factor identifies the anchor of each box.
    tags = 1 + np.arange(1, len(anchors) + 1)[:, None] * (1e-3, 0)
    tagged = replace(spec, levels=assign_anchors(spec.levels, tuple(map(tuple, anchors * tags))))
    rows = [np.empty((0, 3))]
    for sample in (sample for sample in runner.samples if sample.ground_truth):
        detections, tagged_detections = runner.detect_frame(
            [spec, tagged], sample.get_frame(0), iou=1.0
        )
        assert sample.ground_truth is not None
        boxes, true_boxes = detections.xyxy, sample.ground_truth.xyxy
        sizes, true_sizes = (
            boxes[:, 2:] - boxes[:, :2],
            true_boxes[:, 2:] - true_boxes[:, :2] + 1e-6,
        )
        distances = (
            np.abs(
                (boxes[:, None, :2] + boxes[:, None, 2:]) - (true_boxes[:, :2] + true_boxes[:, 2:])
            )
            / 2
        )
        distances = (distances / true_sizes).max(2) + (
            detections.class_ids[:, None] != sample.ground_truth.class_ids
        )
        is_unclipped = (
            (tagged_detections.xyxy > 0) & (tagged_detections.xyxy < sample.size * 2)
        ).all(1) & (sizes > 0).all(1)
        is_usable = is_unclipped & (distances.min(1) < 0.1) & (detections.scores > 0.2)
        anchor_indices = (
            (tagged_detections.xyxy[:, 2] - tagged_detections.xyxy[:, 0])[is_usable]
            / sizes[is_usable, 0]
            - 1
        ) * 1e3 - 1
        ratios = true_sizes[distances.argmin(1)][is_usable] / sizes[is_usable]
        rows.append(np.column_stack([anchor_indices.round(), ratios]))
    table = np.concatenate(rows)
    if len(table) < _MIN_BOXES_PER_ANCHOR * len(anchors):
        return None
    anchor_tables = (table[table[:, 0] == index] for index in range(len(anchors)))
    ratios = [
        np.median((anchor_table if len(anchor_table) >= _MIN_BOXES_PER_ANCHOR else table)[:, 1:], 0)
        for anchor_table in anchor_tables
    ]
    return tuple(map(tuple, (anchors * ratios).round(1).clip(0.1).tolist()))


def _score_specs(runner: TrialRunner, specs: list[Spec]) -> list[np.ndarray]:
    """Returns [image, view] for each Spec: how well its boxes match the labels, or each other."""
    tables = np.zeros((len(specs), len(runner.samples), MIN_VIEW_COUNT))
    for index in range(len(runner.samples)):
        for view in range(MIN_VIEW_COUNT):
            runner.detect_view(specs, index, view)
        for table, spec in zip(tables, specs, strict=True):
            for view, (scores, overlaps) in enumerate(
                runner.compute_support(spec, index, MIN_VIEW_COUNT)
            ):
                table[index, view] = (scores**2 * overlaps**2).sum() / ((scores**2).sum() + 0.1)
    return list(tables)


def select_head_by_fit(
    runner: TrialRunner, spec: Spec, default_spec: Spec, fitted_spec: Spec, certainty: Certainty
) -> tuple[Spec, list[Finding]]:
    """Exact anchors that the fit confirms, the user's or the family's, beat its estimates."""
    if have_same_boxes(runner, spec, fitted_spec):
        assumed = [key for key in ("coding", "anchors") if spec.origins.get(key) == "assumed"]
        return spec.with_origin("probed", *assumed), []
    selected = fitted_spec
    if len(_get_anchors(default_spec)) == len(_get_anchors(spec)):
        baseline = replace(spec, coding=default_spec.coding, levels=default_spec.levels)
        selected = baseline if have_same_boxes(runner, baseline, fitted_spec) else fitted_spec
    fault: Fault = "anchors" if selected.coding == spec.coding else "box_coding"
    message = (
        f"The head should be read as {_describe_head(selected)}, and not {_describe_head(spec)}. "
        "Its boxes then move with the image, and agree between anchors."
    )
    return selected.with_origin("probed", "coding", "anchors"), [Finding(fault, certainty, message)]


def search_head(
    runner: TrialRunner, spec: Spec, default_spec: Spec
) -> tuple[Spec, list[Finding], list[RankedAnswer]]:
    """`default_spec` is the Spec inferred from the model without overrides."""
    if spec.coding not in _CODINGS or len(_get_anchors(default_spec)) != len(_get_anchors(spec)):
        return spec, [], []
    baseline = replace(spec, coding=default_spec.coding, levels=default_spec.levels)
    is_probed = default_spec.origins.get("anchors") == "probed"
    strides, candidates = sorted(level.stride for level in spec.levels), [baseline, spec]
    if not is_probed:
        anchor_sets = [
            sum((by_stride[stride] for stride in strides), ())
            for by_stride in PUBLISHED_ANCHORS
            if sorted(by_stride) == strides
        ]
        for coding in (
            [default_spec.coding] if default_spec.origins.get("coding") == "probed" else _CODINGS
        ):
            assert coding is not None
            compatible_sets = [
                anchors
                for anchors in (_get_anchors(baseline), *anchor_sets)
                if len(anchors) == len(_get_anchors(spec))
            ]
            candidates += [_apply_coding(baseline, coding, anchors) for anchors in compatible_sets]
    candidates = list({_get_key(candidate): candidate for candidate in candidates[::-1]}.values())[
        ::-1
    ]
    current = next(candidate for candidate in candidates if _get_key(candidate) == _get_key(spec))
    if not candidates[1:]:
        return spec, [], []
    tables = dict(zip(candidates, _score_specs(runner, candidates), strict=True))

    def select_best(incumbent: Spec) -> Spec:
        best = max(tables, key=lambda candidate: tables[candidate].sum())
        margin = compute_margin(tables[best], tables[incumbent])
        return (
            best
            if margin.relative_gain > _MIN_GAIN and margin.z_score > _MIN_Z_SCORE
            else incumbent
        )

    selected = baseline if is_probed else select_best(baseline)
    if not is_probed and selected.coding and (anchors := _fit_anchors(runner, selected)):
        fitted = _apply_coding(selected, selected.coding, anchors)
        tables[fitted] = _score_specs(runner, [fitted])[0]
        selected = select_best(selected)
    margin = compute_margin(tables[selected], tables[current])
    # Without labels, uniformly oversized anchors score as well as the correct ones, or better.
    is_kept = (
        margin.relative_gain < _MIN_GAIN
        if runner.samples[0].ground_truth is not None
        else margin.relative_gain < -3 * _MIN_GAIN
    )
    selected = (
        current
        if is_kept and not is_probed and (selected != baseline or margin.z_score < -2)
        else selected
    )
    best_total = max(table.sum() for table in tables.values()) or 1
    ranking = [
        RankedAnswer(
            "head",
            _describe_head(candidate),
            float(table.sum() / best_total),
            candidate == current,
            candidate == selected,
        )
        for candidate, table in sorted(tables.items(), key=lambda item: -item[1].sum())
    ]
    if selected == current:
        return spec, [], ranking
    fault: Fault = "anchors" if selected.coding == spec.coding else "box_coding"
    is_sure = is_probed or (margin.z_score > _SURE_Z_SCORE and margin.relative_gain > _MIN_GAIN)
    certainty: Certainty = "sure" if is_sure else "likely" if margin.z_score > 1 else "possible"
    if selected != baseline and runner.samples[0].ground_truth is None:
        is_sure, certainty = False, "possible"  # Agreement between views favors oversized anchors.
    reason = (
        "The model's own tail shows it."
        if is_probed
        else f"Boxes then fit {margin.relative_gain:.0%} better."
    )
    reason = (
        reason
        if is_probed or margin.relative_gain >= 0.005
        else "That is the family's published way."
    )
    message = (
        f"The head should be read as {_describe_head(selected)}, "
        f"and not {_describe_head(spec)}. {reason}"
    )
    selected = selected.with_origin("probed" if is_sure else "assumed", "coding", "anchors")
    return selected, [Finding(fault, certainty, message)], ranking
