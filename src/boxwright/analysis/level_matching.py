"""Finds the one layout that every level of a head supports."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from boxwright.analysis.hints import Hints
from boxwright.analysis.layout_candidates import LayoutCandidate, generate_candidates
from boxwright.analysis.layout_checks import LayoutMatch, LayoutMatcher
from boxwright.analysis.probe_result import ProbeResult
from boxwright.analysis.ranking import select_best_match
from boxwright.analysis.supported_layouts import has_distinct_bin_count, is_supported_match
from boxwright.analysis.tail import LevelProbe, probe_levels
from boxwright.core.head import View


def match_levels(
    probe_result: ProbeResult, hints: Hints, prototypes: View | None
) -> tuple[list[LayoutMatch], bool]:
    """Returns each level's match, and whether only a convention selected the layout.

    The finest level selects it, as its statistics have the most cells and the least padding.
    The list is empty if no layout matches every level.
    """
    level_probes, is_quantized = probe_levels(
        probe_result, prototypes.tensor if prototypes else None
    )
    if not level_probes:
        return [], False

    def generate_level_candidates(level: LevelProbe) -> Iterable[LayoutCandidate]:
        channel_counts = {name: len(values) for name, values in level.synthetic_maps.items()}
        return generate_candidates(
            channel_counts, prototypes.columns if prototypes else 0, hints.class_count
        )

    def match_candidates(level: LevelProbe, candidates: Iterable[LayoutCandidate]) -> Any:
        matcher = LayoutMatcher(level, probe_result.box_unit, is_quantized)
        return list(filter(None, map(matcher.match_candidate, candidates)))

    finest, *others = sorted(level_probes, key=lambda level: -math.prod(level.grid))
    finest_matches = [
        match
        for match in match_candidates(finest, generate_level_candidates(finest))
        if is_supported_match(match, probe_result, hints)
    ]
    matches_by_grid = {}
    for level in others:
        keys = {match.candidate.key for match in finest_matches}
        candidates = (item for item in generate_level_candidates(level) if item.key in keys)
        matches_by_grid[level.grid] = matches = [
            match
            for match in match_candidates(level, candidates)
            if match.candidate.is_single_map or is_supported_match(match, probe_result, hints)
        ]
        # A few cells can match by chance, so a layout must match on every level.
        signatures = {match.signature for match in matches}
        finest_matches = [match for match in finest_matches if match.signature in signatures]
    if not finest_matches:
        return [], False
    selected = {
        finest.grid: select_best_match(finest_matches, probe_result, hints, 1 + len(others))
    }
    if not has_distinct_bin_count(selected[finest.grid][0], probe_result, hints):
        return [], False
    signature = selected[finest.grid][0].signature
    for grid, matches in matches_by_grid.items():  # Maps of equal width remain to be assigned.
        equivalents = [match for match in matches if match.signature == signature]
        selected[grid] = select_best_match(equivalents, probe_result, hints, len(level_probes))
    is_assumed = any(
        is_assumed
        for grid, (match, is_assumed) in selected.items()
        if grid == finest.grid or not match.candidate.is_single_map
    )
    return [selected[level.grid][0] for level in level_probes], is_assumed
