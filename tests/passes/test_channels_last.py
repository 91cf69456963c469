"""An NHWC body computes the transposed outputs from the transposed input."""

import numpy as np

from boxwright.passes.channels_last import convert_input_to_nhwc, convert_outputs_to_nhwc
from tests.support.models import OnnxBuilder, run_onnx_model
from tests.support.passes import assert_outputs_close


def test_input_and_outputs_become_nhwc():
    builder, rng = OnnxBuilder(), np.random.default_rng(0)
    conv = builder.Conv("images", rng.normal(size=(5, 3, 1, 1)))
    model = builder.build_onnx_model([1, 3, "height", 8], [conv, builder.Relu(conv)])
    image = rng.random((1, 3, 6, 8), np.float32)
    expected = [output.transpose(0, 2, 3, 1) for output in run_onnx_model(model, image)]
    for port in model.graph.output:  # An extracted body does not declare its output shapes.
        port.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    convert_input_to_nhwc(model)
    convert_outputs_to_nhwc(model)
    assert_outputs_close(run_onnx_model(model, image.transpose(0, 2, 3, 1).copy()), expected)
