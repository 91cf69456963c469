"""Converts PQ and HLG pixels (ITU-R BT.2100) to the sRGB that detectors are trained on.

FFmpeg's scaler can do this too, but takes seconds to set up and clips everything above white.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

# Code points of ITU-T H.273, which FFmpeg, AVIF, HEIF and PNG share.
_PQ, _HLG = 16, 18
HDR_TRANSFERS = (_PQ, _HLG)
_BT709_PRIMARIES, _DISPLAY_P3_PRIMARIES = 1, 12
_BT2020_TO_BT709 = [
    [1.6605, -0.5876, -0.0728],
    [-0.1246, 1.1329, -0.0083],
    [-0.0182, -0.1006, 1.1187],
]
_GAMUT_MATRICES: dict[int, Any] = {
    _BT709_PRIMARIES: np.eye(3),
    _DISPLAY_P3_PRIMARIES: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10_000  # ITU-R BT.2408.
_HLG_SYSTEM_GAMMA = 1.2
# Light up to this fraction of reference white is unchanged. Brighter light is compressed.
_KNEE = np.float32(0.6)
_TABLE_MAX = np.float32(16383)
_ZERO, _ONE = np.float32(0), np.float32(1)
_LUMINANCE_WEIGHTS = tuple(map(np.float32, (0.2627, 0.6780, 0.0593)))


def tone_map(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert full-range uint16 [height, width, 3] to uint8 sRGB of the same shape."""
    gamut_matrix = np.array(_GAMUT_MATRICES.get(primaries, _BT2020_TO_BT709), np.float32)
    output = np.empty(rgb.shape, np.uint8)
    _compile_kernel()(np.ascontiguousarray(rgb), *_build_tables(transfer), gamut_matrix, output)
    return output


@functools.cache
def _build_tables(transfer: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return lookup tables: linear light by 16-bit code, gain by luminance, sRGB by light."""
    signal, light = np.linspace(0, 1, 1 << 16), np.linspace(0, 1, int(_TABLE_MAX) + 1)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        linear = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
        gain_nits = np.full_like(light, _PQ_PEAK_NITS)
    else:
        upper_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, upper_segment)
        gain_nits = _HLG_PEAK_NITS * light ** (_HLG_SYSTEM_GAMMA - 1)
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    gain = gain_nits / _REFERENCE_WHITE_NITS
    return linear.astype(np.float32), gain.astype(np.float32), (255 * srgb).round().astype(np.uint8)


@functools.cache
def _compile_kernel() -> Any:
    import numba

    return numba.njit(nogil=True, fastmath=True, error_model="numpy")(_map_pixels)


def _map_pixels(rgb: Any, linear: Any, gain: Any, srgb: Any, gamut: Any, output: Any) -> None:
    red_weight, green_weight, blue_weight = _LUMINANCE_WEIGHTS
    for y in range(rgb.shape[0]):
        for x in range(rgb.shape[1]):
            r, g, b = linear[rgb[y, x, 0]], linear[rgb[y, x, 1]], linear[rgb[y, x, 2]]
            luminance = min(red_weight * r + green_weight * g + blue_weight * b, _ONE)
            scale = gain[np.uint32(luminance * _TABLE_MAX)]
            red = max(gamut[0, 0] * r + gamut[0, 1] * g + gamut[0, 2] * b, _ZERO)
            green = max(gamut[1, 0] * r + gamut[1, 1] * g + gamut[1, 2] * b, _ZERO)
            blue = max(gamut[2, 0] * r + gamut[2, 1] * g + gamut[2, 2] * b, _ZERO)
            # One factor for all three channels preserves the hue.
            peak = max(red, green, blue) * scale
            if peak > _KNEE:
                excess, headroom = peak - _KNEE, _ONE - _KNEE
                scale *= (_KNEE + headroom * excess / (excess + headroom)) / peak
            scale *= _TABLE_MAX
            output[y, x, 0] = srgb[np.uint32(red * scale)]
            output[y, x, 1] = srgb[np.uint32(green * scale)]
            output[y, x, 2] = srgb[np.uint32(blue * scale)]
