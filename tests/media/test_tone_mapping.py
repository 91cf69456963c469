"""PQ and HLG sources reproduce their SDR originals."""

import struct

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from tests.support.color_blocks import BLOCKS, IMAGE, get_block_colors
from tests.support.media_files import (
    encode_video,
    read_single_frame,
)

PQ, HLG, BT2020 = 16, 18, 9


def encode_hdr_signal(nits, transfer):
    """The forward equations of BT.2100, for display light in BT.2020 primaries."""
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance[..., None] ** (-0.2 / 1.2)
    upper_segment = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper_segment)


def convert_srgb_to_nits(srgb):
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    return 203 * ((srgb / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(bt709_to_bt2020)


def write_hdr_video(path, nits, transfer):
    signal = encode_hdr_signal(nits, transfer)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    frame = av.VideoFrame(96, 64, "yuv420p10le")
    codes = (64 + 876 * luma, 512 + 896 * blue[::2, ::2], 512 + 896 * red[::2, ::2])
    for plane, values in zip(frame.planes, codes, strict=True):
        rows = np.frombuffer(plane, "<u2").reshape(plane.height, -1)
        rows[:, : plane.width] = values.round()
    tags = {"colorspace": BT2020, "color_primaries": BT2020, "color_trc": transfer}
    return encode_video(path, [frame], "ffv1", pix_fmt="yuv420p10le", **tags)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_video_reproduces_its_sdr_original(tmp_path, transfer):
    path = write_hdr_video(tmp_path / "a.mkv", convert_srgb_to_nits(IMAGE), transfer)
    np.testing.assert_allclose(get_block_colors(read_single_frame(path)), BLOCKS, atol=5)


def test_hdr_highlights_keep_their_contrast(tmp_path):
    nits = np.array([[100, 203, 300], [500, 1000, 10_000]]).repeat(32, 0).repeat(32, 1)
    path = write_hdr_video(tmp_path / "a.mkv", np.dstack([nits] * 3), PQ)
    levels = get_block_colors(read_single_frame(path))[..., 1].ravel()
    assert (np.diff(levels) > 0).all() and levels[1] > 225


@pytest.mark.parametrize("name", ["a.png", "a.heic", "a.avif"])
def test_hdr_image_reproduces_its_sdr_original(tmp_path, name):
    signal = encode_hdr_signal(convert_srgb_to_nits(IMAGE), PQ)
    image, path = Image.fromarray((255 * signal).round().astype(np.uint8)), tmp_path / name
    if name == "a.png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([BT2020, PQ, 0, 1]))
        image.save(path, pnginfo=chunks)
    elif name == "a.heic":
        tags = {"color_primaries": BT2020, "transfer_characteristics": PQ, "matrix_coefficients": 0}
        pillow_heif.from_pillow(image).save(path, quality=-1, chroma=444, **tags)
    else:
        image.save(path, quality=100, subsampling="4:4:4")
        before, marker, after = path.read_bytes().partition(b"colrnclx")
        path.write_bytes(before + marker + struct.pack(">HH", BT2020, PQ) + after[4:])
    # One step of an 8-bit PQ code is several sRGB levels in a saturated color.
    assert np.abs(get_block_colors(read_single_frame(path)) - BLOCKS).mean() < 4
