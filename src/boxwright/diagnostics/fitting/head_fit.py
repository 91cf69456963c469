"""Selects the layout and coding that explain the observations best, and rates the evidence."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxwright.core.spec import Spec
from boxwright.diagnostics.findings import FitReport
from boxwright.diagnostics.fitting.geometry import (
    BoxCoding,
    Geometry,
    fit_coding,
    pair_observations,
)
from boxwright.diagnostics.fitting.observations import Observations

MIN_IMAGE_COUNT, _SURE_IMAGE_COUNT, _MIN_EDGE_IMAGE_COUNT = 5, 10, 3
_MIN_PAIR_COUNT = 30
_MAX_LOG_SIZE = 7  # Larger values are lengths. An exponential or a sigmoid would saturate.
# Correct codings of trained heads have a loss of 0.2 to 0.53, by the model's accuracy.
_MAX_LOSS, _LOSS_TOLERANCE, _SIMPLER_CODING_MARGIN = 0.58, 0.04, 0.005
_MIN_AGREEMENT, _SURE_AGREEMENT = 0.72, 0.8
_MIN_ZOOM_RESPONSE = 0.75  # Correct codings of trained heads have 0.85 to 0.99.
_MAX_ANCHOR_ERROR, _SURE_ANCHOR_ERROR = 0.12, 0.05
_MIN_EDGE_RATIO, _MAX_EDGE_RATIO, _DECISIVE_EDGE_IMAGE_COUNT = 0.5, 1.35, 10
# False detections do not move with the image, and score well below a model's best.
_MIN_RELATIVE_SCORES = (0.65, 0.82)
_MIN_RELATIVE_ROW_COUNT = 0.3


class HeadFit(NamedTuple):
    """`spec` is None if the evidence is insufficient, and `doubts` then name the images needed."""

    spec: Spec | None
    report: FitReport | None
    doubts: tuple[str, ...]


class _Candidate(NamedTuple):
    layout: Spec
    observations: Observations
    geometry: Geometry


def _list_anchor_strides(layout: Spec) -> np.ndarray:
    return np.array([level.stride for level in layout.levels for _ in range(level.boxes_per_cell)])


def _generate_variants(
    layout: Spec, observations: Observations, codings: Sequence[BoxCoding]
) -> Iterator[tuple[Spec, Observations, Sequence[BoxCoding]]]:
    """Yields the axis orders and cell spacings. They need no further runs of the network."""
    size = layout.input.size
    is_divisible = not any(side % level.stride for side in size for level in layout.levels)
    for y_first, spans_input in itertools.product((False, True), repeat=2):
        if (y_first and layout.bins > 1) or (spans_input and is_divisible):
            continue
        levels = tuple(replace(level, spans_input=spans_input) for level in layout.levels)
        cell_sizes = np.array(
            [level.get_cell_size(size) for level in levels for _ in range(level.boxes_per_cell)]
        )
        yield (
            replace(layout, levels=levels, cut=replace(layout.head, y_first=y_first)),
            replace(
                observations,
                strides=cell_sizes[observations.anchor_indices],
                values=observations.values[:, [1, 0, 3, 2] if y_first else slice(None)],
            ),
            [
                coding
                for coding in codings
                if (layout.bins == 1 or coding.name == "distances")
                and (coding.has_anchor_offsets or not (y_first or spans_input))
            ],
        )


def _fit_layout(
    layout: Spec,
    observations: Observations,
    codings: Sequence[BoxCoding],
    min_relative_score: float,
) -> _Candidate | None:
    if not len(observations):
        return None
    min_score = min_relative_score * np.quantile(observations.scores, 0.98)
    observations = observations.select_rows(observations.scores > min_score)
    pairs, strides = pair_observations(observations), _list_anchor_strides(layout)
    if len(pairs.first) < _MIN_PAIR_COUNT:
        return None
    best, typical_size_value = None, np.median(abs(observations.values[:, 2:]))
    for variant, rows, variant_codings in _generate_variants(layout, observations, codings):
        for coding in variant_codings:
            if coding.name not in ("distances", "prior_linear") and (
                typical_size_value * coding.size_gain > _MAX_LOG_SIZE
            ):
                continue
            geometry = fit_coding(rows, pairs, coding, strides)
            if best is None or geometry.loss < best.geometry.loss - _SIMPLER_CODING_MARGIN:
                best = _Candidate(variant, rows, geometry)
    return best


def _select_candidate(candidates: list[_Candidate]) -> _Candidate:
    """A layout that reads only some anchors or classes has a low loss too, so coverage decides."""
    max_loss = min(item.geometry.loss for item in candidates) + _LOSS_TOLERANCE
    candidates = [item for item in candidates if item.geometry.loss <= max_loss]
    min_row_count = _MIN_RELATIVE_ROW_COUNT * max(len(item.observations) for item in candidates)
    return max(
        (item for item in candidates if len(item.observations) >= min_row_count),
        key=lambda item: (
            np.count_nonzero(item.geometry.anchor_image_counts),
            -len(item.geometry.anchors),
        ),
    )


def _estimate_anchor_error(candidate: _Candidate) -> float:
    """Fits alternate images separately. Half the difference estimates the full fit's error."""
    layout, observations, geometry = candidate
    ranks = np.unique(observations.image_indices, return_inverse=True)[1]
    halves = []
    for parity in range(2):
        rows = observations.select_rows(ranks % 2 == parity)
        if not len(rows) or not len((pairs := pair_observations(rows)).first):
            return 1.0
        halves.append(fit_coding(rows, pairs, geometry.coding, _list_anchor_strides(layout)))
    weights = np.minimum(*(half.anchor_image_counts for half in halves))
    errors = abs(np.log(halves[0].anchors / halves[1].anchors)).max(1) / 2
    return float(np.average(errors, weights=weights)) if weights.any() else 1.0


def _describe_insufficiency(geometry: Geometry | None, anchor_error: float) -> str | None:
    if geometry is None or geometry.image_count < MIN_IMAGE_COUNT:
        return (
            f"Only {geometry.image_count if geometry else 0} images gave repeatable detections; "
            f"expected at least {MIN_IMAGE_COUNT}. Give 12 or more different color images, each "
            "with objects of the classes that the model was trained on."
        )
    # Boxes far larger than their objects agree with each other, but cross the image's edges.
    is_oversized = geometry.edge_ratios.max() < _MIN_EDGE_RATIO
    if geometry.loss > _MAX_LOSS or geometry.agreement < _MIN_AGREEMENT or is_oversized:
        return (
            f"No box coding makes the boxes move with the image: the best, {geometry.coding.name}, "
            f"gives a median IoU of {geometry.agreement:.2f} between boxes of one object. Give "
            "images with sharp, separate objects, like those used in training. If that fails too, "
            "describe the head in a Spec file."
        )
    if not _MIN_ZOOM_RESPONSE <= geometry.zoom_response <= 1 / _MIN_ZOOM_RESPONSE:
        return (
            f"No box coding makes the boxes grow with the image: under the best, "
            f"{geometry.coding.name}, a zoom of 2 scales them by {2**geometry.zoom_response:.1f}. "
            "Take the coding from the model's source, and describe the head in a Spec file."
        )
    if not geometry.coding.has_anchor_offsets and geometry.edge_image_count < _MIN_EDGE_IMAGE_COUNT:
        return (
            "Too few objects were detected when cut by the image's edge, so the anchors' common "
            "scale is unknown. Give images with large objects, some partly outside the image."
        )
    edge_ratio = np.exp(abs(np.log(geometry.edge_ratios)).min())
    if geometry.edge_image_count >= _DECISIVE_EDGE_IMAGE_COUNT and edge_ratio > _MAX_EDGE_RATIO:
        return (
            f"With {geometry.coding.name}, the boxes of cut objects miss the image's edge by a "
            f"factor of {edge_ratio:.1f}, so centre_gain is not {geometry.coding.center_gain:g}. "
            "Take the variances and priors from the training configuration, into a Spec file."
        )
    if anchor_error > _MAX_ANCHOR_ERROR:
        return (
            f"The fitted anchors have a standard error of {anchor_error:.0%}; expected at most "
            f"{_MAX_ANCHOR_ERROR:.0%}. Give more images, with objects of many sizes."
        )
    return None


def _list_unmeasured_anchors(candidate: _Candidate) -> Iterator[str]:
    geometry = candidate.geometry
    is_unmeasured = geometry.anchor_image_counts < 2
    if is_unmeasured.any() and not geometry.coding.has_linear_sizes:
        strides = np.unique(_list_anchor_strides(candidate.layout)[is_unmeasured]).tolist()
        sizes = np.sqrt(geometry.anchors[is_unmeasured].prod(1))
        yield (
            f"{len(sizes)} of {len(is_unmeasured)} anchors, on strides {strides}, responded in "
            "fewer than 2 images, so their sizes are estimates. Images with objects of about "
            f"{', '.join(f'{size:.0f}' for size in sizes)} input pixels would measure them."
        )


def _create_spec(layout: Spec, geometry: Geometry) -> Spec:
    coding, anchors = geometry.coding, iter(geometry.anchors.round(2).clip(0.01).tolist())
    levels = tuple(
        replace(
            level,
            anchors=tuple(map(tuple, itertools.islice(anchors, level.boxes_per_cell))),
            centre_gain=coding.center_gain,
            cell_centre=coding.cell_center,
            size_gain=coding.size_gain,
        )
        for level in layout.levels
    )
    return replace(layout, levels=levels, coding=coding.name)


def fit_head(
    layouts: Sequence[Spec], observations: Sequence[Observations], codings: Sequence[BoxCoding]
) -> HeadFit:
    """`observations` has an entry for each layout. Earlier layouts and codings win ties."""
    fits = []
    for min_relative_score in _MIN_RELATIVE_SCORES:
        candidates = [
            _fit_layout(layout, rows, codings, min_relative_score)
            for layout, rows in zip(layouts, observations, strict=True)
        ]
        fits.append(_evaluate_candidates([candidate for candidate in candidates if candidate]))
        if fits[-1].spec:
            return fits[-1]
    return fits[0]


def _evaluate_candidates(candidates: list[_Candidate]) -> HeadFit:
    if not candidates:
        return HeadFit(None, None, (_describe_insufficiency(None, 1) or "",))
    candidate = _select_candidate(candidates)
    geometry, anchor_error = candidate.geometry, _estimate_anchor_error(candidate)
    spec = _create_spec(candidate.layout, geometry)
    insufficiency = _describe_insufficiency(geometry, anchor_error)
    is_sure = (
        geometry.image_count >= _SURE_IMAGE_COUNT
        and geometry.agreement >= _SURE_AGREEMENT
        and anchor_error <= _SURE_ANCHOR_ERROR
    )
    report = FitReport(
        "possible" if insufficiency else "sure" if is_sure else "likely",
        geometry.coding.name,
        tuple(anchor for level in spec.levels for anchor in level.anchors),
        round(geometry.agreement, 3),
        round(anchor_error, 3),
        geometry.image_count,
    )
    if insufficiency:
        return HeadFit(None, report, (insufficiency,))
    return HeadFit(spec, report, tuple(_list_unmeasured_anchors(candidate)))
