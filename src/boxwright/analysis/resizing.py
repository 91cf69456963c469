"""Reads a resize inside the graph, and removes it so that each frame is resampled only once."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import get_args

import numpy as np

from boxwright.analysis.box_fit import generate_corner_candidates
from boxwright.analysis.preprocessing import probe_preprocessing
from boxwright.analysis.probe_result import ProbeResult, create_input_port, read_input_spec
from boxwright.analysis.tail import Tail, create_random_maps
from boxwright.backends.probe import CannotRunError, Probe
from boxwright.core.errors import Error
from boxwright.core.geometry import LetterboxTransform, Size, compute_letterbox
from boxwright.core.input_spec import GraphResize, InputSpec, ResizeFit
from boxwright.core.spec import Spec
from boxwright.graph import structure
from boxwright.graph.base import Graph, Subgraph

_PROBE_SIZES = ((400, 240), (272, 336))
_GEOMETRY_OPS = frozenset({"Resize", "Upsample", "Pad"})
_MIN_SIZE_RATIO = 1.5  # Between the two box ranges that `are_boxes_restored` compares.


def probe_resize(graph: Graph, input_spec: InputSpec) -> GraphResize | None:
    """Returns None if the network sees each input pixel at its own coordinates."""
    if not any(node.op in _GEOMETRY_OPS for node in structure.find_preprocessing_nodes(graph)):
        return None
    sizes = _PROBE_SIZES if input_spec.resizable else (input_spec.size,)
    transforms = [_probe_placement(graph, input_spec, size) for size in sizes]
    if all(map(_keeps_coordinates, transforms)):
        return None
    input_size = None if input_spec.resizable else input_spec.size
    if len({transform.input_size for transform in transforms}) > 1:
        # The network's size follows the input's, so one input size is chosen.
        scales = [transform.resized_size[0] / transform.frame_size[0] for transform in transforms]
        scale = scales[0] if math.isclose(*scales, rel_tol=0.01) else 1
        input_size = (round(input_spec.size[0] / scale), round(input_spec.size[1] / scale))
        transforms = [_probe_placement(graph, input_spec, input_size)]
    for fit in get_args(ResizeFit):
        if all(_matches_fit(transform, fit) for transform in transforms):
            return GraphResize(transforms[0].input_size, fit, input_size)
    raise create_geometry_error(input_spec)


def _probe_placement(graph: Graph, input_spec: InputSpec, size: Size) -> LetterboxTransform:
    preprocessing = probe_preprocessing(graph, input_spec, size)
    if preprocessing is None:
        return LetterboxTransform(size, size, (0, 0), size)
    if preprocessing.transform is None:
        raise create_geometry_error(input_spec)
    return preprocessing.transform


def _keeps_coordinates(transform: LetterboxTransform) -> bool:
    margins = np.subtract(transform.input_size, transform.resized_size)
    is_convolution_padding = margins.max() <= 2 * structure.MAX_CONVOLUTION_PADDING
    return transform.resized_size == transform.frame_size and bool(
        transform.offset == (0, 0) or is_convolution_padding
    )


def _matches_fit(transform: LetterboxTransform, fit: str) -> bool:
    """Implementations round the resized size and the padding differently."""
    return np.allclose(
        transform,
        compute_letterbox(transform.frame_size, transform.input_size, fit),
        rtol=0,
        atol=1,
    )


def create_geometry_error(input_spec: InputSpec) -> Error:
    return Error(
        f"The graph crops, flips or offsets its input {input_spec.name} before the first "
        "convolution; expected a stretch or a letterbox. Export the model without that step, or "
        "describe it in a complete Spec file and pass that with --spec."
    )


def remove_resize(graph: Graph, resize: GraphResize) -> None:
    """Mutates `graph` to take an input of `resize.network_size` without resampling."""
    input_spec = read_input_spec(graph, None)
    nodes = [node for node in structure.find_preprocessing_nodes(graph) if node.op in _GEOMETRY_OPS]
    graph.bypass_nodes(nodes, (input_spec.batch, *input_spec.get_shape(resize.network_size)[1:]))


def copy_without_resize(graph: Graph, resize: GraphResize) -> Graph:
    """Returns a copy without the resize, and checks that no other node resizes or pads."""
    copy, size = graph.copy(), resize.network_size
    remove_resize(copy, resize)
    input_spec = read_input_spec(copy, None)
    if _probe_placement(copy, input_spec, size) != compute_letterbox(size, size, "stretch"):
        raise create_geometry_error(input_spec)
    return copy


def are_boxes_restored(graph: Graph, spec: Spec, resize: GraphResize) -> bool | None:
    """Whether `graph`, with its resize, scales its boxes back to the pixels of its input.

    Random head tensors spread boxes over the whole image, so the range of their centers shows the
    coordinate space. Returns None if the model returns no boxes for them.
    """
    head, network_size = spec.outputs, np.array(resize.network_size)
    if head is None or not head.has_pixel_boxes:
        return False
    input_spec = read_input_spec(graph, resize.input_size or resize.network_size)
    if input_spec.resizable and np.abs(np.log(input_spec.size / network_size)).max() < math.log(
        _MIN_SIZE_RATIO
    ):
        input_spec = replace(input_spec, size=(input_spec.size[0] * 2, input_spec.size[1] * 2))
    input_spec = replace(input_spec, divisor=spec.input.divisor)
    box, scores = head.views[0].box, head.views[0].scores
    names = list(dict.fromkeys((box.tensor, scores.tensor)))
    try:
        feature_maps = () if structure.has_decoder(graph) else structure.find_head_maps(graph)
        probe_result = ProbeResult(graph, input_spec, feature_maps)
        if feature_maps:
            outputs = Tail(probe_result, names)(create_random_maps(probe_result, 1))
        else:
            probe = Probe(graph.extract(Subgraph([create_input_port(input_spec)], names)))
            outputs = probe({input_spec.name: probe_result.input_tensor})
    except CannotRunError:
        return None
    values = outputs[box.tensor].astype(np.float32)
    if not box.layout.startswith("rows"):
        values = values[0].reshape(box.columns, -1).T
    rows = values.reshape(-1, box.columns)[:, box.start : box.start + 4]
    corners_by_form = {
        form: corners
        for form, is_normalized, corners in generate_corner_candidates(rows, input_spec.size)
        if not is_normalized
    }
    corners = corners_by_form[head.box_form][(rows > 0).any(1)]
    if not len(corners):
        return None
    centers = (corners[:, :2] + corners[:, 2:]) / 2
    extent = np.quantile(centers, (0.1, 0.9), axis=0).sum(0).clip(1)
    input_error, network_error = (
        np.abs(np.log(extent / size)).sum() for size in (input_spec.size, network_size)
    )
    return bool(input_error < network_error)
