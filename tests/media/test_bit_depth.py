"""16-bit samples are scaled by the declared depth or by `bit_depth`, never by their values."""

import av
import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import boxwright as bw
from tests.support import specs
from tests.support.color_blocks import (
    GRAY,
    IMAGE,
)
from tests.support.media_files import encode_video, read_single_frame, read_source


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
@pytest.mark.parametrize("pixels", [GRAY, IMAGE], ids=["gray", "color"])
@pytest.mark.parametrize("bit_depth", [10, 12])
def test_undeclared_bit_depth_needs_the_option(tmp_path, caplog, name, pixels, bit_depth):
    samples = (pixels if pixels.ndim == 2 else pixels[..., ::-1]).astype(np.uint16)
    cv2.imwrite(str(path := tmp_path / name), samples << bit_depth - 8)
    decoded = read_single_frame(path, bit_depth).to_numpy()[0]
    np.testing.assert_array_equal(decoded.squeeze(), pixels)
    assert not caplog.text
    assert read_single_frame(path).to_numpy()[0].max() < 16
    assert name in caplog.text and "--bit-depth" in caplog.text
    assert "bit_depth is 8" in str(read_source(path, 8)[2])


@pytest.mark.parametrize("divisor", [1, 8], ids=["bright", "dark"])
@pytest.mark.parametrize("declaration", ["max_sample", "ome", "sbit", "sbit_unscaled", "maxval"])
def test_declared_bit_depth_is_independent_of_brightness(tmp_path, caplog, declaration, divisor):
    expected = GRAY // divisor
    samples, path = expected.astype(np.uint16) << 4 | 5, tmp_path / "a.tif"
    if declaration.startswith("sbit"):
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"sBIT", bytes([12]))
        image = Image.fromarray(samples << 4 if declaration == "sbit" else samples)
        image.save(path := tmp_path / "a.png", pnginfo=chunks)
    elif declaration == "maxval":
        (path := tmp_path / "a.pgm").write_bytes(b"P5 96 64 4095\n" + samples.byteswap().tobytes())
    else:
        tags = (
            {281: 4095} if declaration == "max_sample" else {270: '<Pixels SignificantBits="12"/>'}
        )
        Image.fromarray(samples).save(path, tiffinfo=tags)
    np.testing.assert_array_equal(read_single_frame(path).to_numpy()[0][..., 0], expected)
    assert not caplog.text


def test_bit_depth_of_each_page_of_a_color_tiff(tmp_path):
    pages = [IMAGE, IMAGE // 2]
    cv2.imwritemulti(
        str(tmp_path / "a.tif"), [page[..., ::-1].astype(np.uint16) << 2 for page in pages]
    )
    frames, _, _ = read_source(tmp_path / "a.tif", 10)
    np.testing.assert_array_equal([frame.to_numpy()[0] for frame in frames], pages)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_image_keeps_its_orientation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY).astype(np.uint16) * 257).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_single_frame(tmp_path / name).to_numpy()[0][..., 0], GRAY)


def test_bit_depth_reaches_calls_and_streams(tmp_path):
    samples, levels = np.full((32, 32), 100 << 2, np.uint16), []
    Image.fromarray(samples).save(image_path := tmp_path / "a.png")
    frame = av.VideoFrame.from_ndarray(samples, "gray16le")
    video_path = encode_video(tmp_path / "a.mkv", [frame], "ffv1", pix_fmt="gray16le")

    def run_network(tensor):
        levels.append(round(float(tensor.mean())))
        return specs.create_row_tensor([])

    detector = bw.load(
        specs.create_row_spec(size=(32, 32), divisor=1.0), engine=run_network, bit_depth=10
    )
    detector(image_path), detector([image_path])
    list(bw.stream(detector, [image_path, video_path, iter([image_path])]))
    assert levels == [100] * 5
    with pytest.raises(bw.Error, match="bit_depth is 4"):
        bw.load(specs.create_row_spec(), engine=run_network, bit_depth=4)
