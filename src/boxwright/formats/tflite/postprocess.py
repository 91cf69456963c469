"""Converts TFLite_Detection_PostProcess, which decodes SSD boxes and applies NMS."""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.formats.tflite.context import Context
from boxwright.formats.tflite.postprocess_spec import PostprocessSettings, read_settings
from boxwright.formats.tflite.reader import Operator
from boxwright.graph.builder import Value, concatenate


def convert_postprocess(context: Context, operator: Operator) -> None:
    settings, (encodings, predictions, _) = read_settings(operator), operator.inputs
    assert encodings is not None and predictions is not None
    anchors = context.get_constant(operator, 2).reshape(1, -1, 4)  # y, x, height, width
    column_count = predictions.shape[-1]
    if not 0 <= (class_offset := column_count - settings.class_count) <= 1:
        raise ValueError(f"num_classes is {settings.class_count}, for {column_count} scores")
    offsets: Any = context.get_value(encodings)
    centers = offsets.slice(2, 0, 2) * (anchors[..., 2:] / settings.scales[:2]) + anchors[..., :2]
    half_sizes = np.exp(offsets.slice(2, 2, 4) / settings.scales[2:]) * (anchors[..., 2:] / 2)
    boxes, scores = (
        concatenate([centers - half_sizes, centers + half_sizes], 2),
        context.get_value(predictions),
    )
    context.candidates = boxes.name, scores.name, column_count
    results = _select_detections(boxes, scores.slice(2, class_offset), settings)
    shapes = settings.output_shapes
    for tensor, value, shape in zip(operator.outputs, results, shapes, strict=True):
        context.set_value(tensor, value)
        context.shapes[tensor] = shape


def _select_detections(boxes: Value, scores: Value, settings: PostprocessSettings) -> list[Value]:
    """Return the boxes, class ids and scores, padded with zeros to `max_det`, and their count."""
    add_constant, selection = boxes.builder.add_constant, settings.selection
    class_scores = (scores.max(2) if selection.agnostic else scores).transpose(0, 2, 1)
    selected = boxes.apply(  # Rows of (frame, class, box).
        "NonMaxSuppression",
        class_scores,
        add_constant([settings.max_per_class], np.int64),
        add_constant([selection.iou], np.float32),
        # TFLite keeps a score that equals the threshold, which quantized scores often do.
        add_constant([selection.conf - 1e-7], np.float32),
        dtype=np.int64,
    )
    box_indices = selected.take(2, 1)
    if selection.agnostic:
        selected_rows = scores.take(0, 0).apply("Gather", box_indices)
        class_ids = selected_rows.apply("ArgMax", dtype=np.int64, axis=1)
    else:
        class_ids = selected.slice(1, 1, 2)
    columns = [
        boxes.take(0, 0).apply("Gather", box_indices),
        class_ids.astype(np.float32),
        class_scores.apply("GatherND", selected).reshape(-1, 1),
    ]
    padding = add_constant(np.zeros((selection.max_det, 6)), np.float32)
    rows = concatenate([concatenate(columns, 1), padding], 0)
    top_scores, order = rows.take(5, 1).reshape(1, -1).top_k(selection.max_det)
    rows = rows.apply("Gather", order)
    max_count = add_constant([selection.max_det], np.float32)
    count = selected.get_dim(0).astype(np.float32).apply("Min", max_count)
    return [rows.slice(2, 0, 4), rows.take(4, 2), top_scores, count]
