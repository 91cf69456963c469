"""Loads and validates the float32 ONNX graph that split and quantize take as input."""

from __future__ import annotations

from boxwright.analysis.side_inputs import resolve_side_inputs
from boxwright.core.errors import Error
from boxwright.core.files import PathLike
from boxwright.core.fused import METADATA_KEY
from boxwright.export.partition import name_nodes
from boxwright.formats.registry import load_graph
from boxwright.graph import structure
from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.loading.model import ModelOverrides, get_side_input_overrides
from boxwright.loading.resolve import resolve_model


def load_float_onnx(model: PathLike, command: str, overrides: ModelOverrides) -> OnnxGraph:
    path, model_format = source = resolve_model(model)
    graph = load_graph(source) if model_format.load_graph else None
    if not isinstance(graph, OnnxGraph):
        format_name = model_format.name if graph else "not a network"
        raise Error(f"{path} is {format_name}, but {command} takes ONNX. Pass the ONNX export.")
    if structure.is_quantized(graph) or structure.has_float16_weights(graph):
        raise Error(
            f"{path} is {'quantized' if structure.is_quantized(graph) else 'in float16'} already, "
            f"but {command} requires float32. Pass the float32 export."
        )
    if METADATA_KEY in graph.metadata:
        raise Error(f"{path} is a fused model. Pass its source model to {command}.")
    resolve_side_inputs(graph, get_side_input_overrides(overrides))
    name_nodes(graph.model)
    return graph
