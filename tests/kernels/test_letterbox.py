"""The letterbox kernels, on every device, against OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import boxwright as bw
from tests.support import reference, specs

INPUT_SIZE = (32, 16)


def create_noise(width, height, depth=3):
    return np.random.default_rng(width).integers(0, 256, (height, width, depth), np.uint8)


def assert_pixels_close(actual, expected):
    """OpenCV computes its weights in float32, so a few pixels are off by one."""
    np.testing.assert_allclose(actual, expected, atol=1.001)
    assert np.abs(actual - expected).mean() < 0.15


def preprocess_frame(backend, frame, size=INPUT_SIZE, **input_options):
    """Return the network input as [H, W, channels], in the range 0 to 255."""
    decoder = bw.Decoder(specs.create_row_spec(size=size, **{"divisor": 1.0, **input_options}))
    tensor = backend.get(decoder.prepare(frame))[0]
    return tensor if input_options.get("layout") == "nhwc" else tensor.transpose(1, 2, 0)


@pytest.mark.parametrize("name", ["bgr", "rgb", "bgra", "rgba"])
def test_mean_and_std_follow_the_channel(backend, name):
    rgba = create_noise(53, 31, 4)
    pixels = np.ascontiguousarray(rgba[..., ["rgba".index(letter) for letter in name]])
    mean, std = (0.1, 0.4, 0.7), (0.2, 0.3, 0.5)
    input_options = {"channels": "bgr", "divisor": 255.0, "mean": mean, "std": std}
    actual = preprocess_frame(backend, bw.Frame(backend.put(pixels), name), **input_options)
    expected = (reference.letterbox_image(rgba[..., 2::-1], INPUT_SIZE)[0] / 255 - mean) / std
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_pil_image_and_bgr_array_give_equal_inputs():
    rgb, decoder = create_noise(53, 31), bw.Decoder(specs.create_row_spec(size=INPUT_SIZE))
    expected = decoder.prepare(rgb[..., ::-1].copy())
    np.testing.assert_array_equal(decoder.prepare(Image.fromarray(rgb)), expected)


@settings(max_examples=150)
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.tuples(st.integers(1, 96), st.integers(1, 96)),
    st.sampled_from(["centre", "top_left"]),
)
def test_any_size_equals_opencv(frame_size, size, fit):
    rgb = create_noise(*frame_size)
    tensor = bw.Decoder(specs.create_row_spec(size=size, fit=fit)).prepare(bw.Frame(rgb, "rgb"))
    expected = reference.letterbox_image(rgb, size, fit == "centre")[0]
    np.testing.assert_allclose(tensor[0].transpose(1, 2, 0) * 255, expected, atol=1.001)


@pytest.mark.parametrize("frame_size", [(1, 1), (7, 9), (96, 48), (64, 32), (3775, 1571)])
def test_upscaling_and_integer_ratios(backend, frame_size):
    rgb, size = create_noise(*frame_size), INPUT_SIZE if backend.slow else (640, 384)
    actual = preprocess_frame(backend, bw.Frame(backend.put(rgb), "rgb"), size)
    assert_pixels_close(actual, reference.letterbox_image(rgb, size)[0])


@pytest.mark.parametrize(
    ("input_options", "tolerance"),
    [({"layout": "nhwc", "dtype": "uint8"}, 0.51), ({"dtype": "float16"}, 0.07)],
)
def test_other_input_types(backend, input_options, tolerance):
    rgb = create_noise(53, 31)
    actual = preprocess_frame(backend, bw.Frame(backend.put(rgb), "rgb"), **input_options)
    assert actual.dtype == input_options["dtype"]
    np.testing.assert_allclose(
        actual, reference.letterbox_image(rgb, INPUT_SIZE)[0], atol=tolerance
    )


def test_gray_frames_and_gray_inputs(backend):
    rgb = create_noise(32, 16)
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    np.testing.assert_array_equal(
        preprocess_frame(backend, backend.put(gray)), np.dstack([gray] * 3)
    )
    actual = preprocess_frame(backend, bw.Frame(backend.put(rgb), "rgb"), channels="grey")
    np.testing.assert_allclose(actual[..., 0], gray, atol=0.6)


@pytest.mark.parametrize("value_range", ["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
def test_nv12_color_bars(backend, matrix, value_range):
    bars = np.array([[r, g, b] for r in (0, 255) for g in (0, 255) for b in (0, 255)])
    rgb = np.tile(bars.repeat(4, 0), (16, 1, 1))
    y, u, v = reference.convert_rgb_to_yuv(rgb, matrix, value_range)
    nv12 = np.vstack([y, np.dstack([u, v])[::2, ::2].reshape(8, 32)])
    frame = bw.Frame(backend.put(nv12), "nv12", matrix=matrix, range=value_range)
    np.testing.assert_allclose(preprocess_frame(backend, frame), rgb, atol=2)


@pytest.mark.parametrize("name", ["NV12", "I420", "YUYV"])
def test_yuv_layouts_equal_opencv(backend, name):
    # Unsaturated colors: OpenCV rounds and clips before it resizes, and the kernel after.
    buffer = (
        create_noise(60, 40, 2) if name == "YUYV" else create_noise(60, 60, 1)[..., 0]
    ) // 4 + 96
    rgb = cv2.cvtColor(buffer, getattr(cv2, f"COLOR_YUV2RGB_{name}"))
    actual = preprocess_frame(backend, bw.Frame(backend.put(buffer), name))
    np.testing.assert_allclose(actual, reference.letterbox_image(rgb, INPUT_SIZE)[0], atol=3)


def test_padded_rows_and_planes(backend):
    contiguous = create_noise(1944, 1620, 1)[..., 0]
    buffer = np.zeros((1632, 1952), np.uint8)
    buffer[:1080, :1944], buffer[1088:1628, :1944] = contiguous[:1080], contiguous[1080:]
    expected = preprocess_frame(backend, bw.Frame(backend.put(contiguous), "nv12"))
    for options in ({}, {"stored_rows": 1088}):
        frame = bw.Frame(
            backend.put(buffer.ravel()), "nv12", size=(1944, 1080), pitch=1952, **options
        )
        np.testing.assert_array_equal(preprocess_frame(backend, frame), expected)


@pytest.mark.parametrize(
    "view",
    [lambda a: a[3:-5, 7:-2], lambda a: a[::-1, ::-1, ::-1], lambda a: a.transpose(1, 0, 2)[::2]],
)
def test_array_views(backend, view):
    rgb = view(create_noise(70, 50))
    actual = preprocess_frame(backend, bw.Frame(backend.put(rgb), "rgb"))
    assert_pixels_close(actual, reference.letterbox_image(rgb, INPUT_SIZE)[0])


@given(st.integers(8, 4000), st.integers(8, 4000), st.sampled_from(["centre", "top_left"]))
def test_inverse_transform_uses_actual_scale_and_padding(width, height, fit):
    decoder = bw.Decoder(specs.create_row_spec(fit=fit, pad=0.0))
    is_image = decoder.prepare(np.broadcast_to(np.uint8(255), (height, width, 3)))[0, 0] > 0.5
    (top, *_, bottom), (left, *_, right) = (
        np.flatnonzero(is_image.any(a)).repeat(2) for a in (1, 0)
    )
    fractions = np.array([0.25, 0.25, 0.75, 0.75])
    box = [left, top] * 2 + fractions * ([right + 1 - left, bottom + 1 - top] * 2)
    actual = decoder(specs.create_row_tensor([(box, 0.9, 0)]), (width, height))
    np.testing.assert_allclose(actual.xyxy[0], fractions * ([width, height] * 2), rtol=1e-3)


@pytest.mark.parametrize(
    ("create_frame", "message"),
    [
        (lambda: bw.Frame(None), "reading the image fail"),
        (lambda: bw.Frame(np.zeros((8, 8, 3), np.float32)), "uint8"),
        (lambda: bw.Frame(np.zeros((3, 8, 8), np.uint8)), r"\(3, 8, 8\)"),
        (lambda: bw.Frame(np.zeros((0, 8, 3), np.uint8)), "at least 1x1"),
        (lambda: bw.Frame(np.zeros((8, 8, 3), np.uint8), "rgba"), "shape"),
        (lambda: bw.Frame(np.zeros((8, 8, 3), np.uint8), "hsv"), "one of"),
        (lambda: bw.Frame(bytes(96), "nv12"), "size="),
        (lambda: bw.Frame(bytes(95), "nv12", size=(8, 8)), "95"),
        (lambda: bw.Frame(bytes(256), "bgr", size=(8, 8)), "pitch"),
        (lambda: bw.Frame(np.broadcast_to(np.uint8(0), (20000, 20000))), "megapixels"),
    ],
)
def test_invalid_frames_are_rejected(create_frame, message):
    with pytest.raises(bw.Error, match=message):
        create_frame()
