"""An INT8 model in which any convolution can be reverted to float."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxwright.backends.probe import Probe, Tensors
from boxwright.core.errors import Error, format_install_hint, import_optional, summarize_exception
from boxwright.core.formulas import sigmoid
from boxwright.core.head import Head
from boxwright.graph import opsets
from boxwright.graph.base import Port, Subgraph
from boxwright.graph.onnx_graph import OnnxGraph, embed_weights
from boxwright.runtime.vendor_imports import import_onnxruntime

_PER_CHANNEL_OPSET = 13


class Int8Model:
    """Quantizes only each convolution's input and weights, so the head's outputs stay in float.

    `layers` are those convolutions' names.
    """

    def __init__(
        self, graph: OnnxGraph, head: Head, feeds: Iterable[Tensors], is_symmetric: bool = False
    ) -> None:
        """`is_symmetric` gives int8 activations with a zero point of 0, as TensorRT needs."""
        graph = OnnxGraph(embed_weights(graph.model, graph.external_weights))
        if opsets.get_opset(graph.model) < _PER_CHANNEL_OPSET:
            graph = OnnxGraph(opsets.convert_opset(graph.model, _PER_CHANNEL_OPSET))
        # Old exports list their weights as inputs too, and the quantizer warns about each.
        proto, input_names = graph.model, {port.name for port in graph.inputs}
        for port in [port for port in proto.graph.input if port.name not in input_names]:
            proto.graph.input.remove(port)
        proto.ir_version = max(proto.ir_version, 4)
        nodes = [
            node
            for node in graph.find_upstream_nodes(head.tensor_names)
            if node.op == "Conv" and graph.get_activation_inputs(node)
        ]
        nodes = [node for node in nodes if graph.get_stored_value(node.inputs[1]) is not None]
        self._float_inputs, self._head = {node.native.name: node.inputs for node in nodes}, head
        self.layers = list(self._float_inputs)
        if not self.layers:
            raise Error("The model has no Conv nodes to quantize.")
        self._model = _quantize_convolutions(graph.model, self.layers, feeds, is_symmetric)
        # The quantizer drops the float weights, which a reverted layer needs.
        defined_names = {tensor.name for tensor in self._model.graph.initializer}
        defined_names |= {name for node in self._model.graph.node for name in node.output}
        for name in sorted({node.inputs[1] for node in nodes} - defined_names):
            weights = onnx.numpy_helper.from_array(np.asarray(graph.get_stored_value(name)), name)
            self._model.graph.initializer.append(weights)

    def build_model(self, layers: Collection[str]) -> onnx.ModelProto:
        """Return the model with only the convolutions named in `layers` in INT8."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for node in model.graph.node:
            if node.name in self._float_inputs and node.name not in layers:
                node.input[:] = self._float_inputs[node.name]
        graph, proto = OnnxGraph(model), model.graph
        nodes = graph.find_upstream_nodes(port.name for port in graph.outputs)
        required_names = {name for node in nodes for name in node.inputs} | {
            port.name for port in graph.inputs
        }
        fields: Any = (proto.initializer, proto.input, proto.value_info)
        for entries in fields:
            for index in reversed(
                [i for i, entry in enumerate(entries) if entry.name not in required_names]
            ):
                del entries[index]
        live_outputs = {node.outputs[0] for node in nodes}
        for index in reversed(
            [i for i, node in enumerate(proto.node) if live_outputs.isdisjoint(node.output)]
        ):
            del proto.node[index]
        return model

    def rank_by_sensitivity(self, feeds: Sequence[Tensors]) -> list[str]:
        """Return `layers` in descending order of the head error from quantizing only that layer."""

        def run_head(layers: Collection[str]) -> list[Tensors]:
            ((name, sample),) = feeds[0].items()
            port = Port(name, (len(sample), *[None] * 3), sample.dtype.name)
            probe = Probe(
                OnnxGraph(self.build_model(layers)).extract(
                    Subgraph([port], self._head.tensor_names)
                )
            )
            return [{name: value.copy() for name, value in probe(feed).items()} for feed in feeds]

        expected = run_head(())
        errors = {
            layer: sum(
                _compute_head_error(self._head, *pair)
                for pair in zip(run_head([layer]), expected, strict=True)
            )
            for layer in self.layers
        }
        return sorted(self.layers, key=errors.__getitem__, reverse=True)


def _compute_head_error(head: Head, actual: Tensors, expected: Tensors) -> float:
    """Return the normalized squared error. On a grid, each cell is weighted by its score."""
    total_error = 0.0
    for views in head.views:
        weights: np.ndarray | float = 1.0
        if head.gridded and views.scores.layout == "planes":
            score_view = views.objectness or views.scores
            feature_maps = expected[score_view.tensor].reshape(
                len(expected[score_view.tensor]),
                -1,
                score_view.columns,
                *expected[score_view.tensor].shape[2:],
            )
            max_scores = feature_maps[
                :, :, score_view.start : score_view.start + 1 if views.objectness else None
            ].max((1, 2))
            weights = (max_scores if score_view.activated else sigmoid(max_scores.clip(-30)))[
                :, None
            ]
        for name in {view.tensor for view in views} & head.real_valued_tensors:
            if actual[name].shape == expected[name].shape:
                squared_errors = np.square(actual[name] - expected[name]) * weights
                total_error += float(squared_errors.mean(1).sum() / (expected[name].var() + 1e-9))
    return total_error


def _quantize_convolutions(
    model: onnx.ModelProto, layers: list[str], feeds: Iterable[Tensors], is_symmetric: bool
) -> onnx.ModelProto:
    try:
        import_onnxruntime()
    except Error as cause:
        raise Error(f"Quantizing needs ONNX Runtime. {format_install_hint('quantize')}") from cause
    quantization, feed_iterator = (
        import_optional("onnxruntime.quantization", format_install_hint("quantize")),
        iter(feeds),
    )

    class CalibrationReader:
        def get_next(self) -> Tensors | None:
            return next(feed_iterator, None)

    def should_log(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in record.pathname  # It advises steps that are already done.

    logging.getLogger().addFilter(should_log)
    try:
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(model, float_path := Path(directory, "float.onnx"))
            quantization.quantize_static(
                float_path,
                int8_path := Path(directory, "int8.onnx"),
                CalibrationReader(),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=layers,
                per_channel=True,
                activation_type=quantization.QuantType["QInt8" if is_symmetric else "QUInt8"],
                extra_options={
                    "OpTypesToExcludeOutputQuantization": ["Conv"],
                    "ActivationSymmetric": is_symmetric,
                    "QuantizeBias": False,
                    "CalibMovingAverage": True,
                    "DedicatedQDQPair": False,
                },
            )
            return onnx.load(int8_path)
    except Error:
        raise
    except Exception as cause:  # The quantizer's errors share no base class.
        raise Error(
            f"ONNX Runtime cannot quantize this model: {summarize_exception(cause)}."
        ) from cause
    finally:
        logging.getLogger().removeFilter(should_log)
