"""Converts an ONNX body to float16, except where that would lose range or coordinates."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxwright import demo
from boxwright.backends.probe import Probe
from boxwright.core.errors import Error
from boxwright.core.frame import Frame
from boxwright.core.spec import Spec
from boxwright.graph import structure
from boxwright.graph.base import Node, Subgraph, get_peak_name
from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.inference.pipelines.host import create_input
from boxwright.media.images import read_image
from boxwright.runtime.onnx_weights import WEIGHTED_OPS, Weights, externalize_weights

_log = logging.getLogger("boxwright")
# Powers, exponentials and long sums are excluded: they exceed float16's range too easily.
_FLOAT16_OPS = WEIGHTED_OPS | frozenset(
    "Add Sub Mul Div Relu LeakyRelu PRelu Clip Sigmoid HardSigmoid HardSwish Tanh Erf Gelu Softmax "
    "BatchNormalization LayerNormalization MaxPool AveragePool GlobalAveragePool Resize Pad Concat "
    "Split Slice Gather Reshape Flatten Transpose Squeeze Unsqueeze DepthToSpace SpaceToDepth "
    "Identity".split()
)
# Bounds on a tensor's maximum magnitude. The upper one leaves 8x headroom for frames with larger
# activations than the calibration frames. Below the lower one, most values would be subnormal.
_MIN_PEAK, _MAX_PEAK = 2.0**-10, float(np.finfo(np.float16).max) / 8


def convert_to_float16(
    body: onnx.ModelProto, weights: Weights, spec: Spec
) -> tuple[onnx.ModelProto, Weights]:
    """Return the converted body and its weights. Its inputs and outputs keep their types."""
    graph = OnnxGraph(onnx.shape_inference.infer_shapes(body), weights)
    if structure.is_quantized(graph):
        raise Error("precision is 'float16', but the model is quantized. Use its float32 export.")
    proto = graph.model.graph
    ports = (*proto.input, *proto.value_info, *proto.output)
    element_types = {port.name: port.type.tensor_type.elem_type for port in ports}
    element_types |= {tensor.name: tensor.data_type for tensor in proto.initializer}

    excluded = _find_coordinate_nodes(graph, has_tail=spec.cut is None)
    float_inputs = {
        node: [
            name
            for name in node.inputs[: 1 if node.op == "Resize" else None]  # Scales are float32.
            if element_types.get(name) == TensorProto.FLOAT
        ]
        for node in graph.nodes
        if node.op in _FLOAT16_OPS
        and node not in excluded
        and graph.get_activation_inputs(node)
        and element_types.get(node.outputs[0]) == TensorProto.FLOAT
        and all(element_types.get(name) for name in node.inputs if name)
    }
    tensors = {node: [*names, *node.outputs[:1]] for node, names in float_inputs.items()}
    peaks = _measure_peaks(graph, {name for names in tensors.values() for name in names}, spec)
    out_of_range = [
        node
        for node, names in tensors.items()
        if not all(peaks[name] == 0 or _MIN_PEAK <= peaks[name] <= _MAX_PEAK for name in names)
    ]
    for node in out_of_range:
        del float_inputs[node]
    if out_of_range:
        _log.info("%d nodes stay in float32, as they exceed float16's range.", len(out_of_range))
    model, converted_weights = externalize_weights(
        _convert_nodes(graph, float_inputs, element_types)
    )
    return model, {**weights, **converted_weights}


def _find_coordinate_nodes(graph: OnnxGraph, has_tail: bool) -> set[Node]:
    """Return the nodes before the first layer, and those that decode boxes or sampling points."""
    sinks = [node.inputs[1] for node in graph.nodes if node.op == "GridSample"]
    sinks += [port.name for port in graph.outputs] if has_tail else []
    if stem := structure.find_first_convolution(graph):
        sinks.append(stem.inputs[0])
    layer_outputs = {
        node.outputs[0]
        for node in graph.nodes
        if node.op in WEIGHTED_OPS and not structure.is_softmax_expectation(graph, node)
    }
    return set(graph.find_upstream_nodes(sinks, layer_outputs.__contains__))


def _measure_peaks(graph: OnnxGraph, names: set[str], spec: Spec) -> dict[str, float]:
    """Return each tensor's largest magnitude, over a photograph and two high-contrast frames."""
    constants = {
        name: value for name in names if (value := graph.get_stored_value(name)) is not None
    }
    peaks = {name: float(np.abs(value).max(initial=0)) for name, value in constants.items()}
    computed, port = sorted(names - set(constants)), graph.inputs[0]
    if not computed:
        return peaks
    probe = Probe(graph.extract(Subgraph([port], [], peak_outputs=computed)))
    input_spec = spec.input.to_body_input()
    height, width = port.shape[1:3] if input_spec.layout == "nhwc" else port.shape[2:]
    if width and height:
        input_spec = replace(input_spec, size=(width, height), fit="stretch")
    noise = np.random.default_rng(0).integers(0, 2, (480, 640, 3), np.uint8) * 255
    blocks = noise[:30, :40].repeat(16, 0).repeat(16, 1)
    for frame in (read_image(demo.IMAGE), Frame(noise), Frame(blocks)):
        outputs = probe({port.name: create_input([frame] * (port.shape[0] or 1), input_spec)})
        for name in computed:
            peak = np.nan_to_num(outputs[get_peak_name(name)], nan=np.inf).item()
            peaks[name] = max(peaks.get(name, 0), peak)
    return peaks


def _convert_nodes(
    graph: OnnxGraph, float_inputs: Mapping[Node, list[str]], element_types: Mapping[str, int]
) -> onnx.ModelProto:
    """`float_inputs` maps each node to convert to those of its inputs that become float16."""
    nodes: list[onnx.NodeProto] = []
    constants: list[TensorProto] = []
    float16_names: dict[str, str] = {}

    def get_float16_name(name: str) -> str:
        if name not in float16_names:
            float16_names[name] = float16_name = f"{name}/float16"
            if (value := graph.get_stored_value(name)) is not None:
                constants.append(numpy_helper.from_array(value.astype(np.float16), float16_name))
            else:
                nodes.append(
                    helper.make_node("Cast", [name], [float16_name], to=TensorProto.FLOAT16)
                )
        return float16_names[name]

    for node in graph.nodes:
        proto = node.native
        if node in float_inputs:
            proto.input[:] = [
                get_float16_name(input_name) if input_name in float_inputs[node] else input_name
                for input_name in proto.input
            ]
        elif node.op == "Shape":
            proto.input[0] = float16_names.get(proto.input[0], proto.input[0])
        nodes.append(proto)
        for index, name in enumerate(proto.output if node in float_inputs else ()):
            if element_types.get(name) == TensorProto.FLOAT:
                proto.output[index] = float16_names[name] = float16_name = f"{name}/float16"
                nodes.append(helper.make_node("Cast", [float16_name], [name], to=TensorProto.FLOAT))

    source = graph.model.graph
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    model.graph.CopyFrom(
        helper.make_graph(
            nodes, source.name, source.input, source.output, [*source.initializer, *constants]
        )
    )
    # Extracting drops the casts and the float32 weights that have no consumer.
    converted = OnnxGraph(model)
    model = converted.extract_model(Subgraph(graph.inputs, [port.name for port in graph.outputs]))
    for port, declared in zip(model.graph.output, source.output, strict=True):
        port.CopyFrom(declared)
    return model
