"""Each kind of head, inferred from the file alone, against a NumPy reference decoder."""

import numpy as np
import onnx
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.entry_points import assert_load_and_decoder_match
from tests.support.models import (
    CUSTOM_ANCHORS,
    OnnxBuilder,
    SyntheticModel,
    run_onnx_model,
    strip_names,
)

HEADS = [
    ("v8", "columns"),
    ("v8", "top_k"),
    ("v8", "maps_only"),
    ("v8", "activated_maps"),
    ("v26", "columns"),
    ("v26", "top_k"),
    ("yolox", "yolox_raw"),
    ("yolox", "yolox_decoded"),
    ("yolox", "activated_maps"),
    *[
        (kind, tail)
        for kind in ("v5", "darknet")
        for tail in ("decoded_rows", "five_axes", "flat_rows", "maps_only")
    ],
]


@pytest.mark.parametrize("class_count", [1, 2, 4, 9])
@pytest.mark.parametrize(("kind", "tail"), HEADS)
def test_head_is_inferred_without_tensor_names(tmp_path, kind, tail, class_count):
    synthetic = SyntheticModel(kind, tail, class_count)
    synthetic.model = strip_names(synthetic.model)
    assert assert_load_and_decoder_match(synthetic, tmp_path).class_count == class_count


@pytest.mark.parametrize("tail", ["columns", "maps_only", "activated_maps"])
def test_64_classes_are_distinguished_from_distance_bins(tmp_path, tail):
    assert_load_and_decoder_match(SyntheticModel("v8", tail, 64), tmp_path, conf=0.1)


def test_output_with_equal_row_and_column_counts(tmp_path):
    synthetic = SyntheticModel("v8", "columns", 80, (64, 64))
    assert assert_load_and_decoder_match(synthetic, tmp_path, conf=0.05).output_tensors[
        0
    ].shape == (
        1,
        84,
        84,
    )


def test_feature_map_with_equal_channels_height_and_width(tmp_path):
    assert_load_and_decoder_match(SyntheticModel("v8", "maps_only", 80, (640, 640)), tmp_path)


@pytest.mark.parametrize("size", [(640, 352), (352, 640)])
@pytest.mark.parametrize(("kind", "tail"), [("yolox", "yolox_raw"), ("v5", "flat_rows")])
def test_non_square_input(tmp_path, kind, tail, size):
    assert_load_and_decoder_match(SyntheticModel(kind, tail, size=size), tmp_path, conf=0.5)


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (8, 16, 32, 64), (16, 32), (32, 16, 8)])
@pytest.mark.parametrize(("kind", "tail"), [("v8", "columns"), ("v5", "decoded_rows")])
def test_strides_and_anchors_are_probed(tmp_path, kind, tail, strides):
    synthetic = SyntheticModel(
        kind, tail, 3, (192, 128), strides, CUSTOM_ANCHORS if kind == "v5" else None
    )
    spec = assert_load_and_decoder_match(synthetic, tmp_path, conf=0.01)
    assert tuple(level.stride for level in spec.levels) == strides
    assert spec.origins.get("anchors") == ("probed" if kind == "v5" else None)


def test_a_folded_input_scale_is_read_from_the_weights(tmp_path):
    for raw_pixels, divisor in [(False, 255), (True, 1)]:
        assert (
            assert_load_and_decoder_match(
                SyntheticModel("v8", "columns", raw_pixels=raw_pixels), tmp_path
            ).input.divisor
            == divisor
        )


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_embedded_nms_settings_are_preserved(tmp_path, engine):
    synthetic = SyntheticModel("v8", "nms", batch=2)
    path, images = (
        synthetic.save(tmp_path),
        [synthetic.create_bgr_image(seed=seed) for seed in (0, 1)],
    )
    outputs = run_onnx_model(
        path, np.vstack([synthetic.create_reference_input(image)[0] for image in images])
    )
    decoded = bw.Decoder(path)(outputs, [synthetic.size] * 2)
    for image, *results in zip(images, decoded, bw.load(path, engine=engine)(images), strict=True):
        for detections in results:
            expected = synthetic.compute_expected(image, conf=0.3, iou=0.6, multi_label=True)
            reference.assert_same_detections(detections, expected)


def test_float16_and_external_data(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    synthetic, path = SyntheticModel("v8", "columns"), tmp_path / "half.onnx"
    onnx.save(
        convert_float_to_float16(synthetic.model), path, save_as_external_data=True, location="w"
    )
    image = synthetic.create_bgr_image()
    detections = reference.to_rows(bw.load(path)(image))
    assert len(detections) > 3
    assert not reference.find_unmatched(
        detections, list(zip(*synthetic.compute_expected(image), strict=True)), 0.02
    )
    (tmp_path / "w").unlink()
    with pytest.raises(bw.Error, match="stores its weights in w"):
        bw.load(path)


@pytest.mark.parametrize(
    ("kind", "tail"), [("v26", "top_k"), ("yolox", "yolox_raw"), ("v5", "five_axes")]
)
def test_openvino_ir(tmp_path, kind, tail):
    import openvino

    synthetic, path = SyntheticModel(kind, tail), tmp_path / "ir" / "model.xml"
    openvino.save_model(openvino.Core().read_model(synthetic.save(tmp_path)), path, False)
    (path.parent / "metadata.yaml").write_text("names:\n  0: no\n  1: tea cup\n  2: '3'\n")
    detector, image = bw.load(path.parent), synthetic.create_bgr_image((128, 60))
    reference.assert_same_detections(detector(image), synthetic.compute_expected(image, (128, 64)))
    assert detector.labels == ("no", "tea cup", "3")


def test_non_detector_files_are_rejected(tmp_path):
    builder = OnnxBuilder()
    scores = builder.Softmax(
        builder.Flatten(builder.GlobalAveragePool(builder.Conv("images", np.ones((10, 3, 3, 3)))))
    )
    serialized = SyntheticModel("v8", "columns").model.SerializeToString()
    contents = {
        "classifier.onnx": (
            builder.build_onnx_model([1, 3, 64, 64], [scores]).SerializeToString(),
            "not those of",
        ),
        "short.onnx": (serialized[: len(serialized) // 2], "cut short"),
        "empty.onnx": (b"", "not an ONNX model"),
        "best.pt": (b"PK", "Export it"),
        "no_weights.xml": (b"<net/>", "no_weights.bin"),
    }
    for name, (content, message) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(bw.Error, match=message):
            bw.load(tmp_path / name)
    with pytest.raises(bw.Error, match="does not exist"):
        bw.load(tmp_path / "absent.onnx")
