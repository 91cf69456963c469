"""The contract of a backend on CUDA memory: on the fake driver, or with BOXWRIGHT_TEST_GPU=1."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxwright as bw
from boxwright.inference.color_convert import convert_to_rgb
from tests.support import reference
from tests.support.gpu import REAL_GPU
from tests.support.models import SyntheticModel

CONF = 0.05
RUN_COUNT = 4  # The last two replay a captured graph.


@pytest.fixture(scope="module")
def model():
    return SyntheticModel("v8", "columns", size=(32, 32), strides=(4, 8))


def test_each_replay_uses_its_own_frame(cuda_device_name, device, model, tmp_path):
    detector = bw.load(model.save(tmp_path), device=cuda_device_name, conf=CONF)
    for seed, size in enumerate([(64, 32), (32, 16), (96, 48), (64, 32), (32, 16)]):
        image = model.create_bgr_image(size, seed)
        detections = detector(device.put(image) if seed % 2 else image)
        assert len(detections)
        reference.assert_same_detections(
            detections, model.compute_expected(image, (32, 16), conf=CONF)
        )


def test_batches_of_mixed_shapes(cuda_device_name, model, tmp_path):
    detector = bw.load(model.save(tmp_path), device=cuda_device_name, conf=CONF)
    sizes = [(32, 16), (32, 16), (16, 32), (32, 32), (32, 32), (32, 32)]
    images = [model.create_bgr_image(size, seed) for seed, size in enumerate(sizes)]
    for image, size, detections in zip(images, sizes, detector(images), strict=True):
        reference.assert_same_detections(detections, model.compute_expected(image, size, conf=CONF))


@pytest.mark.skipif(not REAL_GPU, reason="the simulator runs one kernel at a time")
def test_threads_share_a_detector(cuda_device_name, model, tmp_path):
    detector = bw.load(model.save(tmp_path), device=cuda_device_name, conf=CONF)
    images = [model.create_bgr_image(seed=seed) for seed in range(8)]
    expected = [model.compute_expected(image, conf=CONF) for image in images] * 20
    with ThreadPoolExecutor(4) as pool:
        for detections, rows in zip(pool.map(detector, images * 20), expected, strict=True):
            reference.assert_same_detections(detections, rows)


def test_float16_stays_close_to_float32(cuda_device_name, model, tmp_path):
    path, image = model.save(tmp_path), model.create_bgr_image()
    detections = bw.load(path, device=cuda_device_name, conf=CONF, precision="float16")(image)
    expected = list(zip(*model.compute_expected(image, conf=CONF), strict=True))
    assert len(detections)
    assert not reference.find_unmatched(reference.to_rows(detections), expected, 0.02, conf=CONF)


@pytest.mark.parametrize(
    ("options", "pixel_format"),
    [
        ({"frame_format": "bgr"}, "bgr"),
        ({"frame_format": "rgba", "batch": 2}, "bgr"),
        ({"frame_format": "bgra", "threshold_inputs": True}, "nv12"),
        ({"frame_format": "nv12"}, "nv12"),
        ({"frame_format": "nv12", "matrix": "bt709"}, "bgr"),
        ({"frame_format": "grey"}, "bgr"),
        ({"preprocess": False}, "bgr"),
    ],
)
def test_a_fused_model_takes_gpu_frames(
    cuda_device_name, device, model, tmp_path, options, pixel_format
):
    target = {"cuda": "onnxruntime-gpu"}.get(cuda_device_name, cuda_device_name)
    source, output = model.save(tmp_path), tmp_path / "fused.onnx"
    bw.fuse(source, output, target=target, frame_size=(32, 16), conf=CONF, **options)
    detector, on_cpu = bw.load(output, device=cuda_device_name), bw.load(output)
    for seed in range(RUN_COUNT):
        pixels = model.create_bgr_image((32, 16), seed)
        if pixel_format == "nv12":
            y, u, v = reference.convert_rgb_to_yuv(pixels, "bt601", "limited")
            pixels = np.vstack([y, np.dstack([u, v])[::2, ::2].reshape(8, 32)])
        padded = np.concatenate([pixels, pixels], 1)[:, :32]
        expected = on_cpu(bw.Frame(pixels, pixel_format))
        actual = detector(bw.Frame(device.put(padded) if seed else pixels, pixel_format))
        assert len(expected)
        assert not reference.find_unmatched(
            *map(reference.to_rows, (actual, expected)), 0.02, conf=CONF
        )


def test_a_split_directory(cuda_device_name, model, tmp_path):
    bw.split(model.save(tmp_path), tmp_path / "split", target="hailo")
    detections = bw.load(tmp_path / "split", device=cuda_device_name, conf=CONF)(
        model.create_bgr_image()
    )
    reference.assert_same_detections(
        detections, model.compute_expected(model.create_bgr_image(), conf=CONF)
    )


def test_a_gpu_frame_is_drawn_and_downloaded(device, model, tmp_path):
    image = model.create_bgr_image((48, 32))
    frame, flipped = bw.Frame(device.put(image)), bw.Frame(device.put(image[::-1, 3:40]))
    np.testing.assert_array_equal(flipped.to_numpy()[0], image[::-1, 3:40])
    detections = bw.load(model.save(tmp_path), conf=CONF)(image)
    drawn = bw.draw(frame, detections)
    np.testing.assert_array_equal(
        convert_to_rgb(drawn, drawn.size)[..., ::-1], bw.draw(image, detections)
    )
