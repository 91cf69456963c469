"""Folding a Focus stem preserves the outputs."""

import numpy as np

from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.passes.fold_focus import fold_focus
from boxwright.passes.split_convolutions import split_convolutions
from tests.support.models import OnnxBuilder, run_onnx_model
from tests.support.passes import assert_outputs_close, get_op_types


def test_focus_folds_into_a_convolution_that_the_next_pass_can_split():
    builder, rng = OnnxBuilder(), np.random.default_rng(0)
    slices = [
        builder.Slice("images", start, [999, 999], [2, 3], [2, 2])
        for start in ([0, 0], [1, 0], [0, 1], [1, 1])
    ]
    weights, bias = rng.normal(size=(8, 12, 3, 3)), rng.normal(size=8)
    conv = builder.Conv(builder.Concat(*slices, axis=1), weights, bias, pads=[1] * 4)
    outputs = builder.Split(builder.Mul(conv, builder.Sigmoid(conv)), [3, 5], axis=1, outputs=2)
    model = builder.build_onnx_model([1, 3, 16, 24], outputs)
    image = rng.random((1, 3, 16, 24), np.float32)
    expected, graph = run_onnx_model(model, image), OnnxGraph(model)
    fold_focus(graph, image.shape)
    assert get_op_types(model) == ["Conv", "Sigmoid", "Mul", "Split"]
    split_convolutions(graph)
    assert get_op_types(model) == ["Conv", "Sigmoid", "Mul"] * 2
    assert_outputs_close(run_onnx_model(model, image), expected)
