"""The table of pixel formats, and their conversion matrices to RGB."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from boxwright.core.errors import validate_choice


class Plane(NamedTuple):
    """A subsampled plane has half the frame's width and height, rounded up."""

    pixel_bytes: int
    is_subsampled: bool = False


class Channel(NamedTuple):
    """The location of one channel's samples. A paired one has one sample per two pixels."""

    plane: int
    byte: int
    is_paired: bool = False
    first_pixel: int = 0


class PixelFormat(NamedTuple):
    """`channels` are R, G, B or, if `is_yuv`, Y, U, V."""

    planes: tuple[Plane, ...]
    channels: tuple[Channel, Channel, Channel]
    is_yuv: bool = False


def _create_packed_format(pixel_bytes: int, red: int, green: int, blue: int) -> PixelFormat:
    channels = (Channel(0, red), Channel(0, green), Channel(0, blue))
    return PixelFormat((Plane(pixel_bytes),), channels)


_LUMA = Channel(0, 0)
FORMATS = {
    "bgr": _create_packed_format(3, 2, 1, 0),
    "rgb": _create_packed_format(3, 0, 1, 2),
    "bgra": _create_packed_format(4, 2, 1, 0),
    "rgba": _create_packed_format(4, 0, 1, 2),
    "grey": _create_packed_format(1, 0, 0, 0),
    "nv12": PixelFormat((Plane(1), Plane(2, True)), (_LUMA, Channel(1, 0), Channel(1, 1)), True),
    "i420": PixelFormat(
        (Plane(1), Plane(1, True), Plane(1, True)), (_LUMA, Channel(1, 0), Channel(2, 0)), True
    ),
    "yuyv": PixelFormat((Plane(2),), (_LUMA, Channel(0, 1, True), Channel(0, 1, True, 1)), True),
}
ALIASES = {"gray": "grey", "bgrx": "bgra", "rgbx": "rgba", "yuy2": "yuyv", "yuv420p": "i420"}

# The luma coefficients of red and blue (Kr, Kb).
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
RANGES = ("limited", "full")


def parse_pixel_format(
    value: object, name: str = "format", choices: Collection[str] = FORMATS
) -> str:
    format = str(value).lower()
    return validate_choice(name, ALIASES.get(format, format), choices)


@functools.cache
def compute_rgb_matrix(matrix: str | None, value_range: str) -> np.ndarray:
    """Return the 3x4 matrix from (three channels, 1) to RGB. `matrix` is None for RGB input."""
    if matrix is None:
        return np.eye(3, 4)
    red, blue = MATRICES[matrix]
    green = 1 - red - blue
    from_u, from_v = 2 * (1 - blue), 2 * (1 - red)
    weights = np.array(
        [[1, 0, from_v], [1, -from_u * blue / green, -from_v * red / green], [1, from_u, 0]]
    )
    black_level = 0
    if value_range == "limited":
        weights, black_level = weights * (255 / 219, 255 / 224, 255 / 224), 16
    return np.column_stack([weights, -weights @ (black_level, 128, 128)])


def compute_color_matrix(matrix: str | None, value_range: str, channels: str) -> np.ndarray:
    """Return the 3x4 matrix from (a frame's channels, 1) to the network's `channels`."""
    weights = compute_rgb_matrix(matrix, value_range)
    if channels == "grey":
        red, blue = MATRICES["bt601"]
        return np.array([[red, 1 - red - blue, blue]] * 3) @ weights
    return weights[::-1] if channels == "bgr" else weights
