"""Convolving before a Resize preserves the outputs."""

import numpy as np
import pytest

from boxwright.graph.onnx_graph import OnnxGraph
from boxwright.passes.convolve_before_resize import convolve_before_resize
from tests.support.models import OnnxBuilder, run_onnx_model
from tests.support.passes import assert_outputs_close, get_op_types


@pytest.mark.parametrize("concat_index", [0, 1, 2])
def test_resize_moves_after_each_pointwise_convolution(concat_index):
    builder, rng = OnnxBuilder(), np.random.default_rng(concat_index)
    coarse = builder.Conv("images", rng.normal(size=(5, 3, 2, 2)), strides=[2, 2])
    concat_inputs = ["images", builder.Relu("images")]
    concat_inputs.insert(concat_index, builder.Resize(coarse, "", [1.0, 1, 2, 2], mode="nearest"))
    concat = builder.Concat(*concat_inputs, axis=1)
    outputs = [
        builder.Conv(
            concat, rng.normal(size=(channel_count, 11, 1, 1)), rng.normal(size=channel_count)
        )
        for channel_count in (4, 7)
    ]
    model = builder.build_onnx_model([1, 3, 8, 12], outputs)
    image = rng.random((1, 3, 8, 12), np.float32)
    expected = run_onnx_model(model, image)
    del model.graph.value_info[:]
    convolve_before_resize(OnnxGraph(model), image)
    assert get_op_types(model).count("Resize") == 2
    assert_outputs_close(run_onnx_model(model, image), expected)
