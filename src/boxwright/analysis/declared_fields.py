"""Applies the Spec fields that a model's own files declare, such as a configuration file's."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from boxwright.analysis.hints import Hints
from boxwright.analysis.overrides import apply_partial_spec
from boxwright.core.spec import Spec

_log = logging.getLogger("boxwright")
_NORMALIZATION_FIELDS = ("divisor", "mean", "std")


def merge_declared_size(content: dict[str, Any], hints: Hints) -> Hints:
    """A graph with dynamic axes may run only at the size that it was exported for."""
    input_fields = content.get("input", {})
    if hints.input_size or "size" not in input_fields or input_fields.get("fit") == "unpadded":
        return hints
    return replace(hints, input_size=tuple(input_fields["size"]))


def apply_declared_fields(spec: Spec, content: dict[str, Any]) -> Spec:
    """Merges the partial Spec `content`, whose fields get the origin "read".

    What the graph itself determines takes precedence: a static size, or its own preprocessing.
    """
    if not content or spec.fusion:
        return spec
    labels = content.get("labels")
    if labels and spec.class_count not in (None, len(labels)):
        _log.warning(
            "The model has %d classes, but its metadata or configuration files have %d labels, "
            "so they are ignored. Pass --labels and --spec.",
            spec.class_count,
            len(labels),
        )
        return spec
    input_fields = _select_input_fields(spec, content.get("input", {}))
    edited = apply_partial_spec(spec, {**content, "input": input_fields}, "read")
    if spec.origins.get("divisor") == "read" and edited.input.divisor != spec.input.divisor:
        return edited.with_origin("assumed", "divisor")  # The first layer's gain disagrees.
    return edited


def _select_input_fields(spec: Spec, input_fields: dict[str, Any]) -> dict[str, Any]:
    input_spec, excluded = spec.input, set[str]()
    if not input_spec.resizable or input_spec.graph_resize:
        excluded.add("size")
    if input_fields.get("fit") == "unpadded" and (excluded or spec.cut):
        excluded.update(("size", "fit"))  # A grid needs sides that are multiples of its stride.
    if input_spec.dtype == "uint8" or spec.origins.get("mean_std") == "probed":
        excluded.update(_NORMALIZATION_FIELDS)
    if input_spec.channels == "grey" or spec.origins.get("channels") == "probed":
        excluded.add("channels")
    if spec.origins.get("fit") == "probed" or spec.head.views[0].angle:
        excluded.update(("fit", "pad"))
    return {name: value for name, value in input_fields.items() if name not in excluded}
