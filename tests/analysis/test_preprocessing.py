"""Preprocessing inside the graph, against a NumPy decoder over the model without it."""

import json

import cv2
import numpy as np
import openvino
import pytest
from openvino import preprocess

import boxwright as bw
from tests.support import reference
from tests.support.entry_points import assert_all_entry_points_match, enlarge_image, scale_boxes
from tests.support.graph_edits import prepend_nodes, save_model
from tests.support.models import SyntheticModel

WIDTH, HEIGHT = 128, 96
STATIC_SHAPE = [1, 3, HEIGHT, WIDTH]
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


CHANNEL_REVERSALS = {
    "gather": lambda builder, x: builder.Gather(x, [2, 1, 0], axis=1),
    "slice": lambda builder, x: builder.Slice(x, [-1], [-4], [1], [-1]),
    "split": lambda builder, x: builder.Concat(*builder.Split(x, axis=1, outputs=3)[::-1], axis=1),
    "convolution": lambda builder, x: builder.Conv(x, np.eye(3)[::-1].reshape(3, 3, 1, 1)),
}


@pytest.mark.parametrize("method", CHANNEL_REVERSALS)
def test_channel_reversal_and_scale(tmp_path, method):
    synthetic = SyntheticModel("v8", "columns")
    model = prepend_nodes(
        synthetic.model,
        STATIC_SHAPE,
        lambda builder, x: builder.Div(CHANNEL_REVERSALS[method](builder, x), 255.0),
    )
    image = synthetic.create_bgr_image()
    assert_all_entry_points_match(
        save_model(model, tmp_path), image, synthetic.compute_expected(image)
    )


@pytest.mark.parametrize(("kind", "tail"), [("yolox", "yolox_raw"), ("v5", "five_axes")])
def test_channel_reversal_of_uint8_channels_last(tmp_path, kind, tail):
    def convert(builder, x):
        planar = builder.Transpose(
            builder.Cast(builder.Gather(x, [2, 1, 0], axis=3), to=1), perm=[0, 3, 1, 2]
        )
        return planar if kind == "yolox" else builder.Div(planar, 255.0)

    synthetic = SyntheticModel(kind, tail)
    model, image = (
        prepend_nodes(synthetic.model, [1, HEIGHT, WIDTH, 3], convert, "uint8"),
        synthetic.create_bgr_image(),
    )
    assert_all_entry_points_match(
        save_model(model, tmp_path), image, synthetic.compute_expected(image)
    )


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
@pytest.mark.parametrize("maximum", [1, 255])
def test_known_mean_identifies_channel_order_and_scale(tmp_path, channels, maximum):
    step = 1 if channels == "rgb" else -1
    mean, std = (
        values[::step].reshape(3, 1, 1) * maximum for values in (IMAGENET_MEAN, IMAGENET_STD)
    )
    model = prepend_nodes(
        SyntheticModel("v8", "columns").model,
        STATIC_SHAPE,
        lambda builder, x: builder.Div(builder.Sub(x, mean), std),
    )
    input_spec = bw.describe(save_model(model, tmp_path)).input
    assert (input_spec.channels, input_spec.divisor, any(input_spec.mean)) == (
        channels,
        255 / maximum,
        False,
    )


@pytest.mark.parametrize(
    ("shape", "build_nodes"),
    [
        ([1, 3, HEIGHT + 64, WIDTH], lambda builder, x: builder.slice_axis(x, 32, 32 + HEIGHT, 2)),
        (STATIC_SHAPE, lambda builder, x: builder.Slice(x, [-1], [-999], [3], [-1])),
    ],
    ids=["crop", "flip"],
)
def test_crop_and_flip_are_rejected(tmp_path, shape, build_nodes):
    model = prepend_nodes(SyntheticModel("v8", "columns").model, shape, build_nodes)
    with pytest.raises(bw.Error, match="crops, flips or offsets"):
        bw.load(save_model(model, tmp_path))


@pytest.mark.parametrize("steps", ["reverse", "convert", "dynamic_resize", "static_resize"])
def test_openvino_pre_post_processor(tmp_path, steps):
    """Without a resize, OpenVINO folds the channel reversal into the first convolution."""
    synthetic = SyntheticModel("v8", "columns")
    processor = preprocess.PrePostProcessor(openvino.Core().read_model(synthetic.save(tmp_path)))
    tensor, pipeline = processor.input().tensor(), processor.input().preprocess()
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    if steps == "reverse":
        pipeline.reverse_channels()
    else:
        tensor.set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        tensor.set_color_format(preprocess.ColorFormat.BGR)
        pipeline.convert_element_type(openvino.Type.f32).convert_color(preprocess.ColorFormat.RGB)
    scales = (4, 2) if steps.endswith("resize") else (1, 1)
    if steps == "dynamic_resize":
        tensor.set_spatial_dynamic_shape()
    elif steps == "static_resize":
        tensor.set_spatial_static_shape(HEIGHT * 2, WIDTH * 4)
    if steps.endswith("resize"):
        pipeline.resize(preprocess.ResizeAlgorithm.RESIZE_LINEAR)
    pipeline.scale(255.0)
    openvino.save_model(processor.build(), path := tmp_path / "model.xml", False)

    image = synthetic.create_bgr_image()
    frame, expected = (
        enlarge_image(image, *scales),
        scale_boxes(synthetic.compute_expected(image), *scales),
    )
    for model in (path, bw.fuse(path, tmp_path / "fused.xml")):
        reference.assert_same_detections(bw.load(model)(frame), expected)
    decoder = bw.Decoder(path)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    reference.assert_same_detections(
        decoder(compiled(decoder.prepare(frame)), frame.shape[1::-1]), expected
    )


def test_openvino_yuv_input_is_rejected(tmp_path):
    model = openvino.Core().read_model(SyntheticModel("v8", "columns").save(tmp_path))
    processor = preprocess.PrePostProcessor(model)
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    processor.input().tensor().set_color_format(preprocess.ColorFormat.NV12_SINGLE_PLANE)
    processor.input().preprocess().convert_color(preprocess.ColorFormat.RGB)
    openvino.save_model(processor.build(), tmp_path / "model.xml", False)
    with pytest.raises(bw.Error, match="YUV planes"):
        bw.load(tmp_path / "model.xml")


def test_a_published_model_with_resize_and_channel_reversal(corpus):
    path = corpus / "wild/yolov9n_wholebody25_post.onnx"
    published = json.loads(path.with_suffix(".json").read_text())
    detector = bw.load(path, conf=published["conf"], iou=published["iou"])
    for name, entries in list(published["images"].items())[:2]:
        expected = [(entry["box"], entry["score"], entry["class_id"]) for entry in entries]
        actual = reference.to_rows(detector(cv2.imread(str(corpus / name))))
        assert reference.find_unmatched(actual, expected, 0.03, conf=published["conf"]) == []
