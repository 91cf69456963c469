"""Reads the settings of TFLite_Detection_PostProcess, and describes its outputs in a Spec."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from boxwright.core.head import Head, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.labels import COCO_BY_ID
from boxwright.core.selection import Selection
from boxwright.core.spec import Spec
from boxwright.formats.tflite.flatbuffer import read_flexbuffer_scalars
from boxwright.formats.tflite.reader import Operator, TfliteModel, UnsupportedOperatorError

POSTPROCESS_OPERATOR = "TFLite_Detection_PostProcess"
FAMILY_NAME = f"SSD, with {POSTPROCESS_OPERATOR}"
_MAX_DETECTIONS = 100_000
_TYPE_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")


class PostprocessSettings(NamedTuple):
    """`scales` divide the box encodings, in the order y, x, height, width."""

    class_count: int
    selection: Selection
    max_per_class: int
    scales: tuple[float, ...]

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        max_det = self.selection.max_det
        return [(1, max_det, 4), (1, max_det), (1, max_det), (1,)]


def find_operator(model: TfliteModel) -> Operator | None:
    operators = [item for item in model.operators if item.name == POSTPROCESS_OPERATOR]
    return operators[0] if len(operators) == 1 else None


def read_settings(operator: Operator) -> PostprocessSettings:
    options = read_flexbuffer_scalars(operator.custom_options)
    is_per_class = bool(options.get("use_regular_nms"))
    max_det = int(options["max_detections"])
    if not 1 <= max_det <= _MAX_DETECTIONS:
        raise ValueError(f"max_detections is {max_det}")
    if options["max_classes_per_detection"] != 1 and not is_per_class:
        raise UnsupportedOperatorError(f"{operator.name} with max_classes_per_detection above 1")
    selection = Selection(
        conf=round(options["nms_score_threshold"], 6),
        iou=round(options["nms_iou_threshold"], 6),
        max_det=max_det,
        agnostic=not is_per_class,
        multi_label=is_per_class,
    )
    return PostprocessSettings(
        int(options["num_classes"]),
        selection,
        int(options.get("detections_per_class", 100)) if is_per_class else max_det,
        tuple(options[f"{axis}_scale"] for axis in "yxhw"),
    )


def find_output_names(model: TfliteModel, operator: Operator) -> list[str] | None:
    """Return the model's outputs for (boxes, class ids, scores, count), if it has all four."""
    sources = {
        item.outputs[0]: item.inputs[0]
        for item in model.operators
        if item.name in _TYPE_CONVERSIONS
    }
    names = {
        sources.get(tensor, tensor): name
        for tensor, name in zip(model.outputs, model.output_names, strict=True)
    }
    matches = [names[tensor] for tensor in operator.outputs if tensor in names]
    return matches if len(matches) == 4 else None


def raise_conf_to_default(selection: Selection) -> Selection:
    """These operators' thresholds, such as 0.01, are set for evaluation and pass mostly noise."""
    return replace(selection, conf=max(selection.conf, Selection().conf))


def create_spec(
    input_spec: InputSpec,
    class_count: int,
    selection: Selection,
    output_names: Sequence[str] | None,
    cut: Head | None = None,
) -> Spec:
    """`output_names` are those of TFLite_Detection_PostProcess: boxes, ids, scores and count."""
    outputs = None
    if output_names:
        boxes, class_ids, scores, count = output_names
        views = LevelViews(
            View(boxes, "rows", 4),
            View(scores, "rows", 1, activated=True),
            class_id=View(class_ids, "rows", 1),
        )
        outputs = Head((views,), "corners_yx", True, gridded=False, selected=True, count=count)
    spec = Spec(
        input_spec,
        class_count,
        cut=cut,
        outputs=outputs,
        selection=raise_conf_to_default(selection),
        family=FAMILY_NAME,
    )
    if class_count == len(COCO_BY_ID) - 1:  # COCO's category ids, less 1.
        spec = spec.with_origin("assumed", "labels", labels=COCO_BY_ID[1:])
    return spec.with_origin("read", "layout", "selection")
