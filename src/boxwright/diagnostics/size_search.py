"""Estimates the training size of a model with a dynamic input.

A network has seen no object larger than its training size. Objects that fill the input are
therefore detected up to that size, and their scores decrease above it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxwright.core.formulas import compute_iou
from boxwright.core.frame import Frame
from boxwright.core.geometry import FRAME_SIZED_FITS
from boxwright.core.spec import Spec, TensorSpec
from boxwright.diagnostics.findings import Certainty, Finding, RankedAnswer
from boxwright.diagnostics.trials import Sample, TrialRunner
from boxwright.graph.base import Graph, Port, Subgraph

_SIDES = (192, 256, 320, 416, 512, 640)
_SEARCH_SIDE = 320  # Small enough for any model to detect the large objects.
_MIN_SCORE, _FILL_FRACTION = 0.4, 0.9
_MIN_OBJECT_COUNT, _SURE_OBJECT_COUNT, _MAX_OBJECT_COUNT = 5, 10, 16
# A model for small objects, such as faces, fails on large ones at its training size too.
_MIN_OBJECT_FRACTION = 0.3
# The score falls to 0.7 at 1.3 to 1.6 times the training size, in NanoDet, RTMDet and YOLOX.
_CUTOFF_FRACTION, _CUTOFF_RATIO = 0.7, 1.47
# Blur from upscaling lowers scores too, but at its training size a model keeps 0.9 of its IoU.
_FAILED_IOU_FRACTION = 0.8


class SizeSearchResult(NamedTuple):
    spec: Spec
    findings: tuple[Finding, ...] = ()
    ranking: tuple[RankedAnswer, ...] = ()
    doubts: tuple[str, ...] = ()


class _Crop(NamedTuple):
    """An object that fills `frame`. `box` is in the frame's pixels."""

    frame: Frame
    box: np.ndarray
    class_id: int


def _can_search_size(spec: Spec) -> bool:
    input_spec = spec.input
    return (
        spec.origins.get("size") == "assumed"
        and input_spec.resizable
        and input_spec.size[0] == input_spec.size[1]
        and not (input_spec.fit in FRAME_SIZED_FITS or input_spec.graph_resize)
    )


def _create_dynamic_runner(
    graph: Graph, spec: Spec, samples: list[Sample], engine: str
) -> TrialRunner:
    shape = spec.input.get_shape((None, None), spec.input.batch or 1)  # type: ignore[arg-type]
    port = Port(spec.input.name, shape, spec.input.dtype)
    names = [port.name, *spec.head.tensor_names] * (port.dtype == "float16")
    subgraph = Subgraph([port], spec.head.tensor_names, float32_ports=frozenset(names))
    return TrialRunner(graph.extract(subgraph), samples, engine)


def _resize_spec(spec: Spec, side: int) -> Spec:
    return replace(spec, input=replace(spec.input, size=(side, side)))


def _crop_largest_object(runner: TrialRunner, spec: Spec, sample: Sample) -> _Crop | None:
    detections = runner.detect_frame([spec], sample.get_frame(0))[0]
    extents = (detections.xyxy[:, 2:] - detections.xyxy[:, :2]).max(1)
    extents = extents * (detections.scores > _MIN_SCORE)
    if extents.max(initial=0) < _MIN_OBJECT_FRACTION * max(sample.size):
        return None
    index = extents.argmax()
    box, radius = detections.xyxy[index], extents[index] / _FILL_FRACTION / 2
    center = (box[:2] + box[2:]) / 2
    corners = np.concatenate([center - radius, center + radius]).clip(0, sample.size * 2)
    left, top, right, bottom = corners.round().astype(int)
    frame = Frame(sample.pixels[top:bottom, left:right], "rgb")
    return _Crop(frame, box - (left, top, left, top), detections.class_ids[index])


def _match_crop(runner: TrialRunner, spec: Spec, crop: _Crop) -> tuple[float, float]:
    """Returns the IoU of the detection that corresponds to the object, and its score or 0."""
    detections = runner.detect_frame([spec], crop.frame)[0]
    ious = compute_iou(crop.box[:, None], detections.xyxy.T)
    ious = ious * (detections.class_ids == crop.class_id)
    if not ious.any():
        return 0, 0
    index = (ious * detections.scores).argmax()
    return ious[index], detections.scores[index] * (ious[index] > 0.5)


def _estimate_side(sides: list[int], fractions: np.ndarray) -> int:
    """Interpolates the side at which the score falls to _CUTOFF_FRACTION of its maximum."""
    index, log_sides = np.flatnonzero(fractions >= _CUTOFF_FRACTION)[-1], np.log(sides)
    interval = [index + 1, index]
    log_cutoff = np.interp(_CUTOFF_FRACTION, fractions[interval], log_sides[interval])
    return sides[abs(log_sides - log_cutoff + np.log(_CUTOFF_RATIO)).argmin()]


def search_size(graph: Graph, spec: Spec, samples: list[Sample], engine: str) -> SizeSearchResult:
    """Only ever reduces the size: a model is accurate at every size below its training size."""
    if not _can_search_size(spec):
        return SizeSearchResult(spec)
    runner, current = _create_dynamic_runner(graph, spec, samples, engine), spec.input.size[0]
    multiple = max([32, *(level.stride for level in spec.levels)])
    sides = [side for side in _SIDES if side < current and side % multiple == 0] + [current]
    search_spec = _resize_spec(spec, min(sides, key=lambda side: abs(side - _SEARCH_SIDE)))
    crops = [_crop_largest_object(runner, search_spec, sample) for sample in samples]
    objects = [crop for crop in crops if crop][:_MAX_OBJECT_COUNT]
    if len(objects) < _MIN_OBJECT_COUNT:
        doubt = (
            f"The input size is assumed to be {current}x{current}. {len(objects)} images have an "
            f"object that spans {_MIN_OBJECT_FRACTION:.0%} of the image; {_MIN_OBJECT_COUNT} or "
            "more would show whether the model was trained at a smaller size."
        )
        return SizeSearchResult(spec, doubts=(doubt,))
    matches = np.array(
        [
            [_match_crop(runner, _resize_spec(spec, side), crop) for crop in objects]
            for side in sides
        ]
    )
    ious, scores = np.median(matches[..., 0], 1), matches[..., 1].mean(1)
    fractions = scores / scores.max() if scores.any() else np.ones(len(sides))
    has_failed = fractions[-1] < _CUTOFF_FRACTION and ious[-1] < _FAILED_IOU_FRACTION * ious.max()
    selected = _estimate_side(sides, fractions) if has_failed else current
    ranking = tuple(
        RankedAnswer("size", f"{side}x{side}", float(fraction), side == current, side == selected)
        for fraction, side in sorted(zip(fractions, sides, strict=True), reverse=True)
    )
    measurement = (
        f"Objects that fill a {current}x{current} input keep {fractions[-1]:.0%} of the score "
        "that they have at a smaller size."
    )
    if selected == current:
        doubt = f"{measurement} If the model was trained at one, pass it with --input-size."
        is_doubtful = fractions[-1] < _CUTOFF_FRACTION
        return SizeSearchResult(spec, ranking=ranking, doubts=(doubt,) if is_doubtful else ())
    message = (
        f"The input size should be about {selected}x{selected}, and not {current}x{current}. "
        f"{measurement}"
    )
    certainty: Certainty = "sure" if len(objects) >= _SURE_OBJECT_COUNT else "likely"
    # The recorded output shapes are those of the former size.
    tensors = tuple(TensorSpec(port.name, port.shape) for port in graph.outputs)
    spec = _resize_spec(spec, selected).with_origin("probed", "size", output_tensors=tensors)
    return SizeSearchResult(spec, (Finding("input_size", certainty, message),), ranking)
