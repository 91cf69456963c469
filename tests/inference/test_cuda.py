"""The CUDA path around the kernels: slots, streams, engines, and what the compiler makes."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import boxwright as bw
from boxwright.kernels.cuda import compiler
from boxwright.kernels.cuda.upload import select_rows
from tests.support import reference, specs
from tests.support.gpu import REAL_GPU
from tests.support.models import SyntheticModel, run_onnx_model

requires_fake_driver = pytest.mark.skipif(REAL_GPU, reason="needs the fake driver")
COMPILE = """
import re, numpy
from boxwright.kernels.cuda import compiler, numba_compat
numpy_names = set(vars(numpy))
with numba_compat.assume_capability((9, 0)):
    for name in compiler.KERNEL_NAMES:
        ptx = compiler.compile_ptx(name, (9, 0))
        # OpenCV's pyramid and stage sums are defined in float64.
        assert name.endswith("shrink") or "scan" in name or not re.search(r"\\.f64", ptx), name
        assert compiler.link_cubin(ptx, (9, 0)).startswith(b"\\x7fELF")
        print(name)
assert hasattr(numpy, "row_stack") == ("row_stack" in numpy_names)
"""


@pytest.fixture(scope="module")
def synthetic():
    return SyntheticModel("v8", "columns", size=(32, 32), strides=(4, 8))


@pytest.mark.skipif(not find_spec("numba_cuda"), reason="numba-cuda is not installed")
def test_kernels_compile_to_cubins_without_float64():
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0"}
    process = subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True
    )
    assert (process.returncode, len(process.stdout.split())) == (0, 14), process.stderr


@pytest.mark.skipif(REAL_GPU, reason="there is a device")
@pytest.mark.parametrize("name", ["cuda", "cuda:7", "tensorrt", "gpu.7", "npu.7", "abacus"])
def test_a_missing_device_is_an_error(synthetic, tmp_path, name):
    with pytest.raises(bw.Error, match=r"no device|cuda13 extra"):
        bw.load(synthetic.save(tmp_path), device=name)


def test_own_engine_on_host_and_device_frames(device, synthetic, tmp_path):
    def network(tensor):
        return [
            device.put(output) for output in run_onnx_model(synthetic.model, device.get(tensor))
        ]

    detector = bw.load(synthetic.save(tmp_path), engine=network, device="cuda", conf=0.05)
    images = [synthetic.create_bgr_image((64, 48), seed) for seed in (0, 1)]
    for image, detections in zip(images, detector([images[0], device.put(images[1])]), strict=True):
        assert len(detections) > 1
        reference.assert_same_detections(detections, synthetic.compute_expected(image, conf=0.05))


def test_a_gpu_frame_is_never_copied_to_a_cpu_detector(device, synthetic, tmp_path):
    with pytest.raises(bw.Error, match='device="cuda"'):
        bw.load(synthetic.save(tmp_path), engine="onnxruntime")(
            device.put(synthetic.create_bgr_image())
        )


def test_a_raw_pointer_with_a_pitch(device):
    stored = np.random.default_rng(0).integers(0, 256, (16, 40, 4), np.uint8)
    uploaded, decoder = (
        device.put(stored),
        bw.Decoder(specs.create_row_spec(size=(32, 16), divisor=1.0)),
    )
    frame = bw.Frame(uploaded.owner.address, "rgba", size=(32, 16), pitch=160)
    np.testing.assert_array_equal(
        device.get(decoder.prepare(frame))[0], stored[:, :32, :3].transpose(2, 0, 1)
    )
    with pytest.raises(bw.Error, match="not CUDA memory"):
        decoder.prepare(bw.Frame(stored.ctypes.data, "rgba", size=(32, 16), pitch=160))


def test_a_list_that_names_its_frames(device, tmp_path):
    synthetic = SyntheticModel("v8", "nms")
    path, image = synthetic.save(tmp_path), synthetic.create_bgr_image()
    detections = bw.Decoder(path)(
        device.put(run_onnx_model(path, synthetic.create_reference_input(image)[0])[0]),
        synthetic.size,
    )
    reference.assert_same_detections(
        detections, synthetic.compute_expected(image, conf=0.3, iou=0.6, multi_label=True)
    )


@requires_fake_driver
def test_onnxruntime_caches_tensorrt_engines_for_each_shape(onnxruntime_cuda, synthetic, tmp_path):
    detector = bw.load(synthetic.save(tmp_path), device="tensorrt", engine="onnxruntime")
    detector([synthetic.create_bgr_image((64, 32)), synthetic.create_bgr_image((32, 64))])
    assert detector.engine == "onnxruntime"
    directories = {Path(providers[0][1]["trt_engine_cache_path"]) for providers in onnxruntime_cuda}
    assert len(directories) == 2 and all(map(Path.is_dir, directories))


def test_a_compile_error_names_its_cause(monkeypatch):
    def raise_error(name, capability):
        raise AttributeError("module 'numpy' has no attribute 'row_stack'")

    monkeypatch.setattr(compiler, "compile_ptx", raise_error)
    with pytest.raises(bw.Error, match=r"letterbox for sm_90: AttributeError.*row_stack") as error:
        compiler.compile_kernel("letterbox", (9, 0))
    assert "driver" not in str(error.value)


@pytest.mark.parametrize("pixel_format", ["bgr", "nv12", "i420"])
@pytest.mark.parametrize("height", [48, 80, 90])
def test_only_the_sampled_rows_are_uploaded(device, pixel_format, height):
    rng, width = np.random.default_rng(height), 2 * height
    shape = (height, width, 3) if pixel_format == "bgr" else (height * 3 // 2, width)
    frame = bw.Frame(rng.integers(0, 256, shape, np.uint8), pixel_format)
    decoder = bw.Decoder(specs.create_row_spec(size=(32, 16), divisor=1.0))
    actual = device.put(np.zeros((1, 3, 16, 32), np.float32))
    decoder.prepare(frame, out=actual)
    downloaded = device.get(actual.owner).view(np.float32).reshape(1, 3, 16, 32)
    np.testing.assert_allclose(downloaded, decoder.prepare(frame), atol=0.01)
    assert len(select_rows(pixel_format, height, 16)[0]) == (32 if height == 90 else 16)
