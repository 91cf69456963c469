"""Moves part of a 1x1 convolution ahead of the upsampling that feeds it.

A neck computes Conv(Concat(Resize(x), y)), which equals Resize(Conv(x)) + Conv(y) with the weights
split by input channel. Before a 2x Resize, Conv(x) needs a quarter of the multiplications.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxwright.backends.probe import Probe
from boxwright.graph.base import Node, Subgraph, get_shape_name
from boxwright.graph.onnx_graph import OnnxGraph


def convolve_before_resize(graph: OnnxGraph, sample_input: np.ndarray) -> None:
    """Mutate `graph`. It is run on `sample_input` to find each Concat input's channel count."""
    resizes = {node: resize for node in graph.nodes if (resize := _match_resize(graph, node))}
    if not resizes:
        return
    port, concat_inputs = graph.inputs[0], [name for concat in resizes for name in concat.inputs]
    shapes = Probe(graph.extract(Subgraph([port], [], concat_inputs)))({port.name: sample_input})
    replacements: dict[Node, list[onnx.NodeProto]] = {}
    for concat, resize in resizes.items():
        channel_counts = [shapes[get_shape_name(name)][1] for name in concat.inputs]
        is_resized = np.repeat([name in resize.outputs for name in concat.inputs], channel_counts)
        skip_inputs = [name for name in concat.inputs if name not in resize.outputs]
        replacements |= {
            resize: [],
            concat: [helper.make_node("Concat", skip_inputs, concat.outputs, axis=1)],
        }
        for conv in graph.consumers[concat.outputs[0]]:
            weights = np.asarray(graph.get_stored_value(conv.inputs[1]))
            coarse_weights, skip_weights, coarse_sum, resized_sum, skip_sum = (
                f"{conv.outputs[0]}/share_{index}" for index in range(5)
            )
            for name, mask in ((coarse_weights, is_resized), (skip_weights, ~is_resized)):
                graph.model.graph.initializer.append(
                    numpy_helper.from_array(weights[:, mask], name)
                )
            replacements[conv] = [
                helper.make_node("Conv", [resize.inputs[0], coarse_weights], [coarse_sum]),
                helper.make_node(
                    resize.op, [coarse_sum, *resize.inputs[1:]], [resized_sum], **resize.attributes
                ),
                helper.make_node(
                    "Conv", [concat.outputs[0], skip_weights, *conv.inputs[2:]], [skip_sum]
                ),
                helper.make_node("Add", [skip_sum, resized_sum], conv.outputs),
            ]
    graph.replace_nodes(replacements)


def _match_resize(graph: OnnxGraph, concat: Node) -> Node | None:
    """Return the Resize that feeds only `concat`, if only 1x1 convolutions consume `concat`."""
    if concat.op != "Concat" or concat.attributes["axis"] != 1 or len(set(concat.inputs)) < 2:
        return None
    if not all(
        _is_pointwise(graph, node) for node in graph.consumers[concat.outputs[0]] or [concat]
    ):
        return None
    for node in filter(None, map(graph.producer.get, concat.inputs)):
        uses_scales = node.op == "Resize" and graph.get_resize_sizes_input(node) is None
        if uses_scales and graph.consumers[node.outputs[0]] == [concat]:
            return node
    return None


def _is_pointwise(graph: OnnxGraph, node: Node) -> bool:
    """Whether `node` is a 1x1 convolution with constant weights and no groups, stride or pads."""
    weights = graph.get_stored_value(node.inputs[1]) if node.op == "Conv" else None
    group_and_strides = [node.attributes.get("group", 1), *node.attributes.get("strides", ())]
    has_defaults = set(group_and_strides) == {1} and not any(node.attributes.get("pads", ()))
    return weights is not None and weights.shape[2:] == (1, 1) and has_defaults
