"""Prior and heatmap heads, through recognition, detection, fusion, splitting and Decoder."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

import boxwright as bw
from boxwright.analysis.families import prior_tables
from boxwright.reporting.explanation import explain_spec
from tests.support import prior_models, wild
from tests.support.models import run_onnx_model, strip_names
from tests.support.prior_models import (
    SLIM_SIDES,
    HeatmapModel,
    PriorModel,
    assert_matches_expected,
    create_image,
    list_squares,
)

CONF = 0.3
CAFFE, SIGNED = ("bgr", 1, (104, 117, 123)), ("rgb", 1 / 127.5, 127.5)
ULTRAFACE_RECIPE = ("rgb", 1 / 128, 127)
SSD_STRIDES = (16, 32, 64, 128, 256, 512)
RETINAFACE = PriorModel(
    "RetinaFace",
    (136, 100),
    (8, 16, 32),
    lambda _: list_squares((16, 32), (64, 128), (256, 512)),
    CAFFE,
    keypoint_count=5,
)
ULTRAFACE = PriorModel(
    "UltraFace",
    (160, 120),
    (8, 16, 32, 64),
    lambda _: list_squares(*SLIM_SIDES),
    ULTRAFACE_RECIPE,
    spans_input=True,
)
BLAZEFACE = PriorModel(
    "BlazeFace",
    (128, 128),
    (8, 16),
    lambda _: list_squares([1] * 2, [1] * 6),
    SIGNED,
    "sigmoid",
    score_columns=1,
    keypoint_count=6,
    maps="keypoints_with_box",
    variances=None,
    is_nhwc=True,
    tail="logits",
)
TENSORFLOW_SSD = PriorModel(
    "SSD (TensorFlow)",
    (300, 300),
    SSD_STRIDES,
    partial(prior_models.list_mobilenet_shapes, is_tensorflow=True),
    SIGNED,
    "sigmoid_background",
    score_columns=4,
    spans_input=True,
    y_first=True,
    is_nhwc=True,
)
CAFFE_SSD = PriorModel(
    "SSD (Caffe)",
    (300, 300),
    SSD_STRIDES,
    partial(prior_models.list_mobilenet_shapes, is_tensorflow=False),
    ("bgr", *SIGNED[1:]),
    score_columns=5,
    spans_input=True,
)
EFFICIENTDET = PriorModel(
    "EfficientDet-Lite",
    (160, 160),
    (8, 16, 32, 64, 128),
    prior_models.list_efficientdet_shapes,
    ULTRAFACE_RECIPE,
    "sigmoid",
    score_columns=8,
    variances=(1, 1),
    spans_input=True,
    y_first=True,
    is_separable=True,
)
FACEBOXES = PriorModel(
    "FaceBoxes", (200, 136), (32, 64, 128), prior_models.list_faceboxes_shapes, CAFFE
)
YUNET = replace(
    ULTRAFACE,
    family="YuNet (first)",
    recipe=("bgr", 1, 0),
    keypoint_count=5,
    maps="packed",
    spans_input=False,
)
INSIGHTFACE = replace(
    RETINAFACE,
    family="RetinaFace (InsightFace)",
    list_shapes=prior_models.list_insightface_shapes,
    recipe=("rgb", 1, 0),
    maps="classes_first",
    variances=(1, 1),
    tail="maps",
)
CENTERNET, CENTERFACE = HeatmapModel("CenterNet", (96, 64), 3), HeatmapModel("CenterFace", (96, 64))
# Between them, these have every property of a Level, a Head and Keypoints.
DISTINCT_MODELS = [ULTRAFACE, TENSORFLOW_SSD, FACEBOXES, YUNET, INSIGHTFACE, CENTERNET, CENTERFACE]
OTHER_MODELS = [
    RETINAFACE,
    replace(RETINAFACE, tail="logits"),
    replace(RETINAFACE, tail="maps"),
    replace(ULTRAFACE, score_columns=4, tail="logits"),
    BLAZEFACE,
    replace(BLAZEFACE, family="BlazeFace (back)", size=(256, 256), strides=(16, 32)),
    replace(BLAZEFACE, family="BlazePalm", keypoint_count=7, recipe=("rgb", 1 / 255, 0)),
    replace(TENSORFLOW_SSD, size=(400, 272), is_nhwc=False, score_columns=6, tail="logits"),
    CAFFE_SSD,
    replace(CAFFE_SSD, tail="logits"),
    EFFICIENTDET,
    replace(CENTERNET, class_count=2, tail="logits"),
    replace(CENTERNET, class_count=1, tail="maxima"),
]


def parametrize_models(models):
    ids = [f"{model.family}-{model.tail}" for model in models]
    return pytest.mark.parametrize("model", models, ids=ids)


@parametrize_models(DISTINCT_MODELS + OTHER_MODELS)
def test_head_is_recognized_without_names(model, tmp_path):
    path, image = model.save(tmp_path / "model.onnx"), create_image(model.size)
    onnx.save(strip_names(onnx.load(path)), path)
    expected, decoder = model.compute_expected(image, CONF), bw.Decoder(path, conf=CONF)
    assert decoder.spec.family == model.family
    assert decoder.spec.origins.get("anchors", "assumed") == "assumed"
    assert bw.Spec.from_dict(decoder.spec.to_dict()) == decoder.spec
    outputs = run_onnx_model(path, decoder.prepare(image))
    assert_matches_expected(decoder(outputs, model.size), expected)
    assert_matches_expected(bw.load(path, conf=CONF, engine="onnxruntime")(image), expected)


@parametrize_models(DISTINCT_MODELS)
def test_fused_and_split_models_match_reference(model, tmp_path):
    path, image = model.save(tmp_path / "model.onnx"), create_image(model.size)
    expected = model.compute_expected(image, CONF)
    for options in ({}, {"target": "tensorrt", "frame_size": model.size}):
        fused = bw.fuse(path, tmp_path / "fused.onnx", conf=CONF, **options)
        assert_matches_expected(bw.load(fused, engine="onnxruntime")(image), expected)
    directory = bw.split(path, tmp_path / "split", target="hailo")
    for uses_tail in (False, True):
        decoder = bw.Decoder(directory, conf=CONF, tail=uses_tail)
        outputs = run_onnx_model(directory / "body.onnx", decoder.prepare(image))
        assert_matches_expected(decoder(outputs, model.size), expected)


@pytest.mark.parametrize(
    "model",
    [
        replace(YUNET, size=(72, 72)),
        replace(FACEBOXES, size=(136, 32)),
        replace(CENTERNET, size=(48, 32)),
        replace(CENTERFACE, size=(64, 40)),
    ],
    ids=lambda model: model.family,
)
def test_cuda_kernels_match_reference(model, device, tmp_path):
    path, image = model.save(tmp_path / "model.onnx"), create_image(model.size)
    decoder = bw.Decoder(path, conf=0.15)
    outputs = [device.put(values) for values in run_onnx_model(path, decoder.prepare(image))]
    assert_matches_expected(decoder(outputs, model.size), model.compute_expected(image, 0.15))


def test_peaks_of_the_best_class_only(tmp_path):
    path, image = CENTERNET.save(tmp_path / "model.onnx"), create_image(CENTERNET.size)
    expected = CENTERNET.compute_expected(image, 0.1, multi_label=False)
    fused = bw.fuse(path, tmp_path / "fused.onnx", conf=0.1, multi_label=False)
    for detector in (bw.load(path, conf=0.1, multi_label=False), bw.load(fused)):
        assert_matches_expected(detector(image), expected)


def test_list_in_cells_is_replaced_by_the_cut(tmp_path):
    model, image = replace(CENTERNET, tail="list"), create_image(CENTERNET.size)
    detector = bw.load(model.save(tmp_path / "model.onnx"), conf=CONF)
    assert detector.spec.origins["coding"] == "probed"
    assert_matches_expected(detector(image), model.compute_expected(image, CONF))


def test_input_size_need_not_be_a_multiple_of_the_strides(tmp_path):
    path, image = ULTRAFACE.save(tmp_path / "model.onnx"), create_image((200, 148))
    detections = bw.load(path, conf=CONF, input_size=(200, 148))(image)
    assert_matches_expected(detections, ULTRAFACE.compute_expected(image, CONF, (200, 148)))


def test_dummy_input_runs_at_the_frame_size(tmp_path):
    model = replace(CENTERFACE, size=(32, 32))
    path = model.save(tmp_path / "model.onnx")
    detector, fused = bw.load(path, conf=CONF), bw.load(bw.fuse(path, tmp_path / "fused.onnx"))
    for frame_size, input_size in (((90, 40), (96, 64)), ((2560, 100), (1280, 64))):
        image = create_image(frame_size)
        expected = model.compute_expected(image, CONF, input_size)
        assert_matches_expected(detector(image), expected)
        # A graph's resize does not round to integers.
        np.testing.assert_allclose(fused(image).xyxy[0], expected[0][0], atol=0.2)
    directory = bw.split(path, tmp_path / "split", target="rknn", input_size=(96, 64))
    decoder, image = bw.Decoder(directory, conf=CONF), create_image((90, 40))
    outputs = run_onnx_model(directory / "body.onnx", decoder.prepare(image))
    assert_matches_expected(
        decoder(outputs, (90, 40)), model.compute_expected(image, CONF, (96, 64))
    )


@pytest.mark.parametrize(
    "model",
    [
        replace(RETINAFACE, list_shapes=lambda _: list_squares(*[(8, 16, 24, 32)] * 3)),
        replace(EFFICIENTDET, is_separable=False),  # RetinaNet orders its priors differently.
        replace(ULTRAFACE, scoring="sigmoid"),
        replace(ULTRAFACE, scoring="sigmoid", tail="logits"),
    ],
)
def test_head_without_a_table_is_refused(model, tmp_path):
    with pytest.raises(bw.Error, match=r"boxwright doctor .* PHOTOS -o spec\.json"):
        bw.describe(model.save(tmp_path / "model.onnx"))


def test_tables_can_be_withheld(tmp_path, monkeypatch):
    monkeypatch.setattr(prior_tables, "PUBLISHED_PRIORS", ())
    with pytest.raises(bw.Error, match="boxwright doctor"):
        bw.describe(replace(ULTRAFACE, size=(168, 120)).save(tmp_path / "model.onnx"))


def test_unexpected_offsets_are_refused(tmp_path):
    model = replace(CENTERNET, offset_bias=2.0)
    path = model.save(tmp_path / "model.onnx")
    with pytest.raises(bw.Error, match="--box-tensors"):
        bw.describe(path)
    assert bw.describe(path, box_tensors=[model.map_names[2]]).family == "CenterNet"


def test_inconsistent_properties_are_rejected(tmp_path):
    spec = bw.describe(FACEBOXES.save(tmp_path / "model.onnx"))
    with pytest.raises(bw.Error, match="centres"):
        replace(spec, coding="offset_exp")
    with pytest.raises(bw.Error, match="21, its boxes_per_cell"):
        replace(spec.levels[0], centres=((0, 0),))
    with pytest.raises(bw.Error, match="grid_padding"):
        replace(spec.levels[0], grid_padding=-1)
    with pytest.raises(bw.Error, match="peaks_only"):
        replace(spec, cut=replace(spec.cut, peaks_only=True))
    with pytest.raises(bw.Error, match="y_first"):
        replace(spec, cut=replace(spec.cut, y_first=True, box_form="corners"))


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (FACEBOXES, "32x32 at offset (0.25, 0)"),
        (TENSORFLOW_SSD, "ty, tx, th, tw"),
        (CENTERNET, "3x3 cells"),
        (CENTERFACE, "box width + box left"),
    ],
)
def test_inspect_explains_the_head(model, text, tmp_path):
    sections = explain_spec(bw.describe(model.save(tmp_path / "model.onnx")))
    assert any(text in line for section in sections for line in section.lines)


@pytest.mark.parametrize(
    "name",
    [
        "ultraface_slim_raw.onnx",
        "retinaface_mnet025.onnx",
        "blazeface_front_128.onnx",
        "centerface.onnx",
        "mediapipe_palm_lite.tflite",
    ],
)
def test_published_model_needs_no_hints(corpus, name):
    assert wild.compute_f1(corpus, name) >= 0.9
