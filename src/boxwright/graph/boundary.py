"""Selects the tensors at which a model is partitioned between an NPU and the host."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from boxwright.core.errors import Error
from boxwright.graph.base import CONVOLUTION_OPS, Graph


def resolve_end_nodes(graph: Graph, names: Sequence[str]) -> list[str]:
    """Return the output tensors of the nodes in `names`, which may also name tensors."""
    outputs_by_node = {node.native.name: node.outputs for node in graph.nodes}
    unknown_names = [
        name for name in names if name not in outputs_by_node and name not in graph.producer
    ]
    if unknown_names:
        raise Error(
            f"The model has no node or tensor named {', '.join(unknown_names)}. Check --end-nodes."
        )
    end_tensors = list(
        dict.fromkeys(tensor for name in names for tensor in outputs_by_node.get(name, [name]))
    )
    tail_nodes = graph.find_upstream_nodes(
        [port.name for port in graph.outputs], lambda name: name in end_tensors
    )
    body_nodes = set(graph.find_upstream_nodes(end_tensors))
    host_nodes = [node for node in tail_nodes if node not in body_nodes and node.op != "Shape"]
    body_tensors = {name for node in body_nodes for name in node.outputs} | {
        port.name for port in graph.inputs
    }
    crossing_tensors = {
        name
        for node in host_nodes
        for name in graph.get_activation_inputs(node)
        if name in body_tensors
    } - set(end_tensors)
    if crossing_tensors:
        raise Error(
            f"The end nodes {list(names)} do not divide the model: the host part also reads "
            f"{', '.join(sorted(crossing_tensors))}. Add an end node on each such branch."
        )
    return end_tensors


def advance_past_sigmoid(graph: Graph, tensor: str) -> str:
    """Return the Sigmoid's output if that is the only use of `tensor`, and otherwise `tensor`."""
    consumers = [node for node in graph.consumers.get(tensor, ()) if node.op != "Shape"]
    is_output = any(port.name == tensor for port in graph.outputs)
    return (
        consumers[0].outputs[0]
        if [node.op for node in consumers] == ["Sigmoid"] and not is_output
        else tensor
    )


def cut_before_operators(
    graph: Graph, end_tensors: Sequence[str], unsupported_ops: Collection[str]
) -> list[str]:
    """Return `end_tensors`, moved upstream of any node whose operator is in `unsupported_ops`."""
    body_nodes = [
        node
        for node in graph.find_upstream_nodes(end_tensors)
        if graph.get_activation_inputs(node) and node.op != "Shape"
    ]
    unsupported_nodes = [node for node in body_nodes if node.op.lower() in unsupported_ops]
    if not unsupported_nodes:
        return list(end_tensors)
    host_tensors = graph.find_downstream_tensors(
        name for node in unsupported_nodes for name in node.outputs
    )
    host_nodes = [node for node in body_nodes if node.outputs[0] in host_tensors]
    host_inputs = [
        *(name for node in host_nodes for name in graph.get_activation_inputs(node)),
        *end_tensors,
    ]
    cut_tensors = [name for name in dict.fromkeys(host_inputs) if name not in host_tensors]
    total_count, host_count = (
        sum(node.op in CONVOLUTION_OPS for node in nodes) for nodes in (body_nodes, host_nodes)
    )
    if 2 * host_count > total_count or any(port.name in cut_tensors for port in graph.inputs):
        raise Error(
            f"The NPU cannot take this body: {unsupported_nodes[0].op} is unsupported, and a cut "
            f"before it would leave {host_count} of {total_count} convolutions on the host. Use a "
            "model without that operator, or set the cut with --end-nodes."
        )
    return cut_tensors
