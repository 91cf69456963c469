"""Adds preprocessing and postprocessing nodes to a synthetic model."""

import numpy as np
import onnx
from onnx import helper

from tests.support.models import OnnxBuilder


class PrefixedBuilder(OnnxBuilder):
    """An OnnxBuilder whose tensor names cannot collide with those of the model that it extends."""

    def add_to_model(self, model, prefix, external_names):
        """Returns the function that maps a name in this builder to its name in `model`."""

        def rename(name):
            return name if name in (*external_names, "") else f"{prefix}/{name}"

        for node in self.nodes:
            node.input[:], node.output[:] = [*map(rename, node.input)], [*map(rename, node.output)]
        for constant in self.constants:
            constant.name = rename(constant.name)
        model.graph.initializer.extend(self.constants)
        del model.graph.value_info[:]
        return rename


def prepend_nodes(model, shape, build_nodes, dtype="float32"):
    """Returns a copy with the input `source`, which `build_nodes` converts to the old input."""
    builder, result = PrefixedBuilder(), onnx.ModelProto.FromString(model.SerializeToString())
    converted = build_nodes(builder, "source")
    rename = builder.add_to_model(result, "pre", ["source"])
    identity = helper.make_node("Identity", [rename(converted)], [model.graph.input[0].name])
    del result.graph.node[:]
    result.graph.node.extend([*builder.nodes, identity, *model.graph.node])
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    result.graph.input[0].CopyFrom(helper.make_tensor_value_info("source", element_type, shape))
    return result


def append_nodes(model, build_nodes, extra_inputs=()):
    """Returns a copy whose only output is `build_nodes` applied to the first output."""
    builder, result = PrefixedBuilder(), onnx.ModelProto.FromString(model.SerializeToString())
    result.graph.input.extend(
        helper.make_tensor_value_info(name, 1, [1, 2]) for name in extra_inputs
    )
    output = build_nodes(builder, source := model.graph.output[0].name)
    rename = builder.add_to_model(
        result, "post", [source, *(port.name for port in result.graph.input)]
    )
    result.graph.node.extend(builder.nodes)
    del result.graph.output[:]
    result.graph.output.append(helper.make_tensor_value_info(rename(output), 1, None))
    return onnx.shape_inference.infer_shapes(result)


def save_model(model, directory):
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"
