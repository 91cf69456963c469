"""Converts an ONNX model to another opset."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, version_converter

from boxwright.core.errors import Error, summarize_exception

_INT32 = np.iinfo(np.int32)


def get_opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """May mutate `model`. Callers verify the result by running it against the original."""
    source_opset = get_opset(model)
    if source_opset < opset:
        try:
            return version_converter.convert_version(model, opset)
        except (RuntimeError, version_converter.ConvertError) as cause:
            raise Error(
                f"The model cannot be converted from opset {source_opset} to {opset}: "
                f"{summarize_exception(cause)}. Export it at opset {opset}."
            ) from cause
    # ONNX's converter lacks most downgrades, though nearly all of them only drop an attribute.
    for node in model.graph.node if source_opset > opset else ():
        if node.domain in ("", "ai.onnx"):
            _downgrade_node(node, model.graph, source_opset, opset)
    for entry in model.opset_import:
        entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version
    return model


def _downgrade_node(
    node: onnx.NodeProto, graph: onnx.GraphProto, source_opset: int, opset: int
) -> None:
    def create_error(feature: str) -> Error:
        return Error(
            f"The model uses {feature}, which opset {opset} lacks. Export it at opset {opset}."
        )

    if not defs.has(node.op_type, opset):
        raise create_error(node.op_type)
    target_schema = defs.get_schema(node.op_type, opset)
    source_schema = defs.get_schema(node.op_type, source_opset)
    if node.op_type.startswith("Reduce") and len(node.input) > target_schema.max_input:
        axes = next((tensor for tensor in graph.initializer if tensor.name == node.input[1]), None)
        if axes is None:
            raise create_error(f"{node.op_type} with non-constant axes")
        node.attribute.append(helper.make_attribute("axes", numpy_helper.to_array(axes).tolist()))
        node.input.pop()
    for attribute in [item for item in node.attribute if item.name not in target_schema.attributes]:
        default = source_schema.attributes[attribute.name].default_value
        value = helper.get_attribute_value(attribute)
        # Split divides evenly by default, and no dimension in a detector's Reshape is zero.
        is_droppable = attribute.name in ("num_outputs", "allowzero")
        if not is_droppable and not (default.type and value == helper.get_attribute_value(default)):
            raise create_error(f"{node.op_type} with {attribute.name}")
        node.attribute.remove(attribute)


def clamp_int64_constants(graph: onnx.GraphProto) -> None:
    """Clamp to int32's range: exporters end slices at INT64_MAX, which runtimes narrow."""
    attribute_tensors = (attribute.t for node in graph.node for attribute in node.attribute)
    for tensor in (*graph.initializer, *attribute_tensors):
        if tensor.data_type == onnx.TensorProto.INT64:
            values = np.asarray(numpy_helper.to_array(tensor).clip(_INT32.min + 1, _INT32.max))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
