"""Parses and validates the user's options that guide model analysis."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.core.errors import Error, validate_choice
from boxwright.core.geometry import Size
from boxwright.core.head import Anchors, Coding
from boxwright.core.spec import Spec
from boxwright.formats.darknet.network import read_network

CODINGS: dict[str, Coding] = {
    "v5": "sigmoid_square",
    "v7": "sigmoid_square",
    "darknet": "sigmoid_exp",
    "v3": "sigmoid_exp",
    "v4": "sigmoid_exp",
    "yolox": "offset_exp",
    "sigmoid_square": "sigmoid_square",
    "sigmoid_exp": "sigmoid_exp",
    "offset_exp": "offset_exp",
}


@dataclass(frozen=True)
class Hints:
    """`anchors` are ordered from the smallest stride to the largest."""

    class_count: int | None = None
    anchors: Anchors = ()
    coding: Coding | None = None
    input_size: Size | None = None
    box_tensors: tuple[str, ...] = ()


def parse_coding(name: str | None) -> Coding | None:
    return (
        None if name is None else CODINGS[validate_choice("box_coding", str(name).lower(), CODINGS)]
    )


def read_anchor_cfg(anchors: Any) -> Spec | None:
    """Returns the Spec of the Darknet cfg that `anchors` names, or None for any other value."""
    is_cfg_name = isinstance(anchors, str) and anchors.lower().endswith(".cfg")
    if is_cfg_name or isinstance(anchors, os.PathLike):
        return read_network(Path(anchors).expanduser()).create_spec()
    return None


def merge_cfg_hints(cfg_spec: Spec, hints: Hints) -> Hints:
    anchors = tuple(anchor for level in cfg_spec.levels for anchor in level.anchors)
    return replace(hints, anchors=anchors, coding=hints.coding or cfg_spec.coding)


def parse_anchors(anchors: Any) -> Anchors:
    """Accepts numbers in any nesting, or text in the format of a Darknet .cfg or a YAML file."""
    if anchors is None:
        return ()
    try:
        tokens = re.split(r"[\s,;x()\[\]]+", anchors) if isinstance(anchors, str) else None
        pairs = np.array(anchors if tokens is None else list(filter(None, tokens)), float).reshape(
            -1, 2
        )
    except (ValueError, TypeError):
        pairs = np.empty((0, 2))
    if not pairs.size or not (np.isfinite(pairs) & (pairs > 0)).all():
        raise Error(
            f"anchors is {anchors!r}; expected pairs of positive width and height in network "
            "pixels, smallest stride first, such as 10,13,16,30,33,23,..., or a Darknet .cfg file."
        )
    return tuple((width, height) for width, height in pairs.tolist())
