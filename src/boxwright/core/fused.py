"""The settings that a fused model stores in its metadata."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from boxwright.core.geometry import Size
from boxwright.core.pixel_formats import FORMATS
from boxwright.core.selection import Selection

METADATA_KEY = "boxwright"
NETWORK_INPUT = "images"


@dataclass(frozen=True)
class Fusion:
    """The field names are JSON keys. None means a dynamic size or batch, or no candidate limit.

    Attributes:
        frame_format: None if the model has no preprocessing.
        nms: The NMS implementation. "unneeded" is for an NMS-free head.
        rows: The number of rows in each output.
        threshold_inputs: Which of conf and iou are model inputs.
        says_if_exact: Whether the model has the `exact` output.
        multiple: The multiple that the network input is padded to, if it follows the frame shape.
        canvas: The size of the network input inside the model.
    """

    target: str
    frame_format: Literal["bgr", "rgb", "bgra", "rgba", "grey", "nv12"] | None
    frame_size: Size | None
    matrix: Literal["bt601", "bt709", "bt2020"]
    range: Literal["limited", "full"]
    input_dtype: Literal["uint8", "float32"]
    batch: int | None
    selection: Selection
    classes: tuple[int, ...]
    nms: Literal["operator", "static", "plugin", "none", "unneeded"]
    rows: int
    candidates: int | None
    rounds: int | None
    threshold_inputs: tuple[Literal["conf", "iou"], ...]
    says_if_exact: bool
    multiple: int | None
    canvas: Size | None = None

    def get_frame_shapes(self, batch: Any, size: Size | None = None) -> dict[str, tuple[Any, ...]]:
        """Return the shape of each frame input, by name. A dynamic axis is a string."""
        size = size or self.frame_size
        width, height = size or ("width", "height")
        if self.frame_format != "nv12":
            return {
                "frame": (
                    batch,
                    height,
                    width,
                    FORMATS[self.frame_format or ""].planes[0].pixel_bytes,
                )
            }
        chroma_shape = (
            ((size[1] + 1) // 2, (size[0] + 1) // 2) if size else ("half_height", "half_width")
        )
        return {"y": (batch, height, width, 1), "uv": (batch, *chroma_shape, 2)}
