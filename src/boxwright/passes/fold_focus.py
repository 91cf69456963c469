"""Folds a Focus stem into its convolution.

Focus is a 2x2 space-to-depth built from Slice and Concat. A convolution with stride 2 and twice the
kernel size computes the same result from the image, without the copies.
"""

import numpy as np
from onnx import helper, numpy_helper

from boxwright.backends.probe import Probe
from boxwright.graph.base import Subgraph
from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.graph.structure import find_first_convolution


def fold_focus(graph: OnnxGraph, input_shape: tuple[int, ...]) -> None:
    """Mutate `graph`, if it has a Focus stem. The stem is probed at the NCHW `input_shape`."""
    conv, port = find_first_convolution(graph), graph.inputs[0]
    weights = None if conv is None else graph.get_stored_value(conv.inputs[1])
    if conv is None or weights is None or weights.shape[1] != 4 * input_shape[1]:
        return
    focus_nodes = list(
        filter(graph.get_activation_inputs, graph.find_upstream_nodes(conv.inputs[:1]))
    )
    steps = [*conv.attributes.get("strides", ()), *conv.attributes.get("dilations", ())]
    if {node.op for node in focus_nodes} != {"Slice", "Concat"} or set(steps) - {1}:
        return
    # With each input element set to its flat index, the output shows each channel's source pixel.
    indices = np.arange(np.prod(input_shape), dtype=np.float32).reshape(input_shape)
    outputs = Probe(graph.extract(Subgraph([port], conv.inputs[:1])))({port.name: indices})
    kernel_size = [2 * side for side in weights.shape[2:]]
    folded = np.zeros((len(weights), input_shape[1], *kernel_size), np.float32)
    for channel, index in enumerate(outputs[conv.inputs[0]][0, :, 0, 0].astype(int)):
        input_channel, y, x = np.unravel_index(index, input_shape[1:])
        if max(y, x) > 1:
            return
        folded[:, input_channel, y::2, x::2] = weights[:, channel]
    initializer = numpy_helper.from_array(folded, f"{conv.inputs[1]}/wide")
    graph.model.graph.initializer.append(initializer)
    pads = [2 * pad for pad in conv.attributes.get("pads", [0] * 4)]
    inputs = [port.name, initializer.name, *conv.inputs[2:]]
    folded_conv = helper.make_node("Conv", inputs, conv.outputs, strides=[2, 2], pads=pads)
    graph.replace_nodes({node: [] for node in focus_nodes} | {conv: [folded_conv]})
