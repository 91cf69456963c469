"""Ranks a level's supported layout candidates, and selects one or refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from boxwright.analysis import map_statistics
from boxwright.analysis.hints import Hints
from boxwright.analysis.layout_candidates import COMMON_BIN_COUNTS, LayoutCandidate
from boxwright.analysis.layout_checks import LayoutMatch
from boxwright.analysis.probe_result import ProbeResult
from boxwright.analysis.supported_layouts import has_shared_features
from boxwright.core.errors import Error
from boxwright.core.head import LevelViews

_COMMON_ANCHOR_COUNT = 3

_Criterion = Callable[[LayoutMatch], Any]


def _is_in_standard_order(outputs: LevelViews) -> bool:
    fields = (outputs.box, outputs.objectness, outputs.scores, *outputs.extra_views.values())
    views = [view for view in fields if view]
    starts = [view.start for view in views]
    return len({view.tensor for view in views}) == 1 and starts == sorted(starts)


def _list_measured_criteria(
    probe_result: ProbeResult, hints: Hints, level_count: int
) -> list[_Criterion]:
    shapes = {port.name: port.shape for port in probe_result.graph.outputs}

    def measure_bin_boundary(match: LayoutMatch) -> float:
        """Bins beside scores also fit a box, scores and keypoints, with a meaningless boundary."""
        candidate = match.candidate
        if not candidate.is_single_map or candidate.views.objectness or candidate.extra_width:
            return 0
        if candidate.bin_count == 1 and candidate.is_conventional:  # It also fits objectness.
            return not map_statistics.has_plausible_centers(candidate, probe_result) and bool(
                map_statistics.compute_column_gap(candidate, probe_result)
            )
        return match.outputs.scores.activated + map_statistics.compute_column_gap(
            candidate, probe_result
        )

    return [
        lambda match: match.box_fit.confirms_columns,
        lambda match: match.decodes_extra,
        lambda match: match.candidate.views.box.tensor in hints.box_tensors,
        lambda match: match.outputs.scores.activated,
        lambda match: match.candidate.anchor_count * level_count == len(hints.anchors),
        lambda match: match.candidate.class_count == hints.class_count,
        lambda match: (
            match.candidate.is_single_map
            and not match.candidate.extra_width
            and map_statistics.has_lowest_objectness(match.candidate, probe_result)
        ),
        measure_bin_boundary,
        lambda match: match.box_fit.coding is not None,
        lambda match: match.candidate.is_single_map and match.keypoints is not None,
        lambda match: match.outputs.box.columns in shapes.get(match.outputs.box.tensor, ())[2:-2],
        # A single raw map does not show whether it has objectness.
        lambda match: (
            not match.candidate.is_single_map and has_shared_features(match.candidate, probe_result)
        ),
        lambda match: map_statistics.has_low_background_scores(match.candidate, probe_result),
        lambda match: not match.candidate.is_single_map and _is_in_standard_order(match.outputs),
    ]


def _list_conventions(probe_result: ProbeResult) -> list[_Criterion]:
    def has_low_scores(match: LayoutMatch) -> bool:
        return map_statistics.has_low_background_scores(match.candidate, probe_result)

    return [
        lambda match: match.candidate.anchor_count * has_low_scores(match),
        lambda match: match.candidate.anchor_count == _COMMON_ANCHOR_COUNT,
        lambda match: match.candidate.class_count == 80,
        lambda match: match.candidate.bin_count * has_low_scores(match),
        lambda match: match.outputs.objectness is not None and match.outputs.box.layout == "rows",
        lambda match: match.candidate.bin_count in COMMON_BIN_COUNTS,
    ]


def _select_column_order(
    orders: list[LayoutMatch], probe_result: ProbeResult
) -> tuple[LayoutMatch, bool]:
    """Selects among orders of a box, objectness and classes. Returns (match, is_assumed)."""
    orders = [match for match in orders if match.box_fit.confirms_columns] or orders
    orders = [match for match in orders if match.outputs.objectness is None] or orders
    conventional = next((match for match in orders if match.candidate.is_conventional), None)
    lowest = [
        match
        for match in orders
        if map_statistics.has_lowest_objectness(match.candidate, probe_result)
    ]
    plausible = [
        match
        for match in orders
        if map_statistics.has_background_objectness(match.candidate, probe_result)
    ]
    # A rare class can be lower than objectness, so that alone does not overturn the convention.
    if conventional and (conventional in plausible or not plausible):
        return conventional, bool(lowest) and conventional not in lowest
    remaining = lowest or plausible or orders
    is_commutative = remaining[0].candidate.class_count == 1
    if len({match.candidate.views.box for match in remaining}) == 1 and is_commutative:
        return remaining[0], False
    return remaining[0], len(remaining) > 1


def _merge_column_orders(
    matches: list[LayoutMatch], probe_result: ProbeResult
) -> list[tuple[LayoutMatch, bool]]:
    """Keeps one column order for each anchor count of a single map with objectness."""
    groups: dict[Any, list[LayoutMatch]] = {}
    for match in matches:
        candidate = match.candidate
        has_orders = (
            candidate.is_single_map and candidate.views.objectness and not candidate.extra_width
        )
        groups.setdefault(candidate.anchor_count if has_orders else candidate, []).append(match)
    return [
        _select_column_order(group, probe_result) if group[1:] else (group[0], False)
        for group in groups.values()
    ]


def _is_unconfirmed_map(match: LayoutMatch, probe_result: ProbeResult, hints: Hints) -> bool:
    """Any single map with 6 columns or more fits one box, objectness and classes."""
    candidate = match.candidate
    if not candidate.is_single_map or candidate.anchor_count > 1 or candidate.extra_width:
        return False
    if match.box_fit.confirms_columns or candidate.class_count == hints.class_count:
        return False
    if candidate.views.objectness:
        return not map_statistics.has_lowest_objectness(candidate, probe_result)
    return not (
        match.outputs.scores.activated or map_statistics.compute_column_gap(candidate, probe_result)
    )


def select_best_match(
    matches: list[LayoutMatch], probe_result: ProbeResult, hints: Hints, level_count: int
) -> tuple[LayoutMatch, bool]:
    """Applies criteria, strongest first. Returns (match, whether only a convention decided)."""
    is_order_assumed = dict(_merge_column_orders(matches, probe_result))
    matches = list(is_order_assumed)
    measured_criteria = _list_measured_criteria(probe_result, hints, level_count)
    for index, criterion in enumerate(measured_criteria + _list_conventions(probe_result)):
        values = list(map(criterion, matches))
        best = max(values)
        matches = [match for match, value in zip(matches, values, strict=True) if value == best]
        if len(matches) == 1:
            candidate = matches[0].candidate
            is_measured = index < len(measured_criteria) or (
                candidate.anchor_count > 1
                and map_statistics.has_low_background_scores(candidate, probe_result)
            )
            is_measured &= not _is_unconfirmed_map(matches[0], probe_result, hints)
            return matches[0], is_order_assumed[matches[0]] or not is_measured
    layouts = {
        (match.candidate.views.box, match.candidate.extra_view, match.candidate.class_count)
        for match in matches
    }
    if len(layouts) == 1 == matches[0].candidate.class_count:  # Class times objectness commutes.
        return matches[0], False
    raise _create_ambiguity_error([match.candidate for match in matches])


def _create_ambiguity_error(candidates: list[LayoutCandidate]) -> Error:
    tensors = list(
        dict.fromkeys(view.tensor for candidate in candidates for view in candidate.views)
    )
    if len({candidate.views.box.tensor for candidate in candidates}) > 1:
        return Error(
            f"Cannot infer which of {' and '.join(tensors)} holds boxes and which holds scores. "
            "Name the box tensor of each level with --box-tensors."
        )
    class_counts = sorted({candidate.class_count for candidate in candidates})
    if len(class_counts) == 1:
        return Error(
            f"Cannot infer which of {' and '.join(tensors)} holds the scores. Describe the head "
            "in a Spec file, and pass it with --spec."
        )
    return Error(
        f"Cannot infer the class count: {' and '.join(tensors)} could hold "
        f"{' or '.join(map(str, class_counts))} classes. Pass the class names with --labels."
    )
