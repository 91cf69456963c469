"""The options of a sliding-window search, and their validation."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.core.errors import Error, validate_choice
from boxwright.core.geometry import MAX_FRAME_SIDE, Size

MIN_SCALE_FACTOR, MAX_PADDING = 1.001, 1024
HOG_ONLY_OPTIONS = ("window_stride", "padding", "hit_threshold", "grouping")


@dataclass(frozen=True)
class SearchOptions:
    """A size that contains a zero sets no limit. A `scale_factor` of None scans one level."""

    scale_factor: float | None
    min_neighbors: float
    min_size: Size = (0, 0)
    max_size: Size = (0, 0)
    window_stride: Size = (0, 0)
    padding: Size = (0, 0)
    hit_threshold: float = 0.0
    grouping: str = "neighbors"

    def is_size_allowed(self, window: Any) -> Any:
        max_size = self.max_size if all(self.max_size) else (math.inf, math.inf)
        return ((window >= self.min_size) & (window <= max_size)).all(-1)


def create_search_options(is_hog: bool, **overrides: Any) -> SearchOptions:
    """Return OpenCV's defaults, updated with the `overrides` that are not None."""
    options = {"scale_factor": 1.05 if is_hog else 1.1, "min_neighbors": 2 if is_hog else 3}
    options |= {name: value for name, value in overrides.items() if value is not None}
    validated: dict[str, Any] = {}
    for name, value in options.items():
        if name in HOG_ONLY_OPTIONS and not is_hog:
            raise Error(f"{name} is an option of HOG, but this is a cascade. Remove it.")
        if name == "grouping":
            normalized = str(value).lower().replace("bour", "bor")
            validated[name] = validate_choice(name, normalized, ("neighbors", "meanshift"))
        elif name in ("scale_factor", "min_neighbors", "hit_threshold"):
            minimum = {"scale_factor": MIN_SCALE_FACTOR, "min_neighbors": 0}.get(name, -math.inf)
            if not isinstance(value, numbers.Real) or not minimum <= float(value):
                bound = f" of at least {minimum}" * (minimum >= 0)
                raise Error(f"{name} is {value!r}; expected a number{bound}.")
            validated[name] = max(min(float(value), 1e30), -1e30)
        else:
            validated[name] = validate_size_pair(
                name, value, MAX_PADDING if name == "padding" else MAX_FRAME_SIDE
            )
    search_options = SearchOptions(**validated)
    if all(search_options.max_size) and any(
        map(int.__gt__, search_options.min_size, search_options.max_size)
    ):
        raise Error(
            f"min_size={search_options.min_size} is above the maximum, "
            f"max_size={search_options.max_size}. Lower min_size or raise max_size."
        )
    return search_options


def validate_size_pair(name: str, value: Any, maximum: int) -> Size:
    try:
        width, height = (value, value) if np.ndim(value) == 0 else value
        if all(side == int(side) and 0 <= side <= maximum for side in (width, height)):
            return int(width), int(height)
    except (TypeError, ValueError, OverflowError):
        pass
    raise Error(f"{name} is {value!r}; expected (width, height), from 0 to {maximum:,} pixels.")
