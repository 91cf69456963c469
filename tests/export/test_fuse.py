"""Fused models on plain runtimes, compared with NumPy and OpenCV references."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import openvino
import pytest

import boxwright as bw
from boxwright import demo
from boxwright.fusion import postprocess, preprocess
from tests.support import reference
from tests.support.fused_graphs import (
    OUTPUT_NAMES,
    TARGETS,
    create_runner,
    parse_detections,
    stack_frames,
)
from tests.support.models import SyntheticModel, run_onnx_model

RUNTIMES = ["onnxruntime", "openvino"]
FRAME_SIZE, INPUT_SIZE = (384, 180), (128, 64)  # At a scale of 1/3, all resize kernels agree.


@pytest.fixture(scope="module")
def synthetic():
    return SyntheticModel("v8", "columns")


@pytest.fixture
def fuse_model(synthetic, tmp_path):
    def fuse_with_defaults(source=synthetic, name="fused.onnx", **options):
        return bw.fuse(
            source.save(tmp_path),
            tmp_path / name,
            **{"frame_size": FRAME_SIZE, "conf": 0.1, **options},
        )

    return fuse_with_defaults


def assert_expected_outputs(outputs, synthetic, image, input_size=INPUT_SIZE, index=0, **options):
    expected = synthetic.compute_expected(image, input_size, **{"conf": 0.1, **options})
    assert len(expected[0])
    reference.assert_same_detections(parse_detections(outputs, index), expected)
    assert outputs.get("exact", np.True_).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("v8", "columns"),
        ("v26", "top_k"),
        ("yolox", "yolox_raw"),
        ("v5", "five_axes"),
        ("darknet", "flat_rows"),
    ],
)
def test_each_head_matches_reference_on_each_target(fuse_model, kind, tail, target):
    synthetic = SyntheticModel(kind, tail, letterboxes=True)
    options = {"fit": "centre"} if kind == "darknet" else {}
    path = fuse_model(synthetic, target=target, **options)
    image = synthetic.create_bgr_image(FRAME_SIZE)
    onnx.checker.check_model(path, full_check=True)
    for runtime in RUNTIMES:
        outputs = create_runner(path, runtime)(frame=stack_frames(target, image))
        assert list(outputs) == OUTPUT_NAMES + ["exact"] * (target not in RUNTIMES)
        assert outputs["count"].dtype == outputs["class_ids"].dtype == np.int32
        assert_expected_outputs(outputs, synthetic, image)


@pytest.mark.parametrize("target", ["onnxruntime-gpu", "openvino-gpu", "tensorrt", "tensorrt-7"])
def test_gpu_graphs_are_static_and_fit_32_bits(fuse_model, target):
    model = onnx.shape_inference.infer_shapes(
        onnx.load(fuse_model(target=target)), strict_mode=True
    )
    graph = model.graph
    assert not {node.op_type for node in graph.node} & {
        "NonMaxSuppression",
        "NonZero",
        "Loop",
        "If",
        "Shape",
    }
    assert model.opset_import[0].version <= (13 if target == "tensorrt-7" else 17)
    tensors = {
        info.name: info.type.tensor_type
        for info in (*graph.input, *graph.value_info, *graph.output)
    }
    assert all(axis.dim_value for tensor in tensors.values() for axis in tensor.shape.dim)
    int64_arrays = [
        onnx.numpy_helper.to_array(tensor)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.INT64
    ]
    assert all(np.abs(values).max() < 2**31 for values in int64_arrays)
    uint8_names = [
        name for name, tensor in tensors.items() if tensor.elem_type == onnx.TensorProto.UINT8
    ]
    assert uint8_names == {"tensorrt": ["frame"], "tensorrt-7": []}.get(target, uint8_names)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt-7"])
@pytest.mark.parametrize("name", ["rgb", "bgra", "rgba", "grey", "nv12"])
def test_frame_formats_at_fractional_scale(fuse_model, synthetic, name, target):
    bgr = cv2.GaussianBlur(synthetic.create_bgr_image((202, 150)), (3, 3), 1)
    if name == "nv12":
        subsampled = bgr[::2, ::2].repeat(2, 0).repeat(2, 1)
        y, u, value = reference.convert_rgb_to_yuv(subsampled[..., ::-1], "bt709", "full")
        bgr, feeds = subsampled, {"y": y[..., None], "uv": np.dstack([u, value])[::2, ::2]}
    else:
        code = getattr(cv2, f"COLOR_BGR2{name.upper().replace('GREY', 'GRAY')}")
        feeds = {"frame": np.atleast_3d(cv2.cvtColor(bgr, code))}
        bgr = feeds["frame"].repeat(3, 2) if name == "grey" else bgr
    path = fuse_model(
        frame_format=name, frame_size=(202, 150), target=target, matrix="bt709", range="full"
    )
    outputs = create_runner(path, "openvino")(
        **{key: stack_frames(target, value) for key, value in feeds.items()}
    )
    expected = list(zip(*synthetic.compute_expected(bgr, conf=0.1), strict=True))
    assert len(expected) > 2
    for detections in (parse_detections(outputs), bw.load(path)(bgr)):
        assert not reference.find_unmatched(reference.to_rows(detections), expected, 0.02, conf=0.1)


@pytest.mark.parametrize("target", RUNTIMES)
@pytest.mark.parametrize(("ratio", "name"), [(2, "bgr"), (2, "rgba"), (3, "bgra")])
def test_frames_at_integer_scale(fuse_model, synthetic, ratio, name, target):
    size = (INPUT_SIZE[0] * ratio, INPUT_SIZE[1] * ratio)
    images = [np.roll(synthetic.create_bgr_image(size, seed), 1, (0, 1)) for seed in range(2)]
    code = {"bgr": None, "rgba": cv2.COLOR_BGR2RGBA, "bgra": cv2.COLOR_BGR2BGRA}[name]
    frames = np.stack([image if code is None else cv2.cvtColor(image, code) for image in images])
    path = fuse_model(frame_format=name, frame_size=size, target=target, batch="dynamic")
    outputs = create_runner(path, target)(frame=frames)
    for index, image in enumerate(images):
        reference.assert_same_detections(
            parse_detections(outputs, index),
            synthetic.compute_expected(image, INPUT_SIZE, conf=0.1),
        )


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_dynamic_batch_sizes(fuse_model, synthetic, target, runtime):
    run_model = create_runner(fuse_model(batch="dynamic", target=target, conf=0.2), runtime)
    images = [synthetic.create_bgr_image(FRAME_SIZE, seed) for seed in range(5)]
    images[1] = np.full_like(images[1], 114)
    for batch in (1, 2, 5):
        outputs = run_model(frame=np.stack(images[:batch]))
        for index in range(batch):
            reference.assert_same_detections(
                parse_detections(outputs, index),
                synthetic.compute_expected(images[index], INPUT_SIZE, conf=0.2),
            )
    assert outputs["count"][1] == 0 < outputs["count"][0]


@pytest.mark.parametrize("target", ["openvino", "tensorrt-7"])
def test_fixed_batch_size(fuse_model, synthetic, target):
    path, images = (
        fuse_model(batch=3, target=target),
        [synthetic.create_bgr_image(FRAME_SIZE, seed) for seed in range(4)],
    )
    assert_expected_outputs(
        create_runner(path)(frame=stack_frames(target, *images[:3])), synthetic, images[2], index=2
    )
    reference.assert_same_detections(
        bw.load(path)(images)[3], synthetic.compute_expected(images[3], INPUT_SIZE, conf=0.1)
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("kind", "tail"), [("v26", "top_k"), ("yolox", "yolox_raw"), ("v5", "five_axes")]
)
def test_dynamic_frame_size(fuse_model, kind, tail, runtime):
    synthetic = SyntheticModel(kind, tail)
    run_model = create_runner(
        fuse_model(synthetic, frame_size=None, batch="dynamic", target=runtime), runtime
    )
    for size, input_size in [(FRAME_SIZE, INPUT_SIZE), ((57, 96), (64, 96)), ((128, 9), (128, 32))]:
        image = synthetic.create_bgr_image(size)
        outputs = run_model(frame=np.stack([image * 0, image]))
        reference.assert_same_detections(
            parse_detections(outputs, 1), synthetic.compute_expected(image, input_size, conf=0.1)
        )


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("options", [{"agnostic": True}, {"multi_label": True}, {"max_det": 2}])
def test_selection_options(fuse_model, synthetic, target, options):
    image = synthetic.create_bgr_image(FRAME_SIZE)
    outputs = create_runner(fuse_model(target=target, conf=0.03, **options))(frame=image[None])
    assert_expected_outputs(outputs, synthetic, image, conf=0.03, **options)


@pytest.mark.parametrize("target", ["openvino", "openvino-gpu"])
def test_thresholds_as_inputs(fuse_model, synthetic, target):
    path, image = (
        fuse_model(target=target, threshold_inputs=True),
        synthetic.create_bgr_image(FRAME_SIZE),
    )
    for conf, iou in [(0.02, 0.9), (0.15, 0.0)]:
        outputs = create_runner(path, "openvino")(
            frame=image[None], conf=np.float32([conf]), iou=np.float32([iou])
        )
        assert_expected_outputs(outputs, synthetic, image, conf=conf, iou=iou)
        reference.assert_same_detections(
            bw.load(path, conf=conf, iou=iou)(image),
            synthetic.compute_expected(image, INPUT_SIZE, conf=conf, iou=iou),
        )


def test_without_preprocessing_or_nms(fuse_model, synthetic):
    image, full_image = synthetic.create_bgr_image(FRAME_SIZE), synthetic.create_bgr_image()
    no_preprocess_path = fuse_model(preprocess=False, frame_size=None, target="tensorrt")
    assert_expected_outputs(
        create_runner(no_preprocess_path)(images=synthetic.create_reference_input(full_image)[0]),
        synthetic,
        full_image,
        synthetic.size,
    )
    reference.assert_same_detections(
        bw.load(no_preprocess_path)(image), synthetic.compute_expected(image, conf=0.1)
    )
    assert_expected_outputs(
        create_runner(fuse_model(preprocess=False))(
            images=synthetic.create_reference_input(image, INPUT_SIZE)[0]
        ),
        synthetic,
        image,
    )

    no_nms_path = fuse_model(nms="none", target="tensorrt")
    detections = parse_detections(create_runner(no_nms_path)(frame=image[None]))
    detections.xyxy = detections.xyxy.clip(0, FRAME_SIZE * 2)
    reference.assert_same_detections(
        detections, synthetic.compute_expected(image, INPUT_SIZE, conf=0.1, iou=None)
    )
    reference.assert_same_detections(
        bw.load(no_nms_path)(image), synthetic.compute_expected(image, INPUT_SIZE, conf=0.1)
    )


def test_efficient_nms_plugin_attributes(fuse_model):
    graph = onnx.load(fuse_model(target="tensorrt", nms="plugin", iou=0.6, max_det=50)).graph
    (node,) = (node for node in graph.node if "NMS" in node.op_type)
    attributes = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    assert (node.op_type, len(node.input), len(node.output)) == ("EfficientNMS_TRT", 2, 4)
    expected = {
        "iou_threshold": 0.6,
        "score_threshold": 0.1,
        "max_output_boxes": 50,
        "box_coding": 0,
        "background_class": -1,
    }
    assert {key: attributes[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": "openvino-gpu", "frame_format": "rgb"},
        {"frame_size": None, "threshold_inputs": True},
    ],
)
def test_openvino_ir_input_and_output(fuse_model, synthetic, tmp_path, options):
    image, source = synthetic.create_bgr_image(FRAME_SIZE), tmp_path / "source.xml"
    openvino.save_model(openvino.Core().read_model(synthetic.save(tmp_path)), source, False)
    options = {
        "frame_size": FRAME_SIZE,
        "conf": 0.1,
        "labels": ["a & b", "<\u00e9>", '"'],
        **options,
    }
    for path in (
        fuse_model(name="from_onnx.xml", **options),
        bw.fuse(source, tmp_path / "f.xml", **options),
    ):
        detector = bw.load(path)
        reference.assert_same_detections(
            detector(image), synthetic.compute_expected(image, INPUT_SIZE, conf=0.1)
        )
        assert list(detector.labels) == options["labels"]
    with pytest.raises(bw.Error, match="give the ONNX"):
        bw.fuse(source, tmp_path / "f.onnx")


def test_spec_without_cut(synthetic, tmp_path):
    spec, image = (
        replace(bw.describe(synthetic.save(tmp_path)), cut=None),
        synthetic.create_bgr_image(FRAME_SIZE),
    )
    path = bw.fuse(
        synthetic.save(tmp_path),
        tmp_path / "f.onnx",
        spec=spec,
        frame_size=FRAME_SIZE,
        conf=0.1,
        target="tensorrt",
    )
    assert_expected_outputs(
        create_runner(path)(frame=image[None]), synthetic, image, synthetic.size
    )


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (postprocess, "map_to_frame", lambda value, padding, scale, extent: value * scale),
        (
            preprocess,
            "_pad_image",
            lambda *args, pad=preprocess._pad_image: pad(*args).take([2, 1, 0], 1),
        ),
    ],
)
def test_verification_failure_writes_nothing(
    fuse_model, tmp_path, monkeypatch, module, name, fault
):
    (tmp_path / "fused.onnx").write_bytes(b"earlier")
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(bw.Error, match="nothing was written"):
        fuse_model()
    assert (tmp_path / "fused.onnx").read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "model.onnx"}, "overwritten"),
        ({"name": "a.tflite"}, "extension"),
        ({"name": "a.xml", "target": "tensorrt"}, "cannot read"),
        ({"target": "tensorrt", "frame_size": None}, "--frame-size"),
        ({"target": "tensorrt", "candidates": 5000}, "3,839"),
        ({"target": "tensorrt-7", "batch": "dynamic"}, "fixed --batch"),
        ({"nms": "plugin"}, "tensorrt target"),
        ({"frame_format": "yuyv"}, "one of"),
        ({"check": "absent.jpg"}, "does not exist"),
    ],
)
def test_invalid_options_are_rejected(fuse_model, options, message):
    with pytest.raises(bw.Error, match=message):
        fuse_model(**options)


def test_load_rejects_options_that_the_graph_cannot_apply(fuse_model, synthetic):
    path = fuse_model(target="tensorrt", conf=0.01, candidates=16)
    for options, message in [
        ({"conf": 0.001}, "built in"),
        ({"iou": 0.7}, "built in"),
        ({}, "16 candidates"),
    ]:
        with pytest.raises(bw.Error, match=message):
            bw.load(path, **options)(synthetic.create_bgr_image(FRAME_SIZE))
    with pytest.raises(bw.Error, match="fused for 384x180"):
        bw.load(path)(synthetic.create_bgr_image())
    with pytest.raises(bw.Error, match="fused already"):
        bw.fuse(path, path.with_name("again.onnx"))


def test_stored_version_1_model_loads(synthetic):
    detector, image = (
        bw.load(Path(__file__).parents[1] / "stored/fused_v1.onnx"),
        synthetic.create_bgr_image(FRAME_SIZE),
    )
    reference.assert_same_detections(
        detector(image), synthetic.compute_expected(image, INPUT_SIZE, conf=0.1)
    )


@pytest.mark.parametrize("target", TARGETS)
def test_demo_model_matches_decoder(tmp_path, target):
    path = bw.fuse(
        demo.MODEL, tmp_path / "f.onnx", frame_size=(960, 540), target=target, check=demo.IMAGE
    )
    frame = stack_frames(target, cv2.imread(str(demo.IMAGE)))
    decoder = bw.Decoder(demo.MODEL)
    expected = reference.to_rows(
        decoder(run_onnx_model(demo.MODEL, decoder.prepare(demo.IMAGE)), (960, 540))
    )
    for runtime in RUNTIMES:
        detections = reference.to_rows(parse_detections(create_runner(path, runtime)(frame=frame)))
        assert len(detections) == 9 and not reference.find_unmatched(detections, expected, 0.03)
