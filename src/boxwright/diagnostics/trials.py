"""Runs candidate Specs on cropped and mirrored views of sample images, and scores them.

A detection is evidence only if it matches a label or, without labels, a detection in another view
of the image. With wrong preprocessing a network can give high scores, but not repeatable boxes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from boxwright.backends.registry import create_session
from boxwright.core.detections import Detections
from boxwright.core.formulas import compute_iou
from boxwright.core.frame import Frame
from boxwright.core.geometry import FRAME_SIZED_FITS, compute_letterbox
from boxwright.core.input_spec import InputSpec
from boxwright.core.options import create_postprocess_options
from boxwright.core.protocols import SerializedModel
from boxwright.core.spec import Spec
from boxwright.evaluation.datasets.dataset import Label
from boxwright.evaluation.metrics import convert_labels_to_xyxy
from boxwright.inference.color_convert import convert_to_rgb
from boxwright.inference.pipelines.host import create_input
from boxwright.inference.postprocessor import Postprocessor

_CONF, _MAX_DETECTIONS = 0.1, 100
_SQRT_OFFSET = 0.05  # Keeps the square root from amplifying low scores.
_CHANCE_FRACTION = 1 / 3  # A saturated network returns so many boxes that some agree.
_MAX_IMAGE_SIDE = 2000
# Each view's left, top and side as fractions of the image, and whether it is mirrored.
_VIEWS = (
    *((0, 0, 1, False), (0.125, 0.125, 0.75, True)),
    *((0, 0, 0.62, False), (0.38, 0.38, 0.62, False), (0.38, 0, 0.62, True), (0, 0.38, 0.62, True)),
)
MIN_VIEW_COUNT, MAX_VIEW_COUNT = 2, len(_VIEWS)


class Sample:
    """An image, with any labels mapped to the model's class ids."""

    def __init__(self, frame: Frame, labels: Sequence[Label] | None) -> None:
        scale = min(_MAX_IMAGE_SIDE / max(frame.size), 1)
        self.size = (max(round(frame.width * scale), 2), max(round(frame.height * scale), 2))
        self.pixels, self.ground_truth = (
            np.ascontiguousarray(convert_to_rgb(frame, self.size)),
            None,
        )
        if labels is not None:
            class_ids = np.array([label.class_id for label in labels], int)
            self.ground_truth = Detections(
                convert_labels_to_xyxy(labels) * scale, np.ones(len(labels)), class_ids
            )

    def get_region(self, view: int) -> np.ndarray:
        left, top, side, _ = _VIEWS[view]
        return np.rint(np.multiply((left, top, left + side, top + side), self.size * 2)).astype(int)

    def get_frame(self, view: int) -> Frame:
        left, top, right, bottom = self.get_region(view)
        return Frame(self.pixels[top:bottom, left:right][:, :: 1 - 2 * _VIEWS[view][3]], "rgb")


class Support(NamedTuple):
    """A view's detection scores, and each one's best IoU with the labels or the other views."""

    scores: np.ndarray
    ious: np.ndarray


class TrialRunner:
    def __init__(self, model: SerializedModel, samples: Sequence[Sample], engine: str) -> None:
        self.samples = samples
        self._session = create_session(engine, model)
        self._get_binding = functools.lru_cache(maxsize=8)(self._create_binding)
        self._get_postprocessor = functools.lru_cache(maxsize=64)(self._create_postprocessor)
        self._detections: dict[tuple[Spec, int, int], Detections] = {}

    def _create_binding(
        self, name: str, shape: tuple[int, ...], dtype: str, static_shape: bool
    ) -> Any:
        tensor = np.zeros(shape, dtype)
        return tensor, self._session.bind({name: tensor}, static_shape)

    @staticmethod
    def _create_postprocessor(spec: Spec, iou: float | None) -> Postprocessor:
        options = create_postprocess_options(
            spec,
            _CONF,
            iou,
            _MAX_DETECTIONS if iou is None else 10 * _MAX_DETECTIONS,
            multi_label=False,
        )
        return Postprocessor(spec, options, spec.head)

    def compute_feature_maps(self, input_spec: InputSpec, frame: Frame) -> dict[str, np.ndarray]:
        """Returns the head's tensors, which are valid until the next call."""
        network_input = create_input([frame] * (input_spec.batch or 1), input_spec.to_body_input())
        tensor, binding = self._get_binding(
            input_spec.name,
            network_input.shape,
            network_input.dtype.name,
            input_spec.fit not in FRAME_SIZED_FITS,
        )
        tensor[...] = network_input
        return dict(binding())

    def detect_frame(
        self, specs: Sequence[Spec], frame: Frame, iou: float | None = None
    ) -> list[Detections]:
        """Runs the network once and decodes it with each Spec. All `specs` have the same input."""
        input_spec = specs[0].input
        feature_maps, transform = (
            self.compute_feature_maps(input_spec, frame),
            compute_letterbox(frame.size, input_spec.size, input_spec.fit),
        )
        postprocessors = (self._get_postprocessor(spec, iou) for spec in specs)
        return [
            postprocessor.postprocess(
                postprocessor.match_outputs(feature_maps, transform.input_size), [transform]
            )[0]
            for postprocessor in postprocessors
        ]

    def detect_view(self, specs: Sequence[Spec], index: int, view: int) -> list[Detections]:
        """Like `detect_frame`, but cached, and in the coordinates of the entire image."""
        sample, uncached = (
            self.samples[index],
            [spec for spec in specs if (spec, index, view) not in self._detections],
        )
        left, top, right, _ = sample.get_region(view)
        for spec, detections in zip(
            uncached,
            self.detect_frame(uncached, sample.get_frame(view)) if uncached else (),
            strict=True,
        ):
            boxes = detections.xyxy + np.array([left, top] * 2, np.float32)
            if _VIEWS[view][3]:
                boxes[:, [2, 0]] = left + right - boxes[:, [0, 2]]
            self._detections[spec, index, view] = replace(detections, xyxy=boxes, masks=None)
        return [self._detections[spec, index, view] for spec in specs]

    def compute_support(self, spec: Spec, index: int, view_count: int) -> list[Support]:
        sample = self.samples[index]
        view_results = [
            (self.detect_view([spec], index, view)[0], sample.get_region(view))
            for view in range(view_count)
        ]
        supports = []
        for view, (detections, region) in enumerate(view_results):
            others = view_results[:view] + view_results[view + 1 :]
            others = (
                others
                if sample.ground_truth is None
                else [(sample.ground_truth, sample.get_region(0))]
            )
            ious = [_compute_best_ious(detections, region, *other) for other in others]
            supports.append(Support(detections.scores, np.max(ious, 0)))
        return supports

    def compute_evidence(self, spec: Spec, image_count: int, view_count: int) -> np.ndarray:
        """Returns [image, view]: the confirmed detections, weighted by their scores."""
        table = np.zeros((min(image_count, len(self.samples)), view_count))
        for index in range(len(table)):
            for view, (scores, ious) in enumerate(self.compute_support(spec, index, view_count)):
                weights = np.log1p(-np.clip(scores, 0, 0.99)) ** 2
                confirmed = weights[ious > 0.5].sum()
                fraction = confirmed / (weights.sum() + 1e-9)
                amount = confirmed * fraction * (fraction > _CHANCE_FRACTION)
                table[index, view] = np.sqrt(_SQRT_OFFSET + np.float64(amount)) - np.sqrt(
                    _SQRT_OFFSET
                )
        return table


def _compute_best_ious(
    detections: Detections, region: np.ndarray, other: Detections, other_region: np.ndarray
) -> np.ndarray:
    """Returns each box's best IoU with a box of its class, within the area of both regions."""
    low, high = np.maximum(region, other_region)[:2], np.minimum(region, other_region)[2:]
    boxes, other_boxes = (
        group.xyxy.clip(np.tile(low, 2), np.tile(high, 2)).T for group in (detections, other)
    )
    ious = compute_iou(boxes[..., None], other_boxes) * (
        detections.class_ids[:, None] == other.class_ids
    )
    return ious.max(1, initial=0)


class ScoreMargin(NamedTuple):
    """One candidate's evidence over another's: as a fraction of it, and in standard errors."""

    relative_gain: float
    z_score: float


def compute_margin(first: np.ndarray, second: np.ndarray) -> ScoreMargin:
    """Both are [image, view]. An image's views are correlated, so count as about two samples."""
    differences = (first - second)[(first > 0).any(1) | (second > 0).any(1)]
    if not differences.any():
        return ScoreMargin(0, 0)
    standard_error = max(
        differences.std() / np.sqrt(len(differences) * min(differences.shape[1], 2)),
        differences.mean(1).std() / np.sqrt(len(differences)),
    )
    relative_gain = first.sum() / (second.sum() + 1e-9) - 1
    return ScoreMargin(
        float(relative_gain),
        float(differences.mean() / (standard_error + 0.05 * np.abs(differences).mean())),
    )
