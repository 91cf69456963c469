"""Converts TFLite's built-in NMS, whose outputs are padded with zeros to `max_output_size`."""

from __future__ import annotations

import numpy as np

from boxwright.formats.tflite.context import Context
from boxwright.formats.tflite.reader import Operator, UnsupportedOperatorError
from boxwright.graph.builder import Value, concatenate

NMS_OPERATORS = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")


def convert_nms(context: Context, operator: Operator) -> None:
    has_scores = operator.name == NMS_OPERATORS[1]
    if has_scores and context.get_constant(operator, 5).any():
        raise UnsupportedOperatorError(f"{operator.name} with soft_nms_sigma above 0")

    def get_vector(index: int, dtype: type) -> Value:
        if context.get_stored_tensor(operator.inputs[index]):  # Analysis reads only constants.
            values = context.get_constant(operator, index).ravel()
            return context.builder.add_constant(values, dtype)
        return context.get_value(operator.inputs[index]).astype(dtype).reshape(1)

    boxes, scores = map(context.get_value, operator.inputs[:2])
    max_count = get_vector(2, np.int64)
    selected = boxes.reshape(1, -1, 4).apply(
        "NonMaxSuppression",
        scores.reshape(1, 1, -1),
        max_count,
        *(get_vector(index, np.float32) for index in (3, 4)),
        dtype=np.int64,
    )
    indices = selected.take(2, 1)
    columns = [indices.astype(np.int32), scores.apply("Gather", indices)][: 1 + has_scores]
    for tensor, column in zip(operator.outputs[:-1], columns, strict=True):
        zeros = context.builder.add_constant(0, column.dtype).apply("Expand", max_count)
        context.set_value(tensor, concatenate([column, zeros], 0).slice(0, 0, max_count))
    context.set_value(operator.outputs[-1], indices.get_dim(0).take(0, 0).astype(np.int32))
