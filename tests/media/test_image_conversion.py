"""Transparent pixels are composited on white."""

import av
import numpy as np
import pytest
from PIL import Image

from boxwright.media.images import convert_to_frame
from tests.support.color_blocks import BLOCKS, GRAY, IMAGE, get_block_colors
from tests.support.media_files import (
    encode_video,
    read_single_frame,
)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.tga", "a.mov", "a.webm"])
def test_alpha_is_composited_on_white(tmp_path, name):
    alpha = np.uint8([[0, 128, 255], [255, 0, 64]])
    rgba, path = np.dstack([IMAGE, alpha.repeat(32, 0).repeat(32, 1)]), tmp_path / name
    if name in ("a.mov", "a.webm"):
        codec, pix_fmt = ("png", "rgba") if name == "a.mov" else ("libvpx-vp9", "yuva420p")
        encode_video(path, [av.VideoFrame.from_ndarray(rgba, "rgba")], codec, pix_fmt=pix_fmt)
    else:
        Image.fromarray(rgba).save(path, lossless=True, exact=True)
    opacity = alpha[..., None] / 255
    expected = BLOCKS * opacity + 255 * (1 - opacity)
    np.testing.assert_allclose(get_block_colors(read_single_frame(path)), expected, atol=5)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_transparent_color_key(tmp_path, mode):
    image = Image.fromarray(GRAY.astype(np.uint16) * 257 if mode == "I;16" else GRAY).convert(mode)
    image.save(tmp_path / "a.png", transparency=image.getpixel((0, 0)))
    with Image.open(tmp_path / "a.png") as pil_image:
        colors = get_block_colors(convert_to_frame(pil_image))[..., 0]
    np.testing.assert_array_equal(colors.ravel(), [255, *BLOCKS[..., 0].ravel()[1:]])
