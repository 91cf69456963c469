"""Models with non-image inputs, against a NumPy decoder over the model without them."""

import numpy as np
import onnxruntime
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.entry_points import enlarge_image, scale_boxes
from tests.support.graph_edits import append_nodes, save_model
from tests.support.models import SyntheticModel

WIDTH, HEIGHT = 128, 96


@pytest.mark.parametrize(
    "inputs", [["scale_factor"], ["im_shape", "scale_factor"], ["unused_scale"]]
)
def test_boxes_that_side_inputs_scale_to_the_frame(tmp_path, inputs):
    def scale_to_frame(builder, output):
        if inputs == ["unused_scale"]:
            return builder.Identity(output)
        # Paddle computes the frame's size as im_shape / scale_factor.
        network_size = np.array([[HEIGHT, WIDTH]], float)
        frame_size = builder.Div(
            "im_shape" if "im_shape" in inputs else network_size, "scale_factor"
        )
        scales = builder.Gather(builder.Div(frame_size, network_size), [1, 0, 1, 0], axis=1)
        return builder.Mul(
            output, builder.Unsqueeze(builder.Concat(scales, np.ones((1, 3)), axis=1), [2])
        )

    synthetic = SyntheticModel("v8", "columns")
    path = save_model(append_nodes(synthetic.model, scale_to_frame, inputs), tmp_path)
    image = synthetic.create_bgr_image()
    frame, expected = (
        enlarge_image(image, 4, 2),
        scale_boxes(synthetic.compute_expected(image), 4, 2),
    )
    decoder = bw.Decoder(path)
    outputs = onnxruntime.InferenceSession(path).run(None, decoder.inputs(frame))
    reference.assert_same_detections(decoder(outputs, frame.shape[1::-1]), expected)
    reference.assert_same_detections(bw.load(path)(frame), expected)
