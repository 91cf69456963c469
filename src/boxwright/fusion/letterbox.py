"""The letterbox arithmetic as graph nodes, for a frame size that is known only at run time."""

from typing import Any

import numpy as np

from boxwright.core.formulas import maximum, minimum
from boxwright.core.geometry import LetterboxTransform, Size, compute_native_side


def build_letterbox_transform(
    frame_size: tuple[Any, Any], model_size: Size, fit: str, size_multiple: int | None
) -> LetterboxTransform:
    """The symbolic form of `compute_letterbox`.

    `frame_size` is (width, height) as int64 Values of shape [1]. So is each number in the result
    that depends on it.
    """
    if fit == "stretch":
        return LetterboxTransform(frame_size, model_size, (0, 0), model_size)
    resized_size: Any
    if fit == "native":
        resized_size = [compute_native_side(frame_size, model_size, i, minimum) for i in (0, 1)]
        return LetterboxTransform(frame_size, resized_size, (0, 0), resized_size)
    sides = [side.astype(np.float32) for side in frame_size]
    if fit == "unpadded":
        by_short_side = [side * min(model_size) // minimum(*frame_size) for side in frame_size]
        by_long_side = [np.rint(side * max(model_size) / maximum(*sides)) for side in sides]
        resized_size = [
            np.minimum(by_short_side[i], np.maximum(by_long_side[i], 1).astype(np.int64))
            for i in (0, 1)
        ]
        return LetterboxTransform(frame_size, resized_size, (0, 0), resized_size)
    # Scale each side by the other side's ratio, then clamp. Dividing last keeps halves exact.
    scaled_size = [
        np.minimum(sides[i] * model_size[1 - i] / sides[1 - i], model_size[i]) for i in (0, 1)
    ]
    resized_size = [np.maximum(np.rint(side), 1).astype(np.int64) for side in scaled_size]
    input_size: Any = model_size
    if size_multiple:
        input_size = [
            np.minimum((side + (size_multiple - 1)) // size_multiple * size_multiple, limit)
            for side, limit in zip(resized_size, model_size, strict=True)
        ]
    offset: Any = [(input_size[i] - resized_size[i]) // 2 if fit == "centre" else 0 for i in (0, 1)]
    return LetterboxTransform(frame_size, resized_size, offset, input_size)
