"""A resize inside the graph, against a NumPy decoder over the model without it."""

from pathlib import Path

import numpy as np
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.entry_points import assert_all_entry_points_match, enlarge_image, scale_boxes
from tests.support.graph_edits import append_nodes, prepend_nodes, save_model
from tests.support.models import SyntheticModel, run_onnx_model

WIDTH, HEIGHT = 128, 96
DYNAMIC_SHAPE = [1, 3, "height", "width"]


def add_resize(builder, tensor, width=WIDTH, height=HEIGHT):
    return builder.Resize(tensor, "", "", [1, 3, height, width], mode="linear")


@pytest.mark.parametrize("tail", ["columns", "nms", "maps_only"])
@pytest.mark.parametrize("shape", [DYNAMIC_SHAPE, [1, 3, HEIGHT * 2, WIDTH * 4]], ids=str)
def test_resize(tmp_path, shape, tail):
    synthetic = SyntheticModel("v8", tail)
    path, image = (
        save_model(prepend_nodes(synthetic.model, shape, add_resize), tmp_path),
        synthetic.create_bgr_image(),
    )
    options = {"conf": 0.3, "iou": 0.6, "multi_label": True} if tail == "nms" else {}
    expected = scale_boxes(synthetic.compute_expected(image, **options), 4, 2)
    assert_all_entry_points_match(path, frame := enlarge_image(image, 4, 2), expected)
    spec, size = bw.describe(path), frame.shape[1::-1]
    assert (spec.input.size, spec.origins["size"]) == ((WIDTH, HEIGHT), "probed")
    # The caller leaves the resize to the graph.
    outputs = run_onnx_model(path, synthetic.create_reference_input(frame, size)[0])
    reference.assert_same_detections(bw.Decoder(spec)(outputs, size, input_size=size), expected)


def test_resize_by_a_constant_scale(tmp_path):
    synthetic = SyntheticModel("v8", "maps_only", size=(640, 640))
    model = prepend_nodes(
        synthetic.model,
        DYNAMIC_SHAPE,
        lambda builder, x: builder.Resize(x, "", [1, 1, 0.5, 0.5], mode="linear"),
    )
    path, image = save_model(model, tmp_path), synthetic.create_bgr_image()
    expected = scale_boxes(synthetic.compute_expected(image, conf=0.6), 2, 2)
    assert_all_entry_points_match(path, enlarge_image(image, 2, 2), expected, conf=0.6)
    with pytest.raises(bw.Error, match=r"expected \(1280, 1280\)"):
        bw.Decoder(path).prepare(image, input_size=(640, 640))


def test_letterbox(tmp_path):
    def add_letterbox(builder, x):
        return builder.Pad(add_resize(builder, x, WIDTH, 64), [0, 0, 16, 0, 0, 0, 16, 0], 114 / 255)

    synthetic = SyntheticModel("v8", "columns")
    model, image = (
        prepend_nodes(synthetic.model, [1, 3, 128, 256], add_letterbox),
        synthetic.create_bgr_image((128, 64)),
    )
    expected = scale_boxes(synthetic.compute_expected(image), 2, 2)
    assert_all_entry_points_match(save_model(model, tmp_path), enlarge_image(image, 2, 2), expected)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("tail", ["columns", "nms"])
def test_resize_that_the_tail_undoes(tmp_path, tail, is_static):
    def restore_boxes(builder, output):
        shape = [1, 3, HEIGHT * 2, WIDTH * 4] if is_static else builder.Shape("source")
        size = builder.Cast(builder.Gather(shape, [3, 2, 3, 2]), to=1)
        scales = builder.Div(size, np.array([WIDTH, HEIGHT] * 2, float))
        if tail == "nms":
            return builder.Mul(output, builder.Concat([1.0], scales, [1.0, 1.0], axis=0))
        return builder.Mul(
            output, builder.Unsqueeze(builder.Concat(scales, np.ones(3), axis=0), [1])
        )

    synthetic = SyntheticModel("v8", tail)
    shape = [1, 3, HEIGHT * 2, WIDTH * 4] if is_static else DYNAMIC_SHAPE
    model = append_nodes(prepend_nodes(synthetic.model, shape, add_resize), restore_boxes)
    path, image = save_model(model, tmp_path), synthetic.create_bgr_image()
    options = {"conf": 0.3, "iou": 0.6, "multi_label": True} if tail == "nms" else {}
    expected = scale_boxes(synthetic.compute_expected(image, **options), 4, 2)
    assert_all_entry_points_match(path, frame := enlarge_image(image, 4, 2), expected)
    size = frame.shape[1::-1]
    outputs = run_onnx_model(path, synthetic.create_reference_input(frame, size)[0])
    reference.assert_same_detections(bw.Decoder(path)(outputs, size, input_size=size), expected)


@pytest.mark.parametrize("name", ["spec_v3.json", "split_v3", "fused_v3.onnx"])
def test_stored_version_3_files_load(name):
    synthetic = SyntheticModel("v8", "columns")
    model = prepend_nodes(synthetic.model, [1, 3, HEIGHT * 2, WIDTH * 4], add_resize)
    options = {"engine": lambda tensor: run_onnx_model(model, tensor)} if "spec" in name else {}
    detector, image = (
        bw.load(Path(__file__).parents[1] / "stored" / name, **options),
        synthetic.create_bgr_image(),
    )
    expected = scale_boxes(synthetic.compute_expected(image), 4, 2)
    reference.assert_same_detections(detector(enlarge_image(image, 4, 2)), expected)
