"""CPU configurations against a reference run, with runtime faults that are real or injected."""

import logging
import os
from pathlib import Path

import numpy as np
import pytest

import boxwright as bw
from boxwright.backends import openvino as openvino_engine
from boxwright.backends.onnxruntime_host import OnnxRuntimeSession
from boxwright.backends.openvino import OpenVinoSession
from boxwright.core.protocols import SerializedModel, SessionOptions
from boxwright.loading import verified_session
from boxwright.loading.output_comparison import FLOAT32_TOLERANCE, OutputComparator
from boxwright.runtime import cache, vendor_imports
from tests.support import reference, specs
from tests.support.models import SyntheticModel


@pytest.fixture(scope="module")
def model():
    return SyntheticModel("v8", "columns")


@pytest.fixture
def model_path(model, tmp_path, monkeypatch):
    """Each test has its own model cache, and shares the compiled kernels."""
    get_directory = cache.get_directory
    monkeypatch.setattr(
        cache,
        "get_directory",
        lambda *names: get_directory(*((tmp_path, *names) if names[0] == "models" else names)),
    )
    return model.save(tmp_path)


def inject_fault(monkeypatch, is_affected, engine_class=OpenVinoSession):
    """Corrupt the outputs of the requests for which `is_affected(engine, inputs, static_shape)`."""
    original_bind = engine_class.bind

    def bind(engine, inputs, static_shape):
        request = original_bind(engine, inputs, static_shape)
        if not is_affected(engine, inputs, static_shape):
            return request
        return lambda: {
            name: tensor * 1.5 if tensor.dtype.kind == "f" else tensor
            for name, tensor in request().items()
        }

    monkeypatch.setattr(engine_class, "bind", bind)


def record_reference_runs(monkeypatch):
    runs, original_bind = [], verified_session.ReferenceSession.bind
    monkeypatch.setattr(
        verified_session.ReferenceSession,
        "bind",
        lambda *arguments: runs.append(arguments) or original_bind(*arguments),
    )
    return runs


def assert_expected_detections(model, detector):
    images = [model.create_bgr_image((128, height), height) for height in (96, 64, 96, 32)]
    streamed = [result.detections for result in bw.stream(detector, iter(images), streams=2)]
    for image, detections in zip(images * 2, detector(images) + streamed, strict=True):
        reference.assert_same_detections(
            detections, model.compute_expected(image, image.shape[1::-1])
        )


FAULTS = {
    "streams": lambda engine, inputs, static_shape: "NUM_STREAMS" in engine._config,
    "dynamic_shape": lambda engine, inputs, static_shape: not static_shape,
    "static_shape": lambda engine, inputs, static_shape: static_shape,
    "rewrites": lambda engine, inputs, static_shape: inputs["images"].shape[-1] == 3,
    "all": lambda engine, inputs, static_shape: True,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_configuration_is_replaced(model, model_path, monkeypatch, caplog, fault):
    inject_fault(monkeypatch, FAULTS[fault])
    assert_expected_detections(model, bw.load(model_path))
    assert "differ from an unoptimized run" in caplog.text
    caplog.clear()
    assert_expected_detections(model, bw.load(model_path))
    assert "differ from" not in caplog.text


def test_faulty_onnxruntime_session_is_replaced(model, model_path, monkeypatch):
    inject_fault(monkeypatch, FAULTS["all"], OnnxRuntimeSession)
    assert_expected_detections(model, bw.load(model_path, engine="onnxruntime"))


def test_fault_in_a_later_inference_is_detected(model, model_path, monkeypatch):
    original_call, first_outputs = openvino_engine._OpenVinoBinding.__call__, {}
    monkeypatch.setattr(
        openvino_engine._OpenVinoBinding,
        "__call__",
        lambda request: (
            first_outputs.get(request) or first_outputs.setdefault(request, original_call(request))
        ),
    )
    assert_expected_detections(model, bw.load(model_path))


@pytest.mark.parametrize("export", ["fused", "split"])
def test_exported_model_is_verified(model, model_path, tmp_path, monkeypatch, export):
    if export == "fused":
        export_path = bw.fuse(model_path, tmp_path / "fused.onnx", target="openvino")
    else:
        bw.split(model_path, export_path := tmp_path / "split", target="hailo")
    inject_fault(monkeypatch, FAULTS["all"])
    image = model.create_bgr_image()
    reference.assert_same_detections(bw.load(export_path)(image), model.compute_expected(image))


def test_verdict_is_cached_per_runtime_version_and_cpu(model, model_path, monkeypatch, caplog):
    runs, image = record_reference_runs(monkeypatch), model.create_bgr_image()

    def count_reference_runs():
        runs.clear()
        bw.load(model_path)([image, image])
        return len(runs)

    assert [count_reference_runs(), count_reference_runs()] == [1, 0]
    monkeypatch.setattr(vendor_imports.import_openvino(), "__version__", "9999.1")
    assert [count_reference_runs(), count_reference_runs()] == [1, 0]
    monkeypatch.setattr(verified_session, "get_cpu_identity", lambda: "another CPU")
    assert [count_reference_runs(), count_reference_runs()] == [1, 0]
    assert "differ from" not in caplog.text


def test_corrupt_cache_entries_are_rebuilt(model, model_path, tmp_path):
    assert_expected_detections(model, bw.load(model_path))
    for path in tmp_path.glob("models/*/*.compiled/*"):
        os.truncate(path, 40)
    for _ in range(2):
        assert_expected_detections(model, bw.load(model_path))


def test_comparison_of_lists_ignores_row_order():
    spec, inputs = specs.create_row_spec(size=(128, 128)), {"images": np.zeros((1, 3, 128, 128))}
    rows = [([0, 0, 20, 20], 0.9, 0), ([50, 50, 90, 90], 0.9, 0)]

    def compare_rows(actual_rows):
        actual, expected = (
            {spec.head.tensor_names[0]: specs.create_row_tensor(items)}
            for items in (actual_rows, rows)
        )
        comparator = OutputComparator(spec)
        return comparator.compare_outputs(inputs, actual, expected, FLOAT32_TOLERANCE)

    assert compare_rows(rows[::-1])
    assert not compare_rows(rows[:1])
    assert not compare_rows([rows[0], ([50, 50, 90, 90], 0.6, 0)])
    assert not compare_rows([rows[0], ([50, 50, 70, 90], 0.9, 0)])


def test_int8_weights_are_correct_in_every_multi_stream_compilation(tmp_path):
    """OpenVINO 2026.5 corrupts these weights in about half of its two-stream compilations."""
    openvino = vendor_imports.import_openvino()
    from openvino import opset13

    generator, scale = np.random.default_rng(0), np.full((1, 1, 1, 1), 0.004, np.float32)
    tensor = parameter = opset13.parameter([1, 64, -1, -1], np.float32, name="images")
    expected = image = generator.random((1, 64, 8, 8), np.float32)
    for weights in generator.integers(-50, 50, (12, 64, 64, 1, 1)).astype(np.int8):
        dequantized = opset13.multiply(opset13.convert(weights, np.float32), scale)
        tensor = opset13.convolution(tensor, dequantized, [1, 1], [0, 0], [0, 0], [1, 1])
        expected = np.einsum("oi,nihw->nohw", (weights * scale)[..., 0, 0], expected)
    tensor.output(0).set_names({"output"})
    openvino.save_model(openvino.Model([tensor], [parameter]), tmp_path / "m.xml", False)
    network = SerializedModel(*(Path(tmp_path, name).read_bytes() for name in ("m.xml", "m.bin")))
    for _ in range(12):
        outputs = OpenVinoSession(network, SessionOptions(stream_count=2)).bind(
            {"images": image}, False
        )()
        np.testing.assert_allclose(outputs["output"], expected, atol=1e-3)


@pytest.mark.parametrize("model_name", ["wild/yolov8n_int8.tflite", "models/yolov8n-seg_deq.onnx"])
def test_mixed_image_sizes_match_single_images(corpus, tmp_path, caplog, model_name):
    path, openvino = corpus / model_name, vendor_imports.import_openvino()
    if path.suffix == ".tflite":
        converted = openvino_engine.get_core().read_model(path)
        openvino.save_model(converted, path := tmp_path / "model.xml", False)
    images = sorted((corpus / "coco50/images").iterdir())[:3]
    with caplog.at_level(logging.WARNING):
        results = list(bw.stream(bw.load(path), images, streams=2))
    assert "differ from" not in caplog.text
    for image, result in zip(images, results, strict=True):
        np.testing.assert_allclose(result.detections.xyxy, bw.load(path)(image).xyxy, atol=0.1)
