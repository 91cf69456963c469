"""Reads the Spec of a model that is compiled for the Edge TPU, from its inputs and outputs.

The network is one opaque operator, so there is no graph to analyze.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from boxwright.core.errors import Error
from boxwright.core.head import Head, Level, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.labels import parse_metadata_labels
from boxwright.core.spec import Spec, TensorSpec
from boxwright.formats.tflite import postprocess_spec
from boxwright.formats.tflite.metadata import read_graph_metadata
from boxwright.formats.tflite.reader import TfliteModel, read_tflite, report_malformed_file

_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_MAX_NORMALIZED_COORDINATE = 4


def read_edge_tpu_fields(path: Path) -> dict[str, Any]:
    """Return a complete Spec, in the form of a Spec file."""
    model = read_tflite(path)
    with report_malformed_file(path):
        spec = None
        if input_spec := _read_input_spec(model):
            spec = _match_postprocess(model, input_spec) or _match_decoded_yolo(model, input_spec)
        if spec is None:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in model.outputs)
            raise Error(
                f"{path} is compiled for the Edge TPU, so its graph cannot be analyzed, and its "
                f"outputs ({shapes}) do not identify the head. Run boxwright inspect --json on "
                "the .tflite file that it was compiled from, and pass the result with --spec."
            )
        metadata = read_graph_metadata(model.content, spec.class_count)
    labels = parse_metadata_labels(metadata.get("names", ""))
    if len(labels) == spec.class_count:
        spec = spec.with_origin("read", "labels", labels=labels)
    spec = spec.with_origin("read", "size")
    spec = spec.with_origin("read" if spec.input.dtype == "uint8" else "assumed", "divisor")
    return spec.with_origin("assumed", "channels", "fit", "mean_std").to_dict()


def _read_input_spec(model: TfliteModel) -> InputSpec | None:
    tensor = model.inputs[0]
    if len(model.inputs) > 1 or tensor.shape[3:] != (3,):
        return None
    batch, height, width, _ = tensor.shape
    input_spec = InputSpec(model.input_names[0], (width, height), layout="nhwc", batch=batch)
    if tensor.input_dtype == "uint8":
        return replace(input_spec, divisor=1.0, dtype="uint8")
    return input_spec  # Some YOLO exports take 0 to 1, but were calibrated on a wider range.


def _match_postprocess(model: TfliteModel, input_spec: InputSpec) -> Spec | None:
    operator = postprocess_spec.find_operator(model)
    if operator is None or not (names := postprocess_spec.find_output_names(model, operator)):
        return None
    if input_spec.dtype != "uint8":  # An SSD's normalization is then unknown.
        return None
    settings = postprocess_spec.read_settings(operator)
    spec = postprocess_spec.create_spec(
        replace(input_spec, fit="stretch"), settings.class_count, settings.selection, names
    )
    shapes = dict(zip(names, settings.output_shapes, strict=True))
    tensors = tuple(TensorSpec(name, shapes.get(name, ())) for name in model.output_names)
    return replace(spec, output_tensors=tensors)


def _match_decoded_yolo(model: TfliteModel, input_spec: InputSpec) -> Spec | None:
    """Matches YOLOv8's columns and YOLOv5's rows, by the number of boxes that the grids hold."""
    tensor, name = model.outputs[0], model.output_names[0]
    if len(model.outputs) > 1 or len(tensor.shape) != 3 or not tensor.is_quantized:
        return None
    low, high = tensor.real_range
    metadata = read_graph_metadata(model.content)
    # Logits would be far below 0, and pixel coordinates would leave scores no precision.
    if low < -1 or high > _MAX_NORMALIZED_COORDINATE or metadata.get("task", "detect") != "detect":
        return None
    for strides, has_objectness in itertools.product(_PYRAMIDS, (False, True)):
        levels = tuple(Level(stride, 3 if has_objectness else 1) for stride in strides)
        cell_count = sum(math.prod(level.get_grid_size(input_spec.size)) for level in levels)
        box_count, column_count = tensor.shape[1:] if has_objectness else tensor.shape[:0:-1]
        class_count = column_count - 4 - has_objectness
        if box_count != cell_count * levels[0].boxes_per_cell or class_count < 1:
            continue
        labels = parse_metadata_labels(metadata.get("names", ""))
        if labels and len(labels) != class_count:
            return None
        box = View(name, "rows" if has_objectness else "columns", column_count)
        scores = replace(box, start=4 + has_objectness, activated=True)
        views = LevelViews(box, scores, replace(scores, start=4) if has_objectness else None)
        # The order of the levels does not matter for decoded boxes.
        head = Head((views,), "centre_size", normalised=True, gridded=False)
        spec = Spec(
            input_spec,
            class_count,
            outputs=head,
            output_tensors=(TensorSpec(name, tensor.shape),),
            family="decoded YOLO",
        )
        return spec.with_origin("read" if labels else "assumed", "layout")
    return None
