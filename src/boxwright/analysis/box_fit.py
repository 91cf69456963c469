"""Locates a level's boxes in the tail's outputs, and fits their coding and anchors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from boxwright.analysis.tail import LevelProbe, OutputTable
from boxwright.core import formulas
from boxwright.core.formulas import BOX_FORMS, sigmoid
from boxwright.core.geometry import Size
from boxwright.core.head import BoxForm, Coding, Level, View

PLAIN_FORMS: tuple[BoxForm, ...] = get_args(BoxForm)[1:]
_SAMPLED_CELL_COUNT = 128


@dataclass(frozen=True)
class BoxFit:
    """`coding` is None if the tail passes the raw boxes through, which hides their coding.

    `is_reduced` means that the tail outputs the expected value of each distance's bins, in cells.
    """

    view: View
    form: BoxForm
    level: Level
    coding: Coding | None = None
    is_normalized: bool = False
    is_reduced: bool = False

    @property
    def confirms_columns(self) -> bool:
        """Whether the tail computes with the box columns, which no other columns reproduce."""
        return self.form != "coded" or self.is_reduced


def generate_corner_candidates(
    values: np.ndarray, size: Size
) -> Iterator[tuple[BoxForm, bool, np.ndarray]]:
    """Yields (form, is_normalized, pixel corners) for each interpretation of four columns."""
    for form, is_normalized in itertools.product(PLAIN_FORMS, (False, True)):
        columns: Any = np.moveaxis(values, -1, 0)
        corners = formulas.convert_to_corners(
            BOX_FORMS.index(form), columns, size if is_normalized else (1, 1)
        )
        yield form, is_normalized, np.stack(corners, -1)


def _reduce_bins(raw: np.ndarray) -> np.ndarray:
    weights = np.exp(raw.reshape(*raw.shape[:-1], 4, -1))
    return weights @ np.arange(weights.shape[-1]) / weights.sum(-1)


def decode_boxes(
    coding: Coding, level: Level, raw: np.ndarray, cell_xy: Any, angles: Any = None
) -> np.ndarray:
    """Returns corners [anchor, cell, 4] for raw values [anchor, cell, 4 * bins]."""
    if raw.shape[-1] > 4:
        raw = _reduce_bins(raw)
    parameters = np.array([level.get_decode_parameters(anchor) for anchor in range(len(raw))]).T[
        ..., None
    ]
    values: Any = np.moveaxis(raw, -1, 0)
    box = formulas.decode_grid_box(BOX_FORMS.index(coding), values, False, cell_xy, parameters)
    if angles is not None and coding.endswith("distances"):
        box = formulas.rotate_box(box, formulas.compute_cell_center(cell_xy, parameters), angles)
    return np.stack(box, -1)


def fit_boxes(
    tables: Sequence[OutputTable],
    raw: np.ndarray,
    angles: Any,
    level_probe: LevelProbe,
    size: Size,
    is_quantized: bool,
) -> BoxFit | None:
    """`raw` is the tail's synthetic input, [anchor, cell, 4 * bins]. Prefers decoded boxes."""
    cells = np.unique(np.linspace(0, raw.shape[1] - 1, _SAMPLED_CELL_COUNT).astype(int))
    raw, cell_xy = raw[:, cells], np.divmod(cells, level_probe.grid[0])[::-1]
    base_level, angles = (
        Level(level_probe.stride, len(raw)),
        None if angles is None else angles[:, cells],
    )
    # Exports put the box first or last, or within a score or two of either end.
    end_offsets = (4, 5, 6, raw.shape[-1], raw.shape[-1] + 1)
    sampled_tables = [
        (replace(view, start=start), values[..., start:])
        for view, values in ((view, values[:, cells]) for view, values in tables)
        for start in dict.fromkeys((0, 1, 2, *(view.columns - offset for offset in end_offsets)))
        if 0 <= start <= view.columns - 4
    ]
    decode_cached = functools.cache(
        lambda coding, level: decode_boxes(coding, level, raw, cell_xy, angles)
    )
    sources = np.concatenate([rows[:, cells[:8]] for rows in level_probe.synthetic_maps.values()])
    sources = np.concatenate([sources, sigmoid(sources)])
    for view, values in sampled_tables:
        # Most candidates of a raw map fail here, which is far cheaper than fitting each coding.
        if len(cells) >= 8 and np.abs(sources - values[0, :8, 0]).max(1).min() < 1e-4:
            continue
        for form, is_normalized, corners in generate_corner_candidates(values[..., :4], size):
            for coding, level in _generate_codings(raw, corners, cell_xy, base_level):
                expected = decode_cached(coding, level)
                magnitude = np.abs(expected).max(-1, keepdims=True)
                tolerance = (0.25 + is_quantized * 4) * level.stride / 8 + (
                    0.002 + is_quantized * 0.01
                ) * magnitude
                if np.mean(np.abs(corners - expected) <= tolerance) > 0.98:
                    return BoxFit(view, form, level, coding, is_normalized)

    passthroughs: list[tuple[Coding | None, np.ndarray]] = [(None, raw)]
    if raw.shape[-1] == 4:
        activated_centers = np.concatenate([sigmoid(raw[..., :2]), raw[..., 2:]], -1)
        passthroughs += [("sigmoid_square", sigmoid(raw)), ("sigmoid_exp", activated_centers)]
    else:
        passthroughs.append((None, _reduce_bins(raw)))
    for (probed_coding, expected), (view, values) in itertools.product(
        passthroughs, sampled_tables
    ):
        actual, is_reduced = values[..., : expected.shape[-1]], expected.shape != raw.shape
        tolerance = 0.01 + is_reduced * (0.02 + is_quantized * 0.5)
        if actual.shape == expected.shape and np.abs(actual - expected).max() <= tolerance:
            return BoxFit(
                replace(view, activated=probed_coding is not None),
                "coded",
                base_level,
                probed_coding,
                is_reduced=is_reduced,
            )
    return None


def _generate_codings(
    raw: np.ndarray, corners: np.ndarray, cell_xy: tuple[Any, Any], base_level: Level
) -> Iterator[tuple[Coding, Level]]:
    """Yields each coding, with the anchors and gain that best reproduce `corners`."""
    corner_level = replace(base_level, cell_centre=0)
    yield "distances", base_level
    yield "distances", corner_level
    if raw.shape[-1] > 4:
        return
    # The cut may come after a multiplication by the stride.
    for level in (base_level, corner_level):
        yield "distances", replace(level, anchors=((1.0, 1.0),) * len(raw))
        yield "log_distances", level
    if len(raw) == 1:
        yield "offset_exp", base_level
    sizes = corners[..., 2:] - corners[..., :2]
    offsets = (corners[..., :2] + sizes / 2) / base_level.stride - np.stack(cell_xy, -1) - 0.5
    centered_sigmoid = sigmoid(raw[..., :2]) - 0.5
    gain = round(float(np.median(offsets * centered_sigmoid / (centered_sigmoid**2 + 1e-9))), 2)
    unit_sizes: dict[Coding, np.ndarray] = {
        "sigmoid_square": formulas.decode_sqrt_size(sigmoid(raw[..., 2:]), 1),
        "sigmoid_exp": formulas.decode_log_size(raw[..., 2:], 1),
    }
    for coding, unit_size in unit_sizes.items():
        anchors = np.median(sizes / unit_size, 1).astype(float).round(3)
        if gain > 0.5 and (anchors > 0).all():
            pairs = tuple((width, height) for width, height in anchors.tolist())
            yield coding, replace(base_level, anchors=pairs, centre_gain=gain)
