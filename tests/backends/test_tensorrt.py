"""The TensorRT backend: its cache, its CUDA graph, and engine files."""

import json
import os

import pytest

import boxwright as bw
from boxwright.backends.tensorrt_builder import build_plan, load_tensorrt
from boxwright.core.protocols import SerializedModel
from boxwright.streaming.timeline import Timeline
from tests.support import reference
from tests.support.fakes import tensorrt as fake_tensorrt
from tests.support.gpu import REAL_GPU
from tests.support.models import SyntheticModel

requires_fake_driver = pytest.mark.skipif(REAL_GPU, reason="needs the fake driver")
CONF = 0.05


@pytest.fixture
def model(tmp_path):
    """With metadata of its own, so that no other test has cached its engines."""
    model = SyntheticModel("v8", "columns", size=(32, 32), strides=(4, 8))
    model.model.doc_string = os.fspath(tmp_path)
    return model


def write_engine(path, onnx_model, device, metadata=None, shapes=(None, None)):
    """As another tool would write it: the whole model, under an optional header."""
    min_shapes, max_shapes = ({"images": shape} if shape else {} for shape in shapes)
    with device.gpu:
        network = SerializedModel(onnx_model.SerializeToString())
        plan = build_plan(load_tensorrt(), network, max_shapes, min_shapes)
    header = json.dumps(metadata).encode()
    path.write_bytes((len(header).to_bytes(4, "little") + header if metadata else b"") + plan)
    return path


def create_metadata(**changes):
    names = {"0": "ant", "1": "bee", "2": "fly"}
    metadata = {"task": "detect", "stride": 8, "batch": 1, "imgsz": [32, 32], "names": names}
    return metadata | {"args": {"nms": False, "dynamic": False}} | changes


@requires_fake_driver
def test_engines_are_cached_by_shape_and_precision(tensorrt, model, tmp_path):
    path, wide = model.save(tmp_path), model.create_bgr_image((64, 32))
    for precision, image, build_count in [
        ("float32", wide, 1),
        ("float32", wide, 1),
        ("float32", model.create_bgr_image(), 2),
        ("float16", wide, 3),
        ("native", wide, 4),
    ]:
        detector = bw.load(path, device="tensorrt", precision=precision)
        detector(image)
        assert (detector.engine, len(tensorrt.builds)) == ("tensorrt", build_count)
    assert [config.flags for config in tensorrt.builds] == [set(), set(), set(), {"TF32"}]
    tensorrt.__version__ = "11.1.0"
    fake_tensorrt.clear_caches()
    bw.load(path, device="tensorrt")(wide)
    assert len(tensorrt.builds) == 5


@requires_fake_driver
def test_rare_shapes_share_one_engine(tensorrt, model, tmp_path):
    detector = bw.load(model.save(tmp_path), device="tensorrt")
    detector(
        [model.create_bgr_image(size) for size in [(32, 32), (32, 8), (32, 16), (24, 32), (8, 32)]]
    )
    assert len(tensorrt.builds) == 2


@requires_fake_driver
def test_a_frame_takes_one_launch_and_one_wait(tensorrt, device, model, tmp_path):
    detector = bw.load(model.save(tmp_path), device="tensorrt")
    frame = bw.Frame(device.put(model.create_bgr_image()), stream=77)
    for _ in range(4):
        device.driver.calls.clear()
        detector(frame)
    names = [name for name, *_ in device.driver.calls]
    work = [name for name in names if any(w in name for w in ("Launch", "Sync", "cpy", "enqueue"))]
    assert work == ["cuGraphLaunch", "cuStreamSynchronize"]
    assert names.index("cuStreamWaitEvent") < names.index("cuGraphLaunch")
    assert 77 in [call[2] for call in device.driver.calls if call[0] == "cuEventRecord"]


def test_a_profile_times_each_stage_on_the_gpu(tensorrt, model, tmp_path):
    detector, timeline = bw.load(model.save(tmp_path), device="tensorrt"), Timeline()
    for _ in range(4):
        detector.detect_frames([bw.Frame(model.create_bgr_image())], timeline)
    prepare, infer, finish = timeline.spans[-3:]
    assert prepare.start < infer.start < infer.end <= finish.start < finish.end


def test_a_fused_engine_carries_its_spec(tensorrt, device, model, tmp_path):
    source, image = model.save(tmp_path), model.create_bgr_image((64, 32))
    options = {"frame_size": (64, 32), "conf": CONF, "labels": ["ant", "bee", "fly"]}
    detector = bw.load(bw.fuse(source, tmp_path / "fused.engine", **options))
    assert (detector.device, detector.labels) == ("tensorrt", ("ant", "bee", "fly"))
    for _ in range(4):
        actual = detector(device.put(image))
        reference.assert_same_detections(
            actual, model.compute_expected(image, (32, 16), conf=CONF), 0.2, 0.01
        )
    with pytest.raises(bw.Error, match="cannot read a TensorRT engine on the device cpu"):
        bw.load(tmp_path / "fused.engine", device="cpu")
    with pytest.raises(bw.Error, match="built in"):
        bw.load(tmp_path / "fused.engine", iou=0.9)


@pytest.mark.parametrize("tail", ["columns", "top_k"])
def test_an_ultralytics_engine(tensorrt, device, tmp_path, tail):
    model = SyntheticModel("v26", tail, size=(32, 32), strides=(4, 8))
    metadata = create_metadata(end2end=tail == "top_k")
    detector = bw.load(
        write_engine(tmp_path / "m.engine", model.model, device, metadata), conf=CONF
    )
    assert detector.labels == ("ant", "bee", "fly")
    for seed in range(4):
        image = model.create_bgr_image((64, 48), seed)
        reference.assert_same_detections(detector(image), model.compute_expected(image, conf=CONF))


def test_a_dynamic_engine_takes_batches(tensorrt, device, tmp_path):
    model = SyntheticModel("v8", "maps_only", size=(64, 64), strides=(16, 32))
    spec, dynamic = bw.describe(model.save(tmp_path)), model.model
    dynamic.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for port in dynamic.graph.output:
        port.type.tensor_type.ClearField("shape")
    shapes = (1, 3, 64, 64), (2, 3, 64, 64)
    path = write_engine(tmp_path / "m.PLAN", dynamic, device, shapes=shapes)
    images = [model.create_bgr_image(seed=seed) for seed in range(3)]
    for image, actual in zip(images, bw.load(path, spec=spec, conf=CONF)(images), strict=True):
        reference.assert_same_detections(actual, model.compute_expected(image, conf=CONF))


def test_a_bare_engine_with_nms_needs_a_spec(tensorrt, device, tmp_path):
    model = SyntheticModel("v8", "nms", size=(32, 32), strides=(4, 8))
    path = write_engine(tmp_path / "bare.engine", model.model, device)
    with pytest.raises(bw.Error, match="--spec"):
        bw.load(path)
    detector = bw.load(path, spec=bw.describe(model.save(tmp_path)))
    for seed in range(4):
        image = model.create_bgr_image(seed=seed)
        expected = model.compute_expected(image, conf=0.3, iou=0.6, multi_label=True)
        reference.assert_same_detections(detector(image), expected)


def test_a_header_that_contradicts_its_engine_is_refused(tensorrt, device, model, tmp_path):
    for changes, message in [
        ({"names": {"0": "ant"}}, "has shape"),
        ({"imgsz": [64, 64]}, "expects"),
    ]:
        path = write_engine(tmp_path / "m.engine", model.model, device, create_metadata(**changes))
        with pytest.raises(bw.Error, match=message):
            bw.load(path)(model.create_bgr_image())


@requires_fake_driver
def test_an_engine_of_another_version_says_so(tensorrt, model, tmp_path):
    path = bw.fuse(model.save(tmp_path), tmp_path / "fused.engine", frame_size=(32, 32))
    tensorrt.__version__ = "11.1.0"
    fake_tensorrt.clear_caches()
    with pytest.raises(bw.Error, match=r"11\.1\.0.*built by TensorRT 10\.16\.0 for Simulated GPU"):
        bw.load(path)


@pytest.mark.parametrize("content", [b"", b'\x05\0\0\0{"ta', b"\x02\0\0\0{}plan"])
def test_a_damaged_engine_file_is_an_error(tmp_path, content):
    (tmp_path / "m.engine").write_bytes(content)
    with pytest.raises(bw.Error, match=r"m\.engine"):
        bw.describe(tmp_path / "m.engine")
