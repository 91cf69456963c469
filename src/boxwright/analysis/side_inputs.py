"""Replaces a model's non-image inputs with nodes that compute them, leaving one input."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.backends.probe import Probe
from boxwright.core import records
from boxwright.core.input_spec import SideInput
from boxwright.graph.base import Graph, Port

_PROBE_SIDE = 640


def resolve_side_inputs(graph: Graph, overrides: Any = None) -> None:
    """Sets the frame size to the network's input size, so that boxes are in network pixels.

    `overrides` is a Spec file's side_inputs. A graph with an unrecognized input is not changed.
    """
    image_ports = [
        port for port in graph.inputs if len(port.shape) == 4 and _find_channel_axis(port)
    ]
    other_ports = [port for port in graph.inputs if port not in image_ports[:1]]
    if not image_ports or not other_ports:
        return
    if overrides:
        side_inputs = records.deserialize_value(
            tuple[SideInput, ...], overrides, "spec.input.side_inputs"
        )
    else:
        output_names = [port.name for port in graph.outputs]
        side_inputs = tuple(
            replace(
                side_input,
                is_used=not graph.find_downstream_tensors([side_input.name]).isdisjoint(
                    output_names
                ),
            )
            for side_input in filter(
                None, (_classify_side_input(port, other_ports) for port in other_ports)
            )
        )
    if {side_input.name for side_input in side_inputs} == {port.name for port in other_ports}:
        side_inputs = (
            side_inputs if overrides else _probe_size_order(graph, image_ports[0], side_inputs)
        )
        graph.inline_side_inputs(
            image_ports[0].name,
            (1, 2) if _find_channel_axis(image_ports[0]) == 3 else (2, 3),
            side_inputs,
        )


def _find_channel_axis(port: Port) -> int | None:
    return next((axis for axis in (1, 3) if port.shape[axis] in (1, 3)), None)


def _classify_side_input(port: Port, other_ports: list[Port]) -> SideInput | None:
    """Paddle's side inputs are floats: the size and then the scales, or only the scales."""
    if len(port.shape) == 3 and port.shape[2] not in (2, 4):
        return SideInput(port.name, "pixel_mask", port.dtype)
    if len(port.shape) != 2 or port.shape[1] not in (2, None):
        return None
    if np.dtype(port.dtype).kind in "iu":
        return SideInput(port.name, "width_height", port.dtype)
    scale_ports = [other for other in other_ports if "scale" in other.name.lower()]
    is_size = any(word in port.name.lower() for word in ("size", "shape"))
    is_scale = port in (scale_ports or other_ports[-1:]) and not is_size
    return SideInput(port.name, "scales_yx" if is_scale else "height_width", port.dtype)


def _probe_size_order(graph: Graph, image_port: Port, side_inputs: tuple[SideInput, ...]) -> Any:
    """Exports differ in (width, height) order. A run with a frame size of (1, 1000) shows it."""
    if len(side_inputs) > 1 or "width" not in side_inputs[0].holds:
        return side_inputs
    shape = [image_port.shape[0] or 1, *(length or _PROBE_SIDE for length in image_port.shape[1:])]
    sizes = np.tile(np.array([1, 1000], side_inputs[0].dtype), (shape[0], 1))
    outputs = Probe(graph.serialize())(
        {image_port.name: np.ones(shape, image_port.dtype), side_inputs[0].name: sizes}
    )
    for boxes in outputs.values():
        if boxes.size and boxes.shape[-1:] == (4,):
            is_narrow = np.abs(boxes[..., ::2]).sum() < np.abs(boxes[..., 1::2]).sum()
            return (replace(side_inputs[0], holds="width_height" if is_narrow else "height_width"),)
    return side_inputs
