"""Float16 bodies. ONNX's reference evaluator rounds every tensor, which CPU runtimes do not."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import boxwright as bw
from boxwright import demo
from tests.support import reference
from tests.support.heads import create_detr_model
from tests.support.models import SyntheticModel

CONF = 0.1


def get_weight_types(path):
    graph = onnx.load(path).graph
    types = {tensor.name: numpy_helper.to_array(tensor).dtype.name for tensor in graph.initializer}
    return [types[node.input[1]] for node in graph.node if node.op_type == "Conv"]


def scale_hidden_layer(model, factor):
    """Scale the first convolution's output by `factor`, and insert a Mul that inverts it."""
    graph = model.graph
    index, node = next((i, n) for i, n in enumerate(graph.node) if n.op_type == "Conv")
    for tensor in (tensor for tensor in graph.initializer if tensor.name in node.input):
        scaled = numpy_helper.to_array(tensor) * np.float32(factor)
        tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
    graph.initializer.append(numpy_helper.from_array(np.float32([1 / factor]), "inverse"))
    graph.node.insert(index + 1, onnx.helper.make_node("Mul", ["scaled", "inverse"], node.output))
    node.output[0] = "scaled"


@pytest.mark.parametrize("factor", [1, 1e5, 1e-7])
def test_float16_preserves_boxes_without_overflow(factor, tmp_path):
    model = SyntheticModel("v8", "columns", size=(64, 64))
    scale_hidden_layer(model.model, factor)
    options = {"target": "tensorrt", "frame_size": (64, 64), "precision": "float16", "conf": CONF}
    path = bw.fuse(model.save(tmp_path), tmp_path / "fused.onnx", **options)
    first, *others = get_weight_types(path)
    assert (first, set(others)) == ("float16" if factor == 1 else "float32", {"float16"})

    image = model.create_bgr_image()
    count, boxes, scores, class_ids, _ = ReferenceEvaluator(str(path)).run(
        None, {"frame": image[None]}
    )
    assert boxes.dtype == scores.dtype == np.float32 and count.item() > 2
    actual = list(zip(boxes[0], scores[0], class_ids[0], strict=True))[: count.item()]
    expected = list(zip(*model.compute_expected(image, conf=CONF), strict=True))
    assert not reference.find_unmatched(actual, expected, 0.01, min_iou=0.97, conf=CONF)


def test_the_tail_of_an_uncut_model_stays_in_float32(tmp_path):
    onnx.save(create_detr_model(5, True), source := tmp_path / "detr.onnx")
    path = bw.fuse(source, tmp_path / "f.onnx", frame_size=(96, 64), precision="float16")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {port.name: port.type.tensor_type.elem_type for port in graph.value_info}
    activations = [types[node.output[0]] for node in graph.node if node.op_type == "Sigmoid"]
    assert set(activations) == {onnx.TensorProto.FLOAT} and get_weight_types(path) == ["float16"]


@pytest.mark.parametrize("name", ["yolov8n_deq", "yolox_nano", "picodet_s_320", "yolov8n-seg_deq"])
def test_trained_models_agree_with_float32(corpus, name):
    path, image = corpus / f"models/{name}.onnx", corpus / "photos/bus.jpg"
    actual, expected = (
        bw.load(path, precision=precision)(image) for precision in ("float16", "float32")
    )
    assert len(expected) > 2
    assert not reference.find_unmatched(
        *map(reference.to_rows, (actual, expected)), 0.01, min_iou=0.98
    )


def test_quantized_and_fused_models_are_rejected(corpus, tmp_path):
    with pytest.raises(bw.Error, match="quantized"):
        bw.load(corpus / "models/yolov8n_deq_qdq.onnx", precision="float16")
    with pytest.raises(bw.Error, match="own precision"):
        bw.load(bw.fuse(demo.MODEL, tmp_path / "fused.onnx"), precision="float16")
