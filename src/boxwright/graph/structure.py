"""Locates a detector's stem, head feature maps and dense tail from the graph's structure."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boxwright.graph.base import CONVOLUTION_OPS, QUANTIZATION_OPS, Graph, Node

MAX_CONVOLUTION_PADDING = 3  # The padding of a 7x7 kernel.
_PASSTHROUGH_OPS = QUANTIZATION_OPS | {"Cast", "Identity"}
_LAYOUT_OPS = _PASSTHROUGH_OPS | {"Transpose", "Reshape", "DynamicQuantizeLinear"}
_ARITHMETIC_OPS = frozenset({"Add", "Sub", "Mul", "Div"})
_SELECTION_OPS = frozenset(
    {"TopK", "NonZero", "ArgMax", "ReduceMax", "Greater", "Compress", "Loop", "If"}
)


def find_head_maps(graph: Graph) -> list[str]:
    """Return the outputs of the last convolutions, after their bias and dequantization.

    The result is empty if an output can be reached from an input without a convolution.
    """
    last_convolutions, visited = [], {port.name for port in graph.outputs}
    for node in reversed(graph.nodes):
        if visited.isdisjoint(node.outputs) or graph.activations.isdisjoint(node.outputs):
            continue
        if node.op in CONVOLUTION_OPS and not is_softmax_expectation(graph, node):
            last_convolutions.append(node)
        else:
            visited.update(graph.get_activation_inputs(node))
    if any(port.name in visited for port in graph.inputs):
        return []
    return [find_affine_output(graph, node) for node in reversed(last_convolutions)]


def substitute_prototypes(graph: Graph, feature_maps: list[str]) -> tuple[list[str], str | None]:
    """Return `feature_maps` with the mask prototypes replacing their source map, and their name.

    The prototypes are the only output that is an activation function of a feature map. The name is
    None if there are none.
    """
    prototype_maps = {}
    for port in graph.outputs:
        tensor = graph.find_nchw_source(port.name)
        nodes = [
            node
            for node in graph.find_upstream_nodes([tensor], feature_maps.__contains__)
            if graph.get_activation_inputs(node)
        ]
        ops = {node.op for node in nodes} - _PASSTHROUGH_OPS
        if ops in ({"Sigmoid", "Mul"}, {"Swish"}, {"Relu"}, {"LeakyRelu"}, {"HardSwish"}):
            prototype_maps[tensor] = graph.get_activation_inputs(nodes[0])[0]
    if len(prototype_maps) != 1 or len(feature_maps) < 2:
        return feature_maps, None
    ((name, source),) = prototype_maps.items()
    return [name if map_name == source else map_name for map_name in feature_maps], name


def find_first_convolution(graph: Graph) -> Node | None:
    convolutions = (
        node
        for node in graph.nodes
        if node.op in CONVOLUTION_OPS and graph.get_activation_inputs(node)
    )
    return next((node for node in convolutions if not _is_color_transform(graph, node)), None)


def _is_color_transform(graph: Graph, convolution: Node) -> bool:
    """A 1x1 convolution between color channels swaps or normalizes them. It is preprocessing."""
    weights = graph.get_constant(convolution.inputs[1])
    return weights is not None and weights.shape[-2:] == (1, 1) and weights.size in (3, 9)


def find_preprocessing_nodes(graph: Graph) -> list[Node]:
    """Return the nodes before the first convolution and its explicit padding."""
    stem = find_first_convolution(graph)
    tensor = find_unquantized_tensor(graph, stem.inputs[0]) if stem else None
    nodes = graph.find_upstream_nodes(
        [tensor] if tensor else [], lambda name: name not in graph.activations
    )
    paddings = [node for node in nodes if _is_convolution_padding(graph, node)]
    if paddings:
        nodes = nodes[: nodes.index(paddings[-1])]
    return nodes


def _is_convolution_padding(graph: Graph, node: Node) -> bool:
    if node.op != "Pad":
        return False
    operands = [node.attributes.get("pads"), *map(graph.get_constant, node.inputs[1:3])]
    widths = [np.max(value) for value in operands if value is not None and np.size(value) > 1]
    return 0 < max(widths, default=0) <= MAX_CONVOLUTION_PADDING


def has_decoder(graph: Graph) -> bool:
    """Whether attention follows the last convolutions. In a YOLO it comes before them."""
    return any(
        node.op in ("MatMul", "Einsum", "Attention") and len(graph.get_activation_inputs(node)) > 1
        for node in find_tail_nodes(graph, find_head_maps(graph))
    )


def find_unquantized_tensor(graph: Graph, tensor: str) -> str:
    """Return the float tensor from which `tensor` was quantized."""
    node = graph.producer.get(tensor)
    if node is not None and node.op in QUANTIZATION_OPS | {"DynamicQuantizeLinear"}:
        return find_unquantized_tensor(graph, node.inputs[0])
    return tensor


def find_affine_output(graph: Graph, convolution: Node) -> str:
    """Return the output of `convolution` after any per-channel scales and offsets."""
    tensor, outputs = convolution.outputs[0], {port.name for port in graph.outputs}
    while tensor not in outputs:
        consumers = [node for node in graph.consumers[tensor] if node.op != "Shape"]
        if len(consumers) != 1 or not _is_affine(graph, consumers[0]):
            break
        tensor = consumers[0].outputs[0]
    node = graph.producer[tensor]
    return node.inputs[0] if node.op == "QuantizeLinear" else tensor


def _is_affine(graph: Graph, node: Node) -> bool:
    if node.op in _PASSTHROUGH_OPS or node.op == "BatchNormalization":
        return True
    if node.op not in _ARITHMETIC_OPS or len(graph.get_activation_inputs(node)) != 1:
        return False
    constants = (graph.get_constant(tensor) for tensor in node.inputs)
    return all(set(value.shape[-2:]) <= {1} for value in constants if value is not None)


def is_softmax_expectation(graph: Graph, node: Node) -> bool:
    """Whether `node` reads a Softmax: DFL is exported as a convolution, but is in the tail."""
    producer = graph.producer.get(node.inputs[0])
    while producer is not None and producer.op in _LAYOUT_OPS:
        producer = graph.producer.get(producer.inputs[0])
    return producer is not None and producer.op == "Softmax"


def is_quantized(graph: Graph) -> bool:
    return any(
        node.op in QUANTIZATION_OPS | {"DynamicQuantizeLinear", "QLinearConv"}
        for node in graph.nodes
    )


def has_float16_weights(graph: Graph) -> bool:
    stem = find_first_convolution(graph)
    weights = None if stem is None else graph.get_constant(stem.inputs[1])
    return weights is not None and weights.dtype.name == "float16"


def is_nms(node: Node) -> bool:
    return node.op == "NonMaxSuppression" or "nms" in node.op.lower()


def has_data_dependent_shapes(graph: Graph) -> bool:
    """Whether a tensor's shape may depend on the input values."""
    return any(is_nms(node) or node.op in ("NonZero", "Compress", "Loop") for node in graph.nodes)


def find_tail_nodes(graph: Graph, feature_maps: Sequence[str]) -> list[Node]:
    downstream = graph.find_downstream_tensors(feature_maps)
    return [node for node in graph.nodes if not downstream.isdisjoint(node.inputs)]


def find_dense_tensors(graph: Graph, feature_maps: Sequence[str]) -> list[str]:
    """Return the last tensors that cover every cell: graph outputs and inputs to selection."""
    tail = [node for node in find_tail_nodes(graph, feature_maps) if node.op != "Shape"]
    selection_nodes = [node for node in tail if node.op in _SELECTION_OPS or is_nms(node)]
    selected_tensors = graph.find_downstream_tensors(
        tensor for node in selection_nodes for tensor in node.outputs
    )
    dense_tensors = graph.find_downstream_tensors(feature_maps)
    if any(node.op != "ReduceMax" for node in selection_nodes):  # A best score selects no cells.
        dense_tensors -= selected_tensors
    candidates = [port.name for port in graph.outputs]
    candidates += [
        name
        for node in tail
        if not selected_tensors.isdisjoint(node.outputs)
        for name in node.inputs
    ]
    # Top-k over cells and classes reads a flattened tensor, so also take the unflattened one.
    producers = (graph.producer.get(tensor) for tensor in candidates[len(graph.outputs) :])
    candidates += [
        node.inputs[0] for node in producers if node and node.op in ("Reshape", "Flatten")
    ]
    if (
        selection_nodes
    ):  # Selection may read box coordinates separately; the last Concat has them all.
        candidates += [
            node.outputs[0]
            for node in tail
            if node.op == "Concat" and node.outputs[0] in dense_tensors
        ][-1:]
    return [tensor for tensor in dict.fromkeys(candidates) if tensor in dense_tensors]
