"""Injects the faults that doctor detects, into a model's graph or into its overrides."""

import json
from typing import NamedTuple

import numpy as np
import onnx

import boxwright as bw
from tests.support.models import OnnxBuilder

STRUCTURAL_FAULTS = (
    "doubled_sigmoid",
    "missing_sigmoid",
    "crushed_scores",
    "fp16_overflow",
    "label_count",
)
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
V7_ANCHORS = "12,16,19,36,40,28,36,75,76,55,72,146,142,110,192,243,459,401"


class FaultCase(NamedTuple):
    fault: str | None
    fault_location: str
    model: object
    model_overrides: dict


def insert_nodes_after(model, tensors, build_nodes):
    """Returns a copy with `build_nodes(builder, tensor)` between `tensors` and their consumers."""
    model, builder = onnx.ModelProto.FromString(model.SerializeToString()), OnnxBuilder()
    graph, model.ir_version = model.graph, max(model.ir_version, 4)
    for name in tensors:
        is_input = any(port.name == name for port in graph.input)
        for node in graph.node:
            tensor_names = node.input if is_input else node.output
            tensor_names[:] = [
                f"{name}_injected" if other == name else other for other in tensor_names
            ]
        build_nodes(builder, name if is_input else f"{name}_injected")
        builder.nodes[-1].output[0] = f"{name}_injected" if is_input else name
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)
    return model


def reverse_stem_channels(model):
    """Returns a copy trained for the other channel order, which no node of its graph shows."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    name = next(node for node in model.graph.node if "Conv" in node.op_type).input[1]
    name = next((node.input[0] for node in model.graph.node if name in node.output), name)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = onnx.numpy_helper.to_array(tensor)
    reversed_weights = weights.reshape(-1, 3, *weights.shape[2:])[:, ::-1].reshape(weights.shape)
    tensor.CopyFrom(onnx.numpy_helper.from_array(reversed_weights, name))
    return model


def _generate_graph_faults(path, spec):
    model, name = onnx.load(path), spec.input.name
    nodes, is_float = model.graph.node, "int8" not in path.name and "qdq" not in path.name
    yield "channels", reverse_stem_channels(model)
    if spec.input.divisor == 255 and not any(spec.input.mean):
        mean, std = IMAGENET_MEAN.reshape(3, 1, 1), IMAGENET_STD.reshape(3, 1, 1)
        yield (
            "mean_std",
            insert_nodes_after(
                model, [name], lambda builder, x: builder.Add(builder.Mul(x, std), mean)
            ),
        )
    if not is_float:
        return
    conv_output = [node.output[0] for node in nodes if node.op_type == "Conv"][2]
    yield (
        "fp16_overflow",
        insert_nodes_after(
            model, [conv_output], lambda builder, x: builder.Mul(builder.Mul(x, 2.0**17), 2.0**-17)
        ),
    )
    mul_inputs = {name for node in nodes if node.op_type == "Mul" for name in node.input}
    final_sigmoids = [
        node
        for node in nodes
        if node.op_type == "Sigmoid"
        and not (node.input[0] in mul_inputs and node.output[0] in mul_inputs)
    ]
    is_decoded = spec.outputs.gridded and spec.outputs.box_form != "coded"
    if final_sigmoids and spec.coding != "sigmoid_square":
        yield (
            "doubled_sigmoid",
            insert_nodes_after(
                model,
                [node.output[0] for node in final_sigmoids],
                lambda builder, x: builder.Sigmoid(x),
            ),
        )
    if is_decoded:
        box = spec.outputs.views[0].box.tensor
        yield (
            "crushed_scores",
            insert_nodes_after(
                model,
                [box],
                lambda builder, x: builder.DequantizeLinear(builder.QuantizeLinear(x, 2.5), 2.5),
            ),
        )
    if is_decoded and spec.coding == "distances" and not spec.keypoints:
        for node in final_sigmoids:
            node.op_type = "Identity"
        yield "missing_sigmoid", model


def _generate_spec_faults(spec):
    input_spec = spec.input
    yield "channels", {"input": {"channels": "bgr" if input_spec.channels == "rgb" else "rgb"}}
    yield "scale", {"input": {"divisor": 256 - input_spec.divisor}}
    mean, std = (
        ([0] * 3, [1] * 3)
        if any(input_spec.mean)
        else (IMAGENET_MEAN * 255 / input_spec.divisor, IMAGENET_STD)
    )
    yield "mean_std", {"input": {"mean": list(mean), "std": list(std)}}
    yield "padding", {"input": {"fit": "centre" if input_spec.fit == "stretch" else "stretch"}}
    for field in ("cut", "outputs"):
        if head := spec.to_dict()[field]:
            for views in head["views"]:
                views["scores"]["activated"] = is_activated = not views["scores"]["activated"]
            yield "missing_sigmoid" if is_activated else "doubled_sigmoid", {field: head}


def generate_fault_cases(path, directory):
    spec = bw.describe(path)
    yield FaultCase(None, "", path, {})
    for index, (fault, content) in enumerate(_generate_spec_faults(spec)):
        (case_path := directory / f"{index}.json").write_text(json.dumps(content))
        yield FaultCase(fault, f"spec {next(iter(content))}", path, {"spec": case_path})
    yield FaultCase(
        "label_count", "options", path, {"labels": [*map(str, range(spec.class_count + 1))]}
    )
    if spec.coding == "sigmoid_square":
        yield FaultCase("box_coding", "options", path, {"box_coding": "darknet"})
        yield FaultCase("anchors", "options", path, {"anchors": V7_ANCHORS})
    for fault, model in _generate_graph_faults(path, spec) if path.suffix == ".onnx" else ():
        onnx.save(model, case_path := directory / f"{fault}.onnx")
        yield FaultCase(fault, "graph", case_path, {})
