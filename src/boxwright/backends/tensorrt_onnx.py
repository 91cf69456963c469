"""Adapts an ONNX network to what TensorRT's parser accepts."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from boxwright.core.protocols import SerializedModel
from boxwright.runtime.onnx_weights import drop_empty_resize_operands, inline_external_weights


def serialize_for_parser(
    serialized: SerializedModel,
    max_shapes: Mapping[str, tuple[int, ...]],
    min_shapes: Mapping[str, tuple[int, ...]],
) -> bytes:
    """Each axis that has one length is fixed, so that the parser folds the shape arithmetic."""
    model = onnx.ModelProto.FromString(serialized.content)
    graph = model.graph
    for port in (port for port in graph.input if port.name in max_shapes):
        axes = port.type.tensor_type.shape.dim
        for axis, low, high in zip(axes, min_shapes[port.name], max_shapes[port.name], strict=True):
            if low == high:
                axis.dim_value = high
    # The parser fails on an output that declares no element type.
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for port, typed in zip(graph.output, inferred, strict=True):
        port.type.tensor_type.elem_type = typed.type.tensor_type.elem_type or TensorProto.FLOAT
    drop_empty_resize_operands(graph)
    _cast_uint8_inputs(graph)
    return inline_external_weights(
        SerializedModel(model.SerializeToString(), external_weights=serialized.external_weights)
    ).content


def _cast_uint8_inputs(graph: onnx.GraphProto) -> None:
    """TensorRT can only cast uint8, where other runtimes gather and transpose it first."""
    for name in [p.name for p in graph.input if p.type.tensor_type.elem_type == TensorProto.UINT8]:
        readers = [node for node in graph.node if name in node.input and node.op_type != "Cast"]
        for node in readers:
            node.input[:] = [f"{name}/float" if item == name else item for item in node.input]
        if readers:
            cast = onnx.helper.make_node("Cast", [name], [f"{name}/float"], to=TensorProto.FLOAT)
            graph.node.insert(0, cast)
