"""Builds the subgraphs of a loaded model's fused graph."""

from __future__ import annotations

from dataclasses import replace

from boxwright.core.errors import Error
from boxwright.core.options import PostprocessOptions
from boxwright.fusion.compose import Subgraphs, build_subgraphs
from boxwright.fusion.planner import FuseOptions, create_fusion_plan
from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.graph.opsets import get_opset
from boxwright.loading.model import Model

_IR_OPSET = 17


def build_fused_subgraphs(
    model: Model,
    postprocess_options: PostprocessOptions,
    fuse_options: FuseOptions,
    frame_shaped: bool,
) -> Subgraphs:
    if model.spec.fusion is not None:
        raise Error(f"{model.path} is fused already. Fuse the model that it was made from.")
    graph, spec = model.graph, model.spec
    body = model.get_body(True)  # Even at the exported size, only this one takes another batch.
    if fuse_options.batch_is_limit and fuse_options.batch != body.subgraph.inputs[0].shape[0]:
        fuse_options = replace(fuse_options, batch=None)
    multiple = body.size_multiple if frame_shaped and spec.input.is_padded else None
    opset = get_opset(graph.model) if isinstance(graph, OnnxGraph) else _IR_OPSET
    body_spec = replace(spec, input=spec.input.to_body_input())
    return build_subgraphs(
        create_fusion_plan(body_spec, postprocess_options, fuse_options, multiple, opset),
        graph,
        body.subgraph,
    )
