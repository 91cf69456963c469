"""Probes the nodes before the first convolution for their effect on pixel values and positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from boxwright.backends.probe import CannotRunError, Probe
from boxwright.core.errors import Error
from boxwright.core.geometry import LetterboxTransform, Size
from boxwright.core.input_spec import InputSpec
from boxwright.graph import structure
from boxwright.graph.base import Graph, Node, Port, Subgraph, get_shape_name

# Per-channel constants that identify a channel order. Each is listed for RGB.
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_KNOWN_MEANS = (_IMAGENET_MEAN, _IMAGENET_MEAN * 255)
_MEAN_TOLERANCE = 0.02
# Left, top, right and bottom as fractions. It is off-center, so a flip or a crop moves it.
_MARKER_BOX = np.array([0.125, 0.25, 0.5, 0.875])
_UINT8_INTENSITY = 100


@dataclass(frozen=True)
class Preprocessing:
    """The network receives `matrix @ pixel + bias` for each pixel of the model's input.

    Attributes:
        matrix: [network channel, input channel].
        transform: The image's position in the network's input. None if it is cropped or flipped.
        pad_value: The input value that equals the padding, if there is padding.
    """

    matrix: np.ndarray
    bias: np.ndarray
    transform: LetterboxTransform | None
    pad_value: float | None = None

    @property
    def gain(self) -> float:
        return float(np.median(np.abs(self.matrix.sum(1))))

    @property
    def mean(self) -> np.ndarray:
        """The pixel that maps to zero, in the units and channel order of the model's input."""
        return np.linalg.lstsq(self.matrix, -self.bias)[0]

    @property
    def subtracts_mean(self) -> bool:
        return bool(np.abs(self.mean).max() > 1e-3)

    @property
    def reverses_channels(self) -> bool:
        return np.abs(self.matrix).argmax(1).tolist() == [2, 1, 0]

    @property
    def channels(self) -> Literal["rgb", "bgr"] | None:
        """The input's channel order, where a known mean or luma weights show it."""
        if self.matrix.shape[1] != 3:
            return None
        first, green, last = self.matrix[0]
        if green > max(first, last) > 2 * min(first, last) > 0:  # Red has the larger luma weight.
            return "rgb" if first > last else "bgr"
        for mean in _KNOWN_MEANS:
            if np.allclose(self.mean, mean, _MEAN_TOLERANCE):
                return "rgb"
            if np.allclose(self.mean, mean[::-1], _MEAN_TOLERANCE):
                return "bgr"
        return None


def probe_preprocessing(graph: Graph, input_spec: InputSpec, size: Size) -> Preprocessing | None:
    """Runs inputs of `size`. Returns None if the graph has no per-pixel preprocessing."""
    nodes = structure.find_preprocessing_nodes(graph)
    if not nodes:
        return None
    if any(node.op.startswith(("NV12to", "I420to")) for node in nodes):
        raise Error(
            f"The input {input_spec.name} holds YUV planes; expected RGB, BGR or gray pixels. "
            "Export the model without its color conversion, and use "
            "boxwright fuse --frame-format nv12."
        )
    port = Port(
        input_spec.name, input_spec.get_shape(size, input_spec.batch or 1), input_spec.dtype
    )
    try:
        if (last_image := _find_last_image(graph, port, nodes)) is None:
            return None
        name, channel_axis = last_image
        probe = Probe(graph.extract(Subgraph([port], [name], skip_quantization=True)))
        intensity = _UINT8_INTENSITY if input_spec.dtype == "uint8" else 1

        def run_on_box(channels: int | slice, box: Sequence[int]) -> np.ndarray:
            """Returns [channel, y, x] for a black input with `box` set to `intensity`."""
            tensor = np.zeros(np.array(port.shape), port.dtype)
            planar = tensor if input_spec.layout == "nchw" else tensor.transpose(0, 3, 1, 2)
            planar[:, channels, box[1] : box[3], box[0] : box[2]] = intensity
            result = probe({port.name: tensor})[name]
            return np.moveaxis(result, channel_axis, 1)[0].astype(np.float32)

        black_output = run_on_box(0, (0, 0, 0, 0))
        channel_count = 1 if input_spec.channels == "grey" else 3
        responses = [
            run_on_box(index, (0, 0, *size)) - black_output for index in range(channel_count)
        ]
        marker_box = np.rint(_MARKER_BOX * (size * 2)).astype(int)
        marker_response = run_on_box(slice(None), marker_box.tolist()) - black_output
    except CannotRunError:
        return None
    if (image_box := _find_changed_box(np.sum(responses, 0))) is None:
        return None  # Per-image standardization maps every uniform input to the same values.
    offset, resized_size = image_box[:2], image_box[2:] - image_box[:2]
    x, y = offset + resized_size // 2
    matrix = np.stack([response[:, y, x] for response in responses], 1) / intensity
    input_size = (black_output.shape[2], black_output.shape[1])
    transform = LetterboxTransform(
        size, tuple(resized_size.tolist()), tuple(offset.tolist()), input_size
    )

    scale = np.tile(resized_size / size, 2)
    actual_box, expected_box = (
        _find_changed_box(marker_response),
        marker_box * scale + np.tile(offset, 2),
    )
    if actual_box is None or (np.abs(actual_box - expected_box) > 1.5 + scale).any():
        return Preprocessing(matrix, black_output[:, y, x], None)
    pad_value = None
    if transform.resized_size != input_size:
        padding = black_output[:, 0, 0] if offset.any() else black_output[:, -1, -1]
        pad_value = float(np.linalg.lstsq(matrix, padding - black_output[:, y, x])[0].mean())
    return Preprocessing(matrix, black_output[:, y, x], transform, pad_value)


def _find_last_image(graph: Graph, port: Port, nodes: list[Node]) -> tuple[str, int] | None:
    """The last image tensor on every path to the first convolution, and its channel axis."""
    names = [
        node.outputs[0]
        for index, node in enumerate(nodes)
        if _is_only_live_tensor(graph, node.outputs[0], nodes[index + 1 :])
    ]
    probe = Probe(graph.extract(Subgraph([port], [], names, skip_quantization=True)))
    shapes = probe({port.name: np.zeros(np.array(port.shape), port.dtype)})
    for name in reversed(names):
        shape = shapes[get_shape_name(name)].tolist()
        axes = [axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)]
        if axes:
            return name, axes[0]
    return None


def _is_only_live_tensor(graph: Graph, name: str, later_nodes: list[Node]) -> bool:
    available = {name, *(output for node in later_nodes for output in node.outputs)}
    return all(available.issuperset(graph.get_activation_inputs(node)) for node in later_nodes)


def _find_changed_box(difference: np.ndarray) -> np.ndarray | None:
    """The corners around the values of [channel, y, x] that exceed half of the maximum."""
    magnitude = np.nan_to_num(np.abs(difference).sum(0), posinf=0)
    is_changed = magnitude > magnitude.max() / 2
    columns, rows = (np.flatnonzero(is_changed.any(axis)) for axis in (0, 1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) if rows.size else None
