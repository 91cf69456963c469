"""Applies the user's options and Spec file over an inferred Spec."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, get_args

from boxwright.analysis.hints import CODINGS, Hints
from boxwright.core.errors import Error, validate_choice
from boxwright.core.head import Anchors, Coding, Level
from boxwright.core.input_spec import InputSpec, ResizeFit
from boxwright.core.labels import COCO, COCO_BY_ID
from boxwright.core.spec import Origin, Spec

_INPUT_ORIGIN_KEYS = {
    "size": "size",
    "channels": "channels",
    "divisor": "divisor",
    "mean": "mean_std",
    "std": "mean_std",
    "fit": "fit",
}


def get_default_center_gain(coding: Coding) -> float:
    return 2.0 if coding == "sigmoid_square" else 1.0


def assign_anchors(levels: tuple[Level, ...], anchors: Anchors) -> tuple[Level, ...]:
    """Distributes `anchors` over `levels`, smallest stride first."""
    expected_count = sum(level.boxes_per_cell for level in levels)
    if len(anchors) != expected_count:
        raise Error(
            f"anchors has {len(anchors)} (width, height) pairs; expected {expected_count}, "
            f"for strides {sorted(level.stride for level in levels)}."
        )
    remaining = iter(anchors)
    anchors_by_level = {
        level: tuple(next(remaining) for _ in range(level.boxes_per_cell))
        for level in sorted(levels, key=lambda level: level.stride)
    }
    return tuple(replace(level, anchors=anchors_by_level[level]) for level in levels)


def apply_options(spec: Spec, hints: Hints, labels: tuple[str, ...]) -> Spec:
    if (hints.anchors or hints.coding) and spec.coding in (None, "distances", "log_distances"):
        raise Error(
            f"anchors and box_coding do not apply to this model ({spec.family}). Omit both."
        )
    if hints.anchors:
        spec = spec.with_origin(
            "given", "anchors", levels=assign_anchors(spec.levels, hints.anchors)
        )
    if hints.coding:
        if hints.coding != spec.coding:
            levels = tuple(
                replace(level, centre_gain=get_default_center_gain(hints.coding))
                for level in spec.levels
            )
            spec = replace(spec, levels=levels, coding=hints.coding)
        spec = spec.with_origin("given", "coding")
    if hints.input_size:
        spec = spec.with_origin("given", "size", input=replace(spec.input, size=hints.input_size))
    if labels:
        return spec.with_origin("given", "labels", labels=labels)
    if not spec.labels and spec.class_count in (len(COCO), len(COCO_BY_ID)):
        coco_labels = COCO if spec.class_count == len(COCO) else COCO_BY_ID
        return spec.with_origin("assumed", "labels", labels=coco_labels)
    return spec


def apply_anchor_cfg(spec: Spec, cfg_spec: Spec) -> Spec:
    """Adds a Darknet cfg's scale_x_y and letter_box to a converted model that has its anchors."""
    strides, cfg_strides = (sorted(level.stride for level in s.levels) for s in (spec, cfg_spec))
    if strides != cfg_strides:
        raise Error(
            f"anchors names a cfg with strides {cfg_strides}, but the model has {strides}. Pass "
            "the cfg that it was trained with."
        )
    if spec.coding == cfg_spec.coding:
        gains = {level.stride: level.centre_gain for level in cfg_spec.levels}
        levels = tuple(replace(level, centre_gain=gains[level.stride]) for level in spec.levels)
        spec = replace(spec, levels=levels)
    if spec.origins.get("fit") != "assumed":
        return spec
    input_spec = replace(spec.input, fit=cfg_spec.input.fit, pad=cfg_spec.input.pad)
    return spec.with_origin("given", "fit", input=input_spec)


def apply_fit(spec: Spec, fit: Any) -> Spec:
    if fit is None:
        return spec
    validate_choice("fit", fit, get_args(ResizeFit))
    if spec.fusion:
        raise Error("fit does not apply to a fused model. Set it when you fuse the source model.")
    return spec.with_origin("given", "fit", input=replace(spec.input, fit=fit))


def is_complete_spec(content: dict[str, Any]) -> bool:
    """Whether a Spec file is complete, as opposed to overriding some inferred fields."""
    return (
        "input" in content
        and "class_count" in content
        and ("cut" in content or "outputs" in content)
    )


def merge_spec_hints(content: dict[str, Any], hints: Hints) -> Hints:
    """Adds a partial Spec file's class count and coding, which resolve ambiguities too."""
    labels, count = content.get("labels"), content.get("class_count")
    count = len(labels) if isinstance(labels, list) else count if isinstance(count, int) else None
    coding = hints.coding or CODINGS.get(str(content.get("coding")).lower())
    return replace(hints, class_count=hints.class_count or count or None, coding=coding)


def apply_partial_spec(spec: Spec, content: dict[str, Any], origin: Origin = "given") -> Spec:
    """Merges objects by field and replaces lists. Changed fields get `origin`."""
    if not content:
        return spec
    merged = spec.to_dict()
    for key, value in content.items():
        are_both_objects = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = {**merged[key], **value} if are_both_objects else value
    edited = Spec.from_dict(merged)
    edited = replace(
        edited, input=_adapt_input_spec(spec.input, edited.input, content.get("input"))
    )
    if edited.coding and edited.coding != spec.coding and "levels" not in content:
        gain = get_default_center_gain(edited.coding)
        edited = replace(
            edited, levels=tuple(replace(level, centre_gain=gain) for level in edited.levels)
        )
    old_values, new_values = _get_values_by_origin_key(spec), _get_values_by_origin_key(edited)
    overridden_keys = [
        origin_key for origin_key in new_values if new_values[origin_key] != old_values[origin_key]
    ]
    overridden_keys += [
        origin_key
        for key, origin_key in _INPUT_ORIGIN_KEYS.items()
        if key in content.get("input", ())
    ]
    if "variant" in edited.origins and "mean_std" in overridden_keys:
        overridden_keys.append("variant")
    return edited.with_origin(origin, *overridden_keys)


def _adapt_input_spec(inferred: InputSpec, edited: InputSpec, overrides: Any) -> InputSpec:
    """Keeps the fields that `overrides` omits consistent with those that it sets."""
    omitted = [name for name in ("mean", "std") if name not in (overrides or ())]
    if edited.divisor == 1 != inferred.divisor:  # The family's statistics are for 0 to 1.
        defaults = InputSpec(edited.name, edited.size)
    elif {edited.channels, inferred.channels} == {"rgb", "bgr"}:
        defaults = inferred.reverse_channels()
    else:
        defaults = inferred
    edited = replace(edited, **{name: getattr(defaults, name) for name in omitted})
    if "divisor" not in (overrides or ()) and max(edited.mean) > 1 >= max(inferred.mean):
        return _adapt_input_spec(
            inferred, replace(edited, divisor=1.0), {**overrides, "divisor": 1}
        )
    return edited


def _get_values_by_origin_key(spec: Spec) -> dict[str, Any]:
    input_spec = spec.input
    return {
        "size": input_spec.size,
        "channels": input_spec.channels,
        "divisor": input_spec.divisor,
        "mean_std": (input_spec.mean, input_spec.std),
        "fit": (input_spec.fit, input_spec.pad),
        "layout": (spec.cut, spec.outputs),
        "coding": spec.coding,
        "anchors": [level.anchors for level in spec.levels],
        "selection": spec.selection,
        "labels": spec.labels,
        "keypoints": spec.keypoints,
        "angle": spec.angle_coding,
    }
