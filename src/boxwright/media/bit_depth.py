"""Scales the samples of 16-bit files to 8 bits, by a declared depth and never by their values."""

from __future__ import annotations

import logging
import numbers
import re
from typing import Any

import numpy as np

from boxwright.core.errors import Error

_log = logging.getLogger("boxwright")
STORAGE_BIT_DEPTH = 16
_MAX_SENSOR_BIT_DEPTH = 14
BITS_PER_SAMPLE_TAG, _DESCRIPTION_TAG, _MAX_SAMPLE_VALUE_TAGS = 258, 270, (281, 341)


def validate_bit_depth(bit_depth: object) -> int | None:
    if bit_depth is None:
        return None
    if not isinstance(bit_depth, numbers.Integral) or not 8 <= int(bit_depth) <= STORAGE_BIT_DEPTH:
        raise Error(f"bit_depth is {bit_depth!r}; expected an integer from 8 to 16.")
    return int(bit_depth)


def get_tiff_bit_depth(tags: Any) -> int | None:
    """Return the depth below 16 that BitsPerSample, MaxSampleValue or OME-XML declares."""
    depths = [int(np.max(tags.get(BITS_PER_SAMPLE_TAG, STORAGE_BIT_DEPTH)))]
    for tag in _MAX_SAMPLE_VALUE_TAGS:
        # Any value but 2**n - 1 is a statistic of this one image.
        max_value = np.max(tags.get(tag, 0))
        depths += [depth for depth in range(8, STORAGE_BIT_DEPTH) if max_value == 2**depth - 1]
    depths += map(int, re.findall(r'SignificantBits="(\d\d?)"', str(tags.get(_DESCRIPTION_TAG))))
    return min((depth for depth in depths if 8 <= depth < STORAGE_BIT_DEPTH), default=None)


def get_png_bit_depth(significant_bits: int, samples: np.ndarray) -> int:
    """PNG requires samples to be scaled up to 16 bits, but some writers of sBIT omit that."""
    padding_bits = samples & ((1 << STORAGE_BIT_DEPTH - significant_bits) - 1)
    # Scaling leaves 0 or 1 in the padding bits of a sample that is this small.
    is_unscaled = samples.max() < 1 << significant_bits and padding_bits.max() > 1
    return significant_bits if is_unscaled else STORAGE_BIT_DEPTH


class SampleScaler:
    """Scales the frames of one source, and warns once if their depth is ambiguous."""

    def __init__(self, source_name: str, bit_depth: int | None) -> None:
        self._source_name, self.bit_depth = source_name, bit_depth
        self._has_warned = False

    def scale_samples(self, samples: np.ndarray, declared_depth: int | None = None) -> np.ndarray:
        """Return uint8. `declared_depth` takes precedence unless the samples exceed it."""
        max_value = int(samples.max())
        if declared_depth is not None and max_value < 1 << declared_depth:
            depth = declared_depth
        elif self.bit_depth is None:
            depth = STORAGE_BIT_DEPTH
            self.warn_if_ambiguous(max_value)
        elif max_value < 1 << self.bit_depth:
            depth = self.bit_depth
        else:
            raise Error(
                f"bit_depth is {self.bit_depth}, but {self._source_name} has a sample of "
                f"{max_value}, which needs {max_value.bit_length()} bits. Raise bit_depth."
            )
        return (samples >> depth - 8).clip(0, 255).astype(np.uint8)

    def warn_if_ambiguous(self, max_value: int) -> None:
        if max_value < 1 << _MAX_SENSOR_BIT_DEPTH and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s declares no bit depth and is read as 16-bit, but its samples fit in %d bits, "
                "so it is very dark. Set --bit-depth (bit_depth in load) to the sensor's depth.",
                self._source_name,
                max(max_value.bit_length(), 8),
            )
