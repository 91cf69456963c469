"""Converts a Darknet network to an ONNX graph, whose outputs are its heads' feature maps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxwright.formats.darknet.layers import Layer
from boxwright.formats.darknet.network import INPUT_NAME, DetectionLayer, Network
from boxwright.formats.darknet.weights import ConvolutionWeights
from boxwright.graph.onnx_graph import OnnxGraph

_OPSET, _IR_VERSION = 13, 7
_MIN_EXTERNAL_ELEMENTS = 1024
_UNARY_OPS: dict[str, tuple[str, dict[str, Any]]] = {
    "leaky": ("LeakyRelu", {"alpha": 0.1}),
    "relie": ("LeakyRelu", {"alpha": 0.01}),
    "logistic": ("Sigmoid", {}),
    "relu": ("Relu", {}),
    "elu": ("Elu", {}),
    "tanh": ("Tanh", {}),
}


def convert_network(network: Network, weights: dict[int, ConvolutionWeights]) -> OnnxGraph:
    return _Converter(network, weights).build_graph()


class _Converter:
    """`_tensors` has the name of each converted layer's output."""

    def __init__(self, network: Network, weights: dict[int, ConvolutionWeights]) -> None:
        self._network, self._weights = network, weights
        self._model = onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=[helper.make_opsetid("", _OPSET)]
        )
        self._graph, self._tensors = self._model.graph, [INPUT_NAME]
        self._external_weights: dict[str, np.ndarray] = {}

    def build_graph(self) -> OnnxGraph:
        layers, graph = list(self._network.layers), self._graph
        heads = {head.layer_index: head for head in self._network.heads}
        for index, head in heads.items():
            # With new_coords, the last convolution applies the sigmoid. Decoding applies it here.
            if head.coding == "sigmoid_square" and layers[index - 1].activation == "logistic":
                if not any(index - 1 in layer.inputs for layer in layers[index + 1 :]):
                    layers[index - 1] = replace(layers[index - 1], activation="linear")
                    continue
                raise layers[index].section.create_error("shares its input with another layer")
        for index, layer in enumerate(layers[1:], 1):
            if index in heads:
                self._tensors.append(self._add_head(heads[index]))
            else:
                self._tensors.append(self._add_activation(self._add_layer(layer), layer.activation))
        graph.name = "darknet"
        graph.input.append(_create_port(INPUT_NAME, layers[0]))
        graph.output.extend(
            _create_port(head.tensor_name, layers[index]) for index, head in heads.items()
        )
        return OnnxGraph(self._model, self._external_weights)

    def _add_node(self, op: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a tensor name, a float32 value, or a list of integers."""
        name = f"layer_{len(self._tensors) - 1}/{op}_{len(self._graph.node)}"
        inputs = []
        for index, operand in enumerate(operands):
            if not isinstance(operand, str):
                value = np.asarray(operand, np.int64 if isinstance(operand, list) else np.float32)
                operand = f"{name}/input_{index}"
                if value.ndim == 4 and value.size >= _MIN_EXTERNAL_ELEMENTS:
                    self._external_weights[operand] = value
                    tensor = TensorProto(
                        name=operand, data_type=TensorProto.FLOAT, dims=value.shape
                    )
                else:
                    tensor = numpy_helper.from_array(value, operand)
                self._graph.initializer.append(tensor)
            inputs.append(operand)
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _slice_channels(self, tensor: str, start: int, count: int) -> str:
        return self._add_node("Slice", tensor, [start], [start + count], [1])

    def _concatenate_tensors(self, tensors: list[str]) -> str:
        return self._add_node("Concat", *tensors, axis=1) if len(tensors) > 1 else tensors[0]

    def _add_activation(self, tensor: str, activation: str) -> str:
        if activation in _UNARY_OPS:
            op, attributes = _UNARY_OPS[activation]
            return self._add_node(op, tensor, **attributes)
        if activation == "relu6":
            return self._add_node("Clip", tensor, 0.0, 6.0)
        if activation == "swish":
            return self._add_node("Mul", tensor, self._add_node("Sigmoid", tensor))
        if activation == "mish":  # The Mish operator needs opset 18. Runtimes fuse this pattern.
            gate = self._add_node("Tanh", self._add_node("Softplus", tensor))
            return self._add_node("Mul", tensor, gate)
        return tensor

    def _add_layer(self, layer: Layer) -> str:
        inputs = [self._tensors[index] for index in layer.inputs]
        before, after = layer.padding
        window = {
            "kernel_shape": [layer.size] * 2,
            "strides": layer.strides,
            "pads": [before, before, after, after],
        }
        match layer.section.kind:
            case "convolutional":
                weights = self._weights[layer.shared_index or len(self._tensors)]
                dilations, group = [layer.dilation] * 2, layer.group_count
                return self._add_node(
                    "Conv", inputs[0], *weights, dilations=dilations, group=group, **window
                )
            case "maxpool":
                return self._add_maxpool(layer, window)
            case "avgpool":
                return self._add_node("GlobalAveragePool", inputs[0])
            case "upsample":
                return self._add_upsample(layer)
            case "route":
                return self._concatenate_tensors(
                    [self._select_group(layer, i) for i in layer.inputs]
                )
            case "shortcut":
                return self._add_shortcut(layer)
            case "sam" | "scale_channels":
                return self._add_node("Mul", *inputs)
            case "reorg3d":
                return self._add_node("SpaceToDepth", inputs[0], blocksize=layer.size)
            case "reorg":
                return self._add_reorg(layer)
        return inputs[0]  # Dropout is the identity at inference.

    def _add_maxpool(self, layer: Layer, window: dict[str, Any]) -> str:
        """Padding that no window reaches is omitted, as some NPUs reject asymmetric padding."""
        input_shape, (before, _) = self._network.layers[layer.inputs[0]].shape, layer.padding
        ends = [
            max((output_side - 1) * stride + layer.size - before - input_side, 0)
            for output_side, input_side, stride in zip(
                layer.shape[1:], input_shape[1:], layer.strides, strict=True
            )
        ]
        attributes = {**window, "pads": [before, before, *ends]}
        return self._add_node("MaxPool", self._tensors[-1], **attributes)

    def _add_upsample(self, layer: Layer) -> str:
        tensor = self._add_node(
            "Resize",
            self._tensors[-1],
            "",
            np.array([1, 1, layer.size, layer.size]),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        return tensor if layer.scale == 1 else self._add_node("Mul", tensor, layer.scale)

    def _select_group(self, layer: Layer, index: int) -> str:
        if layer.group_count == 1:
            return self._tensors[index]
        count = self._network.layers[index].shape.channel_count // layer.group_count
        return self._slice_channels(self._tensors[index], layer.group_index * count, count)

    def _add_shortcut(self, layer: Layer) -> str:
        """Where channel counts differ, only the leading channels that both have are added."""
        total, count = self._tensors[-1], layer.shape.channel_count
        for index in layer.inputs[1:]:
            addend, addend_count = self._tensors[index], self._network.layers[index].shape[0]
            if addend_count > count:
                addend = self._slice_channels(addend, 0, count)
            if addend_count >= count:
                total = self._add_node("Add", total, addend)
            else:
                leading = self._add_node(
                    "Add", self._slice_channels(total, 0, addend_count), addend
                )
                trailing = self._slice_channels(total, addend_count, count - addend_count)
                total = self._concatenate_tensors([leading, trailing])
        return total

    def _add_reorg(self, layer: Layer) -> str:
        """YOLOv2's layer applies space-to-depth to a reinterpreted buffer, which mixes rows."""
        channel_count, height, width = self._network.layers[layer.inputs[0]].shape
        stride = layer.size
        shape = [-1, channel_count // stride**2, height * stride, width * stride]
        tensor = self._add_node("Reshape", self._tensors[-1], shape)
        tensor = self._add_node("SpaceToDepth", tensor, blocksize=stride)
        return self._add_node("Reshape", tensor, [-1, *layer.shape])

    def _add_head(self, head: DetectionLayer) -> str:
        tensor = self._tensors[-1]
        if head.has_softmax:
            parts, box_count = [], head.column_count - head.class_count
            for start in range(0, head.level.boxes_per_cell * head.column_count, head.column_count):
                logits = self._slice_channels(tensor, start + box_count, head.class_count)
                parts += [
                    self._slice_channels(tensor, start, box_count),
                    self._add_node("Softmax", logits, axis=1),
                ]
            tensor = self._concatenate_tensors(parts)
        is_last_output = self._graph.node and self._graph.node[-1].output[0] == tensor
        if not is_last_output:
            tensor = self._add_node("Identity", tensor)
        self._graph.node[-1].output[0] = head.tensor_name
        self._tensors[:] = [head.tensor_name if name == tensor else name for name in self._tensors]
        return head.tensor_name


def _create_port(name: str, layer: Layer) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *layer.shape])
