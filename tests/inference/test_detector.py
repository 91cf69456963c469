"""The Detector: input shapes, threads, backend fallback and the model cache."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import onnx
import openvino
import pytest

import boxwright as bw
from boxwright import demo
from boxwright.backends import registry
from tests.support import reference
from tests.support.models import SyntheticModel, run_onnx_model


@pytest.fixture(scope="module")
def model():
    return SyntheticModel("v8", "columns", size=(256, 256))


@pytest.fixture
def model_path(model, tmp_path):
    return model.save(tmp_path)


def test_demo_detects_all_marks():
    detections = bw.load(demo.MODEL)(demo.IMAGE)
    marks = json.loads(demo.IMAGE.with_suffix(".json").read_text())
    assert len(detections) == len(marks) == 9
    for mark in marks:
        assert (
            reference.compute_iou(mark["box"], detections[detections.labels == mark["label"]].xyxy)
            > 0.75
        )


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_input_follows_the_frame_shape(model, model_path, engine):
    detector = bw.load(model_path, engine=engine)
    exported = bw.load(model_path, engine=engine, shape="model")
    for size, input_size in [
        ((512, 288), (256, 160)),
        ((90, 256), (96, 256)),
        ((256, 20), (256, 32)),
    ]:
        image = model.create_bgr_image(size)
        reference.assert_same_detections(detector(image), model.compute_expected(image, input_size))
        reference.assert_same_detections(exported(image), model.compute_expected(image))


def test_input_size_override(model, model_path):
    image = model.create_bgr_image((384, 320))
    reference.assert_same_detections(
        bw.load(model_path, input_size=(384, 384))(image), model.compute_expected(image, (384, 320))
    )
    with pytest.raises(bw.Error, match="multiples of 32"):
        bw.load(model_path, input_size=(300, 300))


def test_mixed_sizes_compile_twice_until_one_recurs(model, model_path, monkeypatch):
    detector, input_shapes = bw.load(model_path, engine="openvino"), []

    def record_input_shape(method):
        def wrapper(*arguments):
            compiled = method(*arguments)
            shape = compiled.input().partial_shape
            if "SNIPPETS_MODE" not in arguments[-1]:  # Only verification's reference sets it.
                input_shapes.append(tuple(shape.to_shape()) if shape.is_static else None)
            return compiled

        return wrapper

    for name in ("compile_model", "import_model"):  # A cached compilation is imported.
        monkeypatch.setattr(openvino.Core, name, record_input_shape(getattr(openvino.Core, name)))
    detector([model.create_bgr_image((256, height)) for height in range(256, 0, -8)])
    assert input_shapes == [(1, 256, 256, 3), None]
    detector([model.create_bgr_image((256, 64))] * 100)
    assert input_shapes[2:] == [(1, 64, 256, 3)]


def test_concurrent_calls_are_isolated(model, model_path):
    detector = bw.load(model_path)
    images = [model.create_bgr_image((256, 128 + 64 * (seed % 2)), seed) for seed in range(6)]
    expected = [model.compute_expected(image, image.shape[1::-1]) for image in images]
    with ThreadPoolExecutor(6) as pool:
        for detections, expected_rows in zip(
            list(pool.map(detector, images * 10)), expected * 10, strict=True
        ):
            reference.assert_same_detections(detections, expected_rows)


@pytest.mark.parametrize("shape", ["frame", "model"])
def test_fixed_batch_accepts_any_frame_count(tmp_path, shape):
    model = SyntheticModel("yolox", "yolox_decoded", batch=2)
    detector = bw.load(model.save(tmp_path), shape=shape)
    images = [model.create_bgr_image(seed=seed) for seed in range(3)]
    for detections, image in zip(detector(images), images, strict=True):
        reference.assert_same_detections(detections, model.compute_expected(image))
    assert detector([]) == []


def test_callable_engine_with_saved_spec(model, model_path, tmp_path):
    bw.describe(model_path).save(tmp_path / "spec.json")
    detector = bw.load(
        tmp_path / "spec.json", engine=lambda tensor: run_onnx_model(model_path, tensor)
    )
    image = model.create_bgr_image((512, 288))
    reference.assert_same_detections(detector(image), model.compute_expected(image))


def test_auto_falls_back_when_a_backend_fails(model, model_path, monkeypatch):
    def fail_to_bind(*_):
        raise bw.Error("bind failed.")

    monkeypatch.setattr(
        registry.BACKENDS["openvino"],
        "create_session",
        lambda *_: SimpleNamespace(bind=fail_to_bind),
    )
    detector, image = bw.load(model_path), model.create_bgr_image()
    reference.assert_same_detections(detector(image), model.compute_expected(image))
    assert detector.engine == "onnxruntime"


def test_cache_is_keyed_by_content_and_rebuilds_corrupt_entries(model, tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path / "cache"))
    model_path, image = tmp_path / "m.onnx", model.create_bgr_image()
    copy = onnx.ModelProto.FromString(model.model.SerializeToString())
    onnx.save(copy, model_path, save_as_external_data=True, location="weights")
    bw.load(model_path)(image)
    entries = [entry for entry in (tmp_path / "cache/models").rglob("*") if entry.is_file()]
    assert len(entries) >= 3
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9])
    reference.assert_same_detections(bw.load(model_path)(image), model.compute_expected(image))
    with (tmp_path / "weights").open("r+b") as weights:
        weights.write(bytes(4 * 12 * 27))  # Zeroes the first convolution.
    assert len(bw.load(model_path)(image)) == 0


def test_hugging_face_model(model_path, monkeypatch):
    def download(repository, file, revision):
        if (repository, file, revision) != ("me/marks", "onnx/m.onnx", "v2"):
            raise OSError("404")
        return os.fspath(model_path)

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    assert bw.describe("hf:me/marks@v2/onnx/m.onnx").class_count == 3
    for name, message in [("hf:me/marks", "name a file"), ("hf:me/other/m.onnx", "Cannot fetch")]:
        with pytest.raises(bw.Error, match=message):
            bw.describe(name)


@pytest.mark.parametrize(
    "options",
    [
        {"conf": 25},
        {"iou": -1},
        {"max_det": 0},
        {"classes": "cat"},
        {"engine": "x"},
        {"shape": "x"},
        {"confidence": 1},
    ],
)
def test_invalid_options_are_rejected(model_path, options):
    with pytest.raises(bw.Error):
        bw.load(model_path, **options)
