"""Converts a TFLite model to a float32 ONNX graph with the same input layout and outputs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxwright.formats.tflite.context import Context
from boxwright.formats.tflite.math_operators import MATH_CONVERTERS
from boxwright.formats.tflite.metadata import read_graph_metadata
from boxwright.formats.tflite.nms import NMS_OPERATORS, convert_nms
from boxwright.formats.tflite.postprocess import convert_postprocess
from boxwright.formats.tflite.postprocess_spec import (
    POSTPROCESS_OPERATOR,
    find_operator,
    find_output_names,
    read_settings,
)
from boxwright.formats.tflite.reader import (
    Tensor,
    TfliteModel,
    UnsupportedOperatorError,
    read_tflite,
    report_malformed_file,
)
from boxwright.formats.tflite.shape_operators import SHAPE_CONVERTERS
from boxwright.formats.tflite.spatial_operators import SPATIAL_CONVERTERS, fold_dilations
from boxwright.graph.base import DEQUANTIZED_KEY, POSTPROCESS_KEY
from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.runtime.onnx_weights import externalize_weights

CONVERTERS = {
    **MATH_CONVERTERS,
    **SHAPE_CONVERTERS,
    **SPATIAL_CONVERTERS,
    **dict.fromkeys(NMS_OPERATORS, convert_nms),
    POSTPROCESS_OPERATOR: convert_postprocess,
}
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")


def load_tflite_graph(path: Path) -> OnnxGraph:
    model = read_tflite(path)
    with report_malformed_file(path):
        graph = OnnxGraph(*externalize_weights(convert_model(model)))
    graph.files = [path]
    return graph


def convert_model(model: TfliteModel) -> onnx.ModelProto:
    model = model._replace(operators=fold_dilations(model.operators))
    if unsupported := {operator.name for operator in model.operators} - set(CONVERTERS):
        raise UnsupportedOperatorError(", ".join(sorted(unsupported)))
    context = Context(_find_implicit_relus(model))
    for tensor, name in zip(model.inputs, model.input_names, strict=True):
        _add_input(context, tensor, name)
    for operator in model.operators:
        CONVERTERS[operator.name](context, operator)
    for tensor, name in zip(model.outputs, model.output_names, strict=True):
        value = context.get_value(tensor).apply("Identity")
        signature = context.shapes.get(tensor, tensor.signature)
        shape = _get_port_shape(signature, name, None in model.inputs[0].signature[:1])
        context.builder.add_output(name, value, shape)
    converted = context.builder.build_model()
    _remove_dead_nodes(converted.graph)
    try:  # OpenVINO crashes the process on a node that lacks a required input.
        onnx.checker.check_model(converted)
    except onnx.checker.ValidationError as cause:
        raise ValueError(str(cause).splitlines()[0]) from cause
    onnx.helper.set_model_props(converted, _create_metadata(model, context))
    return converted


def _find_implicit_relus(model: TfliteModel) -> set[Tensor]:
    """Converters drop a ReLU that the output's quantization range enforces by starting at 0.

    Only the tensors that a convolution follows count, since a tail's ranges are only calibrated.
    """
    body_tensors, clipped_tensors = set[Tensor | None](), set[Tensor]()
    for operator in reversed(model.operators):
        is_in_body = not body_tensors.isdisjoint(operator.outputs)
        # A convolution after a softmax is DFL's expectation, which belongs to the tail.
        if operator.name in _CONVOLUTIONS or (is_in_body and operator.name != "SOFTMAX"):
            body_tensors.update(operator.inputs)
        else:
            continue
        output = operator.outputs[0]
        has_activation = operator.name in (*_CONVOLUTIONS, "ADD", "FULLY_CONNECTED")
        if is_in_body and has_activation and output.is_quantized and output.real_range[0] == 0:
            clipped_tensors.add(output)
    return clipped_tensors


def _get_port_shape(
    signature: Sequence[int | None], name: str, has_dynamic_batch: bool
) -> list[int | str]:
    """A dynamic batch is fixed at 1, for which the stored shapes are valid."""
    return [
        dim or (1 if has_dynamic_batch and not axis else f"{name}_{axis}")
        for axis, dim in enumerate(signature)
    ]


def _add_input(context: Context, tensor: Tensor, name: str) -> None:
    shape = _get_port_shape(tensor.signature, name, has_dynamic_batch=True)
    value: Any = context.builder.add_input(name, tensor.input_dtype, shape)
    if tensor.is_quantized and tensor.input_dtype == "uint8":
        value = value.astype(np.float32) * tensor.scale[0]
        value = value + low if (low := tensor.real_range[0]) else value
    context.set_value(tensor, value)


def _create_metadata(model: TfliteModel, context: Context) -> dict[str, str]:
    metadata, class_count = {}, None
    if any(tensor.is_quantized for operator in model.operators for tensor in operator.outputs):
        metadata[DEQUANTIZED_KEY] = "true"
    if operator := find_operator(model):
        class_count, selection, *_ = read_settings(operator)
        description = {
            "class_count": class_count,
            "selection": asdict(selection),
            "candidates": context.candidates,
            "outputs": find_output_names(model, operator),
        }
        metadata[POSTPROCESS_KEY] = json.dumps(description)
    return read_graph_metadata(model.content, class_count) | metadata


def _remove_dead_nodes(graph: onnx.GraphProto) -> None:
    live_names = {port.name for port in graph.output}
    for index in reversed(range(len(graph.node))):
        if live_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            live_names.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in live_names:
            del graph.initializer[index]
