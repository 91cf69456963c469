"""A network's image input, its preprocessing and its auxiliary inputs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.geometry import MAX_FRAME_PIXELS, Size, validate_size
from boxwright.core.head import Head

MAX_INPUT_SIDE = 8192
ResizeFit = Literal["stretch", "centre", "top_left"]


@dataclass(frozen=True)
class SideInput:
    """An auxiliary input: the frame size, the resize scales, or a mask of ones.

    `is_used` is false if no output depends on it.
    """

    name: str
    holds: Literal["width_height", "height_width", "scales_yx", "pixel_mask"]
    dtype: str = "float32"
    is_used: bool = True

    def compute_value(self, frame_size: Size, input_size: Size) -> np.ndarray:
        """Return the input's value for one frame, without the batch axis."""
        if self.holds == "pixel_mask":
            return np.ones(input_size[::-1], self.dtype)
        pair = np.divide(input_size, frame_size) if self.holds == "scales_yx" else frame_size
        return np.array(pair if self.holds == "width_height" else pair[::-1], self.dtype)


@dataclass(frozen=True)
class GraphResize:
    """A resize inside the graph, which brings the model's input to `network_size` by `fit`.

    Attributes:
        input_size: The size that the model's input must have. None if it takes any.
        restores_boxes: The model's outputs are in the pixels of its input, not of the network.
    """

    network_size: Size
    fit: ResizeFit = "stretch"
    input_size: Size | None = None
    restores_boxes: bool = False

    def __post_init__(self) -> None:
        validate_size(self.network_size, "graph_resize.network_size")
        validate_size(self.input_size or self.network_size, "graph_resize.input_size")


@dataclass(frozen=True)
class InputSpec:
    """The network takes (pixel / divisor - mean) / std. `mean` and `std` follow `channels`.

    `batch` is None if it is dynamic, and `resizable` means that `size` is. The `unpadded` fit keeps
    the aspect ratio, and `size` then limits the longer and the shorter side. The `native` fit
    stretches a frame to its own size rounded up to a multiple of 32, and `size` limits that.
    With `graph_resize`, the other fields describe the model without that resize.
    """

    name: str
    size: Size
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    divisor: float = 255.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    fit: Literal["centre", "top_left", "stretch", "unpadded", "native"] = "centre"
    pad: float = 114.0
    layout: Literal["nchw", "nhwc"] = "nchw"
    dtype: Literal["float32", "float16", "uint8"] = "float32"
    batch: int | None = 1
    resizable: bool = False
    side_inputs: tuple[SideInput, ...] = ()
    graph_resize: GraphResize | None = None

    def __post_init__(self) -> None:
        if not all(1 <= side <= MAX_INPUT_SIDE for side in self.size):
            raise Error(f"The input size is {self.size}; expected sides of 1 to {MAX_INPUT_SIDE}.")
        if not 0 < (self.batch or 1) * self.size[0] * self.size[1] <= MAX_FRAME_PIXELS:
            raise Error(
                f"The input is a batch of {self.batch:,} at {self.size[0]}x{self.size[1]}; "
                f"expected at most {MAX_FRAME_PIXELS // 10**6} megapixels in total. "
                "Export a smaller batch."
            )
        if min(self.divisor, *self.std) <= 0 or not 0 <= self.pad <= 255:
            raise Error(
                f"The input has divisor {self.divisor}, std {self.std} and pad {self.pad}; "
                "expected a positive divisor and std, and a pad from 0 to 255."
            )
        if self.fit in ("unpadded", "native") and not self.resizable:
            raise Error(
                f"fit is {self.fit!r}, which requires a resizable input. Choose another fit."
            )

    @property
    def is_padded(self) -> bool:
        return self.fit in ("centre", "top_left")

    @property
    def exported_size(self) -> Size:
        """The size to feed the unmodified model file."""
        resize = self.graph_resize
        return (resize.input_size or resize.network_size) if resize else self.size

    def has_frame_coordinates(self, head: Head) -> bool:
        """Whether the side inputs put the boxes of `head` in the frame's pixels."""
        return head.has_pixel_boxes and any(
            side.is_used and side.holds != "pixel_mask" for side in self.side_inputs
        )

    def reverse_channels(self) -> InputSpec:
        """Return the spec for the opposite channel order, with `mean` and `std` reversed."""
        if self.channels == "grey":
            return self
        channels: Literal["rgb", "bgr"] = "rgb" if self.channels == "bgr" else "bgr"
        return dataclasses.replace(
            self, channels=channels, mean=self.mean[::-1], std=self.std[::-1]
        )

    def to_body_input(self) -> InputSpec:
        """Return the spec of the extracted body, which takes float32 instead of float16."""
        return dataclasses.replace(self, dtype="uint8" if self.dtype == "uint8" else "float32")

    def to_uint8_nhwc(self) -> InputSpec:
        """Return the spec for an NPU that normalizes its input: uint8, channels-last."""
        unnormalized = InputSpec(
            self.name, self.size, self.channels, 1.0, fit=self.fit, pad=self.pad
        )
        return dataclasses.replace(unnormalized, layout="nhwc", dtype="uint8")

    def compute_gain_and_bias(self) -> tuple[list[float], list[float]]:
        """Return per-channel values such that the network input is pixel * gain + bias."""
        biases = [-mean / std for mean, std in zip(self.mean, self.std, strict=True)]
        return [1 / (self.divisor * std) for std in self.std], biases

    def get_shape(self, size: Size, batch_size: int = 1) -> tuple[int, int, int, int]:
        (width, height), channel_count = size, 1 if self.channels == "grey" else 3
        if self.layout == "nhwc":
            return batch_size, height, width, channel_count
        return batch_size, channel_count, height, width
