"""Postprocesses the outputs of an unmodified model, whose graph may resize or rescale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from boxwright.core.detections import Detections
from boxwright.core.geometry import LetterboxTransform, Size, compute_letterbox
from boxwright.core.head import Head
from boxwright.core.input_spec import InputSpec
from boxwright.inference.postprocessor import HeadTensors, Postprocessor


def map_transform_to_head(
    transform: LetterboxTransform, input_spec: InputSpec, head: Head
) -> LetterboxTransform:
    """Convert the frame-to-input `transform` to one from the frame to `head`'s coordinates."""
    resize = input_spec.graph_resize
    if input_spec.has_frame_coordinates(head):
        # The model received the frame size, and scaled its entire input, with padding, to it.
        return _compose_transforms(
            transform, compute_letterbox(transform.input_size, transform.frame_size, "stretch")
        )
    if resize is None or (head.has_pixel_boxes and resize.restores_boxes):
        return transform
    return _compose_transforms(
        transform, compute_letterbox(transform.input_size, resize.network_size, resize.fit)
    )


def _compose_transforms(
    first: LetterboxTransform, second: LetterboxTransform
) -> LetterboxTransform:
    """Return `first` followed by `second`. The result has fractional coordinates."""
    scale = np.divide(second.resized_size, second.frame_size)
    resized_size, offset = scale * first.resized_size, scale * first.offset + second.offset
    return LetterboxTransform(
        first.frame_size, tuple(resized_size), tuple(offset), second.input_size
    )


class ResizingPostprocessor(Postprocessor):
    """For a graph with a resize. Callers pass sizes and transforms of the model's input."""

    def match_outputs(self, outputs: Any, input_size: Size) -> HeadTensors:
        resize = self.spec.input.graph_resize
        return super().match_outputs(outputs, resize.network_size if resize else input_size)

    def postprocess(
        self,
        tensors: HeadTensors,
        transforms: Sequence[LetterboxTransform],
        network_transforms: Sequence[LetterboxTransform] | None = None,
    ) -> list[Detections]:
        mapped = [
            map_transform_to_head(transform, self.spec.input, tensors.head)
            for transform in transforms
        ]
        return super().postprocess(tensors, mapped)
