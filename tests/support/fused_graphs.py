"""Runs fused models directly in a runtime, without Boxwright's pipelines."""

import numpy as np
import onnx
import onnxruntime
import openvino
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import boxwright as bw

TARGETS = ["onnxruntime", "onnxruntime-gpu", "openvino", "openvino-gpu", "tensorrt", "tensorrt-7"]
OUTPUT_NAMES = ["count", "boxes", "scores", "class_ids"]


def create_runner(path, runtime="onnxruntime"):
    """Return a function from named input arrays to named outputs."""
    if runtime == "openvino":
        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda **feeds: {port.any_name: value for port, value in model(feeds).items()}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return lambda **feeds: dict(zip(names, session.run(None, feeds), strict=True))


def parse_detections(outputs, index=0):
    count = outputs["count"][index, 0]
    assert not any(outputs[name][index, count:].any() for name in OUTPUT_NAMES[1:])
    return bw.Detections(*(outputs[name][index, :count] for name in OUTPUT_NAMES[1:]))


def stack_frames(target, *frames):
    return np.stack(frames).astype(np.float32 if target == "tensorrt-7" else np.uint8)


def create_postprocess_runner(path, shapes, float16=False):
    """Return the postprocessing graph as a function of the head's feature maps.

    With `float16`, every floating-point tensor is rounded to float16.
    """
    model = onnx.load(path)
    names = [f"boxwright/head_{index}" for index in range(len(shapes))]
    graph, element_type = (
        model.graph,
        onnx.TensorProto.FLOAT16 if float16 else onnx.TensorProto.FLOAT,
    )
    nodes = [node for node in graph.node if node.name.startswith("boxwright/post")]
    consumed_names = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in consumed_names]
    ports = [
        onnx.helper.make_tensor_value_info(name, element_type, shape)
        for name, shape in zip(names, shapes, strict=True)
    ]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "tail", ports, graph.output, constants))
    if not float16:
        runner = create_runner(model.SerializeToString())
        return lambda feature_maps: runner(**dict(zip(names, feature_maps, strict=True)))
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), tensor.name)
            )
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        attribute.i = element_type if (attribute.name, attribute.i) == ("to", 1) else attribute.i
    evaluator = ReferenceEvaluator(model)

    def run_in_float16(feature_maps):
        with np.errstate(all="ignore"):
            values = evaluator.run(
                None,
                {
                    name: feature_map.astype("f2")
                    for name, feature_map in zip(names, feature_maps, strict=True)
                },
            )
        assert values[1].dtype == np.float16
        return dict(zip(evaluator.output_names, values, strict=True))

    return run_in_float16
