"""Stores an ONNX model's large weights as external arrays, which copies of the model share."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxwright.core.protocols import SerializedModel

Weights = Mapping[str, np.ndarray]

# No runtime reads these operators' weights to infer a shape or to convert a node.
WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm"})
_MIN_EXTERNAL_ELEMENTS = 1024


def externalize_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Weights]:
    """Return a copy of `model` without the data of its large weights, and that data by name."""
    nodes, weights = model.graph.node, {}
    weight_names = {
        name for node in nodes if node.op_type in WEIGHTED_OPS for name in node.input[1:2]
    }
    weight_names -= {
        name for node in nodes if node.op_type not in WEIGHTED_OPS for name in node.input
    }
    stripped = _copy_without(model, "graph")
    stripped.graph.CopyFrom(_copy_without(model.graph, "initializer"))
    for tensor in model.graph.initializer:
        is_float = tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        if (
            tensor.name in weight_names
            and is_float
            and np.prod(tensor.dims) >= _MIN_EXTERNAL_ELEMENTS
        ):
            # OpenVINO shares only writable arrays.
            weights[tensor.name] = numpy_helper.to_array(tensor).copy()
            tensor = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        stripped.graph.initializer.append(tensor)
    return stripped, weights


def serialize_stripped_model(
    model: onnx.ModelProto, weights: Weights, consumed_names: Collection[str]
) -> SerializedModel:
    """Serialize `model`, and attach those of `weights` that are in `consumed_names`."""
    stripped, external_weights = _copy_without(model, "graph"), {}
    stripped.ir_version = max(stripped.ir_version, 4)  # IR 3 requires initializers to be inputs.
    stripped.graph.CopyFrom(_copy_without(model.graph, "initializer", "input"))
    external_names = {tensor.name for tensor in model.graph.initializer} & set(weights)
    stripped.graph.input.extend(
        port for port in model.graph.input if port.name not in external_names
    )
    for tensor in model.graph.initializer:
        if tensor.name not in external_names:
            stripped.graph.initializer.append(tensor)
        elif tensor.name in consumed_names:
            external_weights[tensor.name] = weights[tensor.name]
            stripped.graph.initializer.add(
                name=tensor.name,
                data_type=tensor.data_type,
                dims=tensor.dims,
                data_location=TensorProto.EXTERNAL,
            ).external_data.add(key="location", value="in_memory")
    return SerializedModel(stripped.SerializeToString(), external_weights=external_weights)


def convert_weights_to_inputs(serialized: SerializedModel) -> bytes:
    model = onnx.ModelProto.FromString(serialized.content)
    for tensor in [
        item for item in model.graph.initializer if item.name in serialized.external_weights
    ]:
        port = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(port)
        model.graph.initializer.remove(tensor)
    return model.SerializeToString()


def drop_empty_resize_operands(graph: onnx.GraphProto) -> None:
    """Opset 11 encodes an omitted input as an empty tensor, on which TensorRT's parser warns."""
    empty_names = {tensor.name for tensor in graph.initializer if 0 in tensor.dims}
    empty_names |= {
        node.output[0]
        for node in graph.node
        if node.op_type == "Constant" and 0 in node.attribute[0].t.dims
    }
    for node in (node for node in graph.node if node.op_type == "Resize"):
        node.input[:] = ["" if name in empty_names else name for name in node.input]
    unused_names = empty_names - {name for node in graph.node for name in node.input}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in unused_names]:
        graph.initializer.remove(tensor)
    for node in [node for node in graph.node if node.output[0] in unused_names]:
        graph.node.remove(node)


def get_file_parts(serialized: SerializedModel) -> list[Any]:
    """Return buffers that concatenate to a self-contained model file.

    The weights are not copied. Serializing with protobuf would copy each one several times.
    """
    if serialized.is_ir:
        return [serialized.content]
    model = onnx.ModelProto.FromString(serialized.content)
    graph_parts = [_copy_without(model.graph, "initializer").SerializeToString()]
    for tensor in model.graph.initializer:
        data_parts = []
        if tensor.name in serialized.external_weights:
            tensor = _copy_without(tensor, "data_location", "external_data")
            raw_data = serialized.external_weights[tensor.name].reshape(-1).view(np.uint8).data
            data_parts = _encode_field(TensorProto.RAW_DATA_FIELD_NUMBER, [raw_data])
        tensor_parts = [tensor.SerializeToString(), *data_parts]
        graph_parts += _encode_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor_parts)
    model_header = _copy_without(model, "graph").SerializeToString()
    return [model_header, *_encode_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_parts)]


def inline_external_weights(serialized: SerializedModel) -> SerializedModel:
    return replace(serialized, content=b"".join(get_file_parts(serialized)), external_weights={})


def _encode_field(field_number: int, parts: list[Any]) -> list[Any]:
    """Return `parts`, prefixed with the tag and length of a length-delimited protobuf field."""
    length, prefix = sum(map(len, parts)), [field_number << 3 | 2]
    while length:  # A varint has seven bits per byte.
        length, low_bits = divmod(length, 128)
        prefix.append(low_bits + 128 * bool(length))
    return [bytes(prefix), *parts]


def _copy_without(message: Any, *field_names: str) -> Any:
    """Copy `message` without `field_names`. Invalid UTF-8 is replaced, as setters reject it."""
    fields = {
        field.name: value.decode(errors="replace")
        if field.type == field.TYPE_STRING and isinstance(value, bytes)
        else value
        for field, value in message.ListFields()
        if field.name not in field_names
    }
    return type(message)(**fields)
