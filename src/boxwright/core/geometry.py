"""The mapping from a frame to the network input. Sizes are (width, height)."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from boxwright.core.errors import Error

Size = tuple[int, int]

MAX_FRAME_SIDE = 65_535
MAX_FRAME_PIXELS = 170_000_000
NATIVE_SIZE_MULTIPLE = 32
FRAME_SIZED_FITS = ("unpadded", "native")  # They derive the input size from each frame.


class LetterboxTransform(NamedTuple):
    """The frame is resized to `resized_size`, and copied to `offset` (x, y) in the input."""

    frame_size: Size
    resized_size: Size
    offset: tuple[int, int]
    input_size: Size


def validate_size(size: Any, name: str = "The frame size") -> Size:
    try:
        width, height = map(operator.index, size)
    except (TypeError, ValueError):
        raise Error(f"{name} is {size!r}; expected two integers, (width, height).") from None
    if width < 1 or height < 1:
        raise Error(f"{name} is {width}x{height}; expected at least 1x1.")
    if max(width, height) > MAX_FRAME_SIDE or width * height > MAX_FRAME_PIXELS:
        raise Error(
            f"{name} is {width}x{height}; expected at most {MAX_FRAME_SIDE:,} pixels a side and "
            f"{MAX_FRAME_PIXELS // 10**6} megapixels. Downscale it, or split it into tiles."
        )
    return width, height


def compute_native_side(frame_size: Any, max_size: Size, axis: int, minimum: Any = min) -> Any:
    """Return a side of the frame, downscaled to fit `max_size` and rounded up to a multiple.

    The arithmetic is integer, so that a graph gets the same result with its own `minimum`.
    """
    side, other_side = frame_size[axis], frame_size[1 - axis]
    side = minimum(side, (side * max_size[1 - axis] + other_side - 1) // other_side)
    rounded_side = (side + (NATIVE_SIZE_MULTIPLE - 1)) // NATIVE_SIZE_MULTIPLE
    return minimum(rounded_side * NATIVE_SIZE_MULTIPLE, max_size[axis])


@functools.lru_cache(maxsize=1024)
def compute_letterbox(
    frame_size: Size, model_size: Size, fit: str, size_multiple: int | None = None
) -> LetterboxTransform:
    """Fit `frame_size` into `model_size`. With `size_multiple`, pad only to its next multiple."""
    if fit == "stretch":
        return LetterboxTransform(frame_size, model_size, (0, 0), model_size)
    if fit == "unpadded":  # The rounding matches the transformers library.
        width, height = (
            min(
                min(model_size) * side // min(frame_size),
                max(round(max(model_size) * side / max(frame_size)), 1),
            )
            for side in frame_size
        )
        size = (width, height)
        return LetterboxTransform(frame_size, size, (0, 0), size)
    if fit == "native":
        width, height = (compute_native_side(frame_size, model_size, axis) for axis in (0, 1))
        return LetterboxTransform(frame_size, (width, height), (0, 0), (width, height))
    scale = min(model_size[0] / frame_size[0], model_size[1] / frame_size[1])
    width, height = (max(round(side * scale), 1) for side in frame_size)
    input_size = model_size
    if size_multiple:
        input_size = (
            min(width + -width % size_multiple, model_size[0]),
            min(height + -height % size_multiple, model_size[1]),
        )
    offset = (
        ((input_size[0] - width) // 2, (input_size[1] - height) // 2) if fit == "centre" else (0, 0)
    )
    return LetterboxTransform(frame_size, (width, height), offset, input_size)
