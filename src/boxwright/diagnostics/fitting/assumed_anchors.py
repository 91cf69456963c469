"""Checks the anchors of a recognized head against a fit that does not use them."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from boxwright.core.formulas import compute_iou
from boxwright.core.geometry import FRAME_SIZED_FITS
from boxwright.core.spec import Spec
from boxwright.diagnostics.fitting.geometry import BOX_CODINGS, BoxCoding
from boxwright.diagnostics.fitting.head_fit import MIN_IMAGE_COUNT, HeadFit, fit_head
from boxwright.diagnostics.fitting.layouts import remove_anchors
from boxwright.diagnostics.fitting.observations import collect_observations
from boxwright.diagnostics.trials import TrialRunner

_YOLO_CODINGS = ("sigmoid_exp", "sigmoid_square")
# Fitted YOLO anchors are within about 5% of the true ones, and SSD priors within about 15%.
_MIN_YOLO_IOU, _MIN_PRIOR_IOU, _IOU_QUANTILE = 0.8, 0.62, 0.15
_MIN_SCORE = 0.25


def can_fit_anchors(spec: Spec, default_spec: Spec) -> bool:
    """`default_spec` is the Spec inferred without overrides. It shows what the file holds."""
    return (
        spec.coding in (*_YOLO_CODINGS, "prior_exp")
        and default_spec.origins.get("anchors") in ("assumed", "given")
        and spec.cut is not None
        and all(view.layout == "planes" for views in spec.cut.views for view in views)
        and not any(views.box.activated or views.class_id for views in spec.cut.views)
        and not any(level.centres for level in spec.levels)
        and spec.input.fit not in FRAME_SIZED_FITS
    )


def fit_anchors(runner: TrialRunner, spec: Spec, default_spec: Spec) -> HeadFit:
    """Returns `spec` with fitted anchors, and with a fitted coding if the file holds none."""
    if len(runner.samples) < MIN_IMAGE_COUNT:
        return HeadFit(None, None, (f"That needs {MIN_IMAGE_COUNT} or more images with objects.",))
    level = spec.levels[0]
    if spec.coding == "prior_exp":
        codings = [BoxCoding(spec.coding, level.centre_gain, level.size_gain, level.cell_centre)]
    else:
        is_probed = default_spec.origins.get("coding") == "probed"
        names = [default_spec.coding] if is_probed else _YOLO_CODINGS
        codings = [coding for coding in BOX_CODINGS if coding.name in names]
    layouts = [remove_anchors(spec)]
    observations = collect_observations(
        functools.partial(runner.compute_feature_maps, spec.input),
        layouts,
        [sample.pixels for sample in runner.samples],
    )
    fit = fit_head(layouts, observations, codings)
    if fit.spec is None:
        return fit
    # A gain such as Darknet's 1.05 is too close to 1 for the fit to distinguish them.
    levels = tuple(
        replace(level, anchors=fitted.anchors)
        if abs(level.centre_gain - fitted.centre_gain) < 0.5
        else fitted
        for level, fitted in zip(spec.levels, fit.spec.levels, strict=True)
    )
    return fit._replace(spec=replace(spec, levels=levels, coding=fit.spec.coding))


def have_same_boxes(runner: TrialRunner, spec: Spec, fitted_spec: Spec) -> bool:
    """Whether the two Specs decode the same cells to the same boxes, within the fit's error."""
    ious = [np.empty(0)]
    for sample in runner.samples:
        # Without suppression, both return the same cells in the same order.
        first, second = runner.detect_frame([spec, fitted_spec], sample.get_frame(0), iou=1.0)
        if len(first) == len(second):
            ious.append(compute_iou(first.xyxy.T, second.xyxy.T)[first.scores > _MIN_SCORE])
    values = np.concatenate(ious)
    min_iou = _MIN_PRIOR_IOU if spec.coding == "prior_exp" else _MIN_YOLO_IOU
    return bool(values.size and np.quantile(values, _IOU_QUANTILE) >= min_iou)
