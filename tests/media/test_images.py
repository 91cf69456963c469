"""Image files decode correctly for each orientation, mode and animation format."""

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support.color_blocks import (
    WIDE_RANGE_BLOCKS,
    WIDE_RANGE_IMAGE,
    get_preprocessed_colors,
)
from tests.support.media_files import read_source


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation):
    stored_pixels = {
        2: WIDE_RANGE_IMAGE[:, ::-1],
        3: WIDE_RANGE_IMAGE[::-1, ::-1],
        4: WIDE_RANGE_IMAGE[::-1],
        5: WIDE_RANGE_IMAGE.transpose(1, 0, 2),
        6: np.rot90(WIDE_RANGE_IMAGE),
        7: WIDE_RANGE_IMAGE[::-1, ::-1].transpose(1, 0, 2),
        8: np.rot90(WIDE_RANGE_IMAGE, -1),
    }.get(orientation, WIDE_RANGE_IMAGE)
    exif, path = Image.Exif(), tmp_path / "\u5199\u771f \u00e9.JPG"
    exif[0x0112] = orientation
    Image.fromarray(stored_pixels).save(path, exif=exif, quality=98)
    with Image.open(path) as pil_image:
        for frame in (path, str(path), pil_image):
            np.testing.assert_allclose(get_preprocessed_colors(frame), WIDE_RANGE_BLOCKS, atol=3)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "a.png"), ("RGBA", "a.PNG"), ("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("RGB", "a.webp")],
)
def test_color_modes(tmp_path, mode, name):
    image = Image.fromarray(WIDE_RANGE_IMAGE).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / name, quality=98) if name != "a.tif" else image.save(tmp_path / name)
    np.testing.assert_allclose(get_preprocessed_colors(tmp_path / name), WIDE_RANGE_BLOCKS, atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_and_grayscale_images(tmp_path, name):
    for pixels in (WIDE_RANGE_IMAGE[..., 0], WIDE_RANGE_IMAGE[..., 0].astype(np.uint16) * 257):
        cv2.imwrite(str(tmp_path / name), pixels)
        np.testing.assert_array_equal(
            get_preprocessed_colors(tmp_path / name), WIDE_RANGE_BLOCKS[..., [0, 0, 0]]
        )
    cv2.imwrite(str(tmp_path / "color.png"), WIDE_RANGE_IMAGE[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(
        get_preprocessed_colors(tmp_path / "color.png"), WIDE_RANGE_BLOCKS
    )


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.apng", "a.avif"])
def test_animation_gives_every_frame_at_its_time(tmp_path, name):
    first_image, *other_images = (
        Image.new("RGB", (32, 32), (level,) * 3) for level in (40, 120, 200)
    )
    first_image.save(
        tmp_path / name, save_all=True, append_images=other_images, duration=[100, 250, 50]
    )
    frames, times, error = read_source(tmp_path / name)
    assert error is None and times == [0, 0.1, 0.35]
    levels = [frame.to_numpy()[0][..., :3].mean() for frame in frames]
    np.testing.assert_allclose(levels, [40, 120, 200], atol=3)
