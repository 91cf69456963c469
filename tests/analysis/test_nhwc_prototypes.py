"""Mask prototypes in NHWC, as TFLite exports return them."""

import numpy as np
import onnx

import boxwright as bw
from tests.support.models import run_onnx_model


def test_transposed_prototypes_give_the_same_masks(corpus, tmp_path):
    original, image = (
        corpus / "models/yolov8n-seg_deq.onnx",
        corpus / "coco64/images/000000001268.jpg",
    )
    model = onnx.load(original)
    name = model.graph.output.pop().name
    model.graph.node.append(onnx.helper.make_node("Transpose", [name], ["nhwc"], perm=[0, 2, 3, 1]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("nhwc", 1, [None] * 4))
    onnx.save(model, path := tmp_path / "model.onnx")
    expected = np.asarray(bw.load(original, shape="model")(image).masks)
    assert len(expected) > 2
    for engine in ("auto", lambda tensor: run_onnx_model(model, tensor)):
        actual = np.asarray(bw.load(path, engine=engine, shape="model")(image).masks)
        assert (actual != expected).mean() < 1e-4
