"""Runs a model's body once, to record its head's feature maps and every tensor's shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.analysis.preprocessing import Preprocessing
from boxwright.backends.probe import Probe
from boxwright.core.errors import Error
from boxwright.core.geometry import Size
from boxwright.core.input_spec import InputSpec
from boxwright.graph import structure
from boxwright.graph.base import Graph, Port, Subgraph, get_shape_name

DEFAULT_SIZE = (640, 640)

# The median filter of a first convolution has a norm of at most 0.07 in models trained on 0 to 255,
# and at least 0.28 in those trained on normalized pixels. This is their geometric mean.
_NORMALIZED_FILTER_NORM = 0.14
_MAX_DUMMY_SIDE = 32
_FIXED_SIZE_OPS = frozenset({"Reshape", "Flatten", "Gemm", "MatMul", "Resize"})
_MIN_RESCALING = 20  # A graph that divides by 58 or 255, or multiplies so, shows its input's range.
_MAX_NORMALIZED_MEAN = 2
_SAMPLED_SIDE = 64  # 64x64 cells estimate a norm to within a few percent.


def read_input_spec(graph: Graph, size: Size | None) -> InputSpec:
    """Returns the InputSpec that the input port declares. `size` fills in dynamic axes."""
    description = ", ".join(f"{port.name} {list(port.shape)} {port.dtype}" for port in graph.inputs)
    if len(graph.inputs) != 1 or len(graph.inputs[0].shape) != 4:
        raise Error(
            f"This model's inputs are {description or 'empty'}; expected one image batch, such as "
            "[1, 3, 640, 640], and optionally image sizes or a mask. Check the model path."
        )
    name, shape, dtype = graph.inputs[0]
    is_nhwc = shape[1] not in (1, 3) and shape[3] in (1, 3)
    channel_count, height, width = (shape[3], *shape[1:3]) if is_nhwc else shape[1:]
    if channel_count not in (1, 3, None) or dtype not in ("float32", "float16", "uint8"):
        raise Error(
            f"This model's input is {description}; expected 1 or 3 channels of float32, float16 or "
            "uint8. Check the model path."
        )
    if _has_dummy_size(graph, height, width):
        shape, height, width = (None,), None, None
    default_size = size or _read_exported_size(graph) or DEFAULT_SIZE
    return InputSpec(
        name,
        (width or default_size[0], height or default_size[1]),
        "grey" if channel_count == 1 else "rgb",
        layout="nhwc" if is_nhwc else "nchw",
        dtype=dtype,  # type: ignore[arg-type]
        batch=shape[0],
        resizable=width is None and height is None,
        side_inputs=graph.side_inputs,
    )


def _has_dummy_size(graph: Graph, height: int | None, width: int | None) -> bool:
    """Whether a fully convolutional model declares the tiny input that it was traced with."""
    return (
        0 < (height or 0) <= _MAX_DUMMY_SIDE
        and 0 < (width or 0) <= _MAX_DUMMY_SIDE
        and any(node.op == "ConvTranspose" for node in graph.nodes)
        and not any(node.op in _FIXED_SIZE_OPS for node in graph.nodes)
    )


def _read_exported_size(graph: Graph) -> Size | None:
    text = graph.metadata.get("imgsz", "").strip("[]() ")
    sides = [int(side) for side in text.split(",") if side.strip().isdecimal()]
    return (sides[-1], sides[0]) if sides else None


def create_input_port(input_spec: InputSpec) -> Port:
    return Port(
        input_spec.name,
        input_spec.get_shape(input_spec.size, input_spec.batch or 1),
        input_spec.dtype,
    )


def create_noise_input(
    input_spec: InputSpec, size: Size, batch_size: int, seed: int = 0
) -> np.ndarray:
    """Returns mid-range noise in 8x8 blocks, divided by `input_spec.divisor`."""
    width, height = size
    shape = input_spec.get_shape((-(-width // 8), -(-height // 8)), batch_size)
    height_axis = 1 if input_spec.layout == "nhwc" else 2
    pixels = np.random.default_rng(seed).uniform(64, 192, shape)
    pixels = pixels.take(np.arange(height) // 8, height_axis).take(
        np.arange(width) // 8, height_axis + 1
    )
    return (pixels / input_spec.divisor).astype(input_spec.dtype)


class ProbeResult:
    """`feature_maps` are the values of the tensors at the cut, for the noise in `input_tensor`.

    `box_unit` is the (width, height) in network pixels that a normalized coordinate of 1 spans.
    """

    def __init__(
        self,
        graph: Graph,
        input_spec: InputSpec,
        cut: Sequence[str],
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.graph, self.input_spec, self.preprocessing = graph, input_spec, preprocessing
        self.box_unit: Any = input_spec.size
        port = create_input_port(input_spec)
        stem = structure.find_first_convolution(graph)
        output_names = (
            [structure.find_affine_output(graph, stem)] if stem and not cut else list(cut)
        )
        produced_names = (
            name for node in graph.find_upstream_nodes(output_names) for name in node.outputs
        )
        traced_names = [
            name for name in produced_names if graph.consumers.get(name) or name in output_names
        ]
        probe: Any = (
            Probe(graph.extract(Subgraph([port], output_names, traced_names)))
            if output_names
            else lambda _: {}
        )
        self.input_tensor = create_noise_input(input_spec, input_spec.size, input_spec.batch or 1)
        results = probe({port.name: self.input_tensor})
        self.shapes = {name: tuple(results[get_shape_name(name)].tolist()) for name in traced_names}
        self.shapes[port.name] = self.input_tensor.shape
        self.feature_maps = {name: results[name] for name in cut}
        self.output_shapes: dict[str, tuple[int, ...]] = {}  # Filled in when the tail runs.


def infer_input_scale(
    graph: Graph, input_spec: InputSpec, preprocessing: Preprocessing | None
) -> tuple[InputSpec, bool]:
    """Distinguishes a pixel range of 0 to 255 from 0 to 1 by the first layer's gain.

    Running the layer accounts for folded scales, batch norm and quantized weights alike. Also
    returns whether the divisor was measured, as opposed to assumed.
    """
    stem = structure.find_first_convolution(graph)
    if input_spec.dtype == "uint8" or stem is None:
        return replace(
            input_spec, divisor=1.0 if input_spec.dtype == "uint8" else 255.0
        ), stem is not None
    if preprocessing:
        has_byte_mean = preprocessing.mean.max() > _MAX_NORMALIZED_MEAN
        if has_byte_mean or preprocessing.gain < 1 / _MIN_RESCALING:
            return replace(input_spec, divisor=1.0), True
        if preprocessing.gain > _MIN_RESCALING:
            return replace(input_spec, divisor=255.0), True
    port, stem_input = (
        create_input_port(input_spec),
        structure.find_unquantized_tensor(graph, stem.inputs[0]),
    )
    zeros, ones = (np.full(np.array(port.shape), value, port.dtype) for value in (0, 1))
    if stem_input != port.name:
        preprocess = Probe(graph.extract(Subgraph([port], [stem_input], skip_quantization=True)))
        zeros, ones = (preprocess({port.name: image})[stem_input] for image in (zeros, ones))
    gain = np.median(np.abs(ones.astype(np.float32) - zeros))

    stem_output = structure.find_affine_output(graph, stem)
    layer = Subgraph(
        [Port(stem_input, zeros.shape, zeros.dtype.name)], [stem_output], skip_quantization=True
    )
    noise: Any = np.random.default_rng(0).uniform(
        0, 255 if zeros.dtype == np.uint8 else 1, zeros.shape
    )
    output = Probe(graph.extract(layer))({stem_input: noise.astype(zeros.dtype)})[stem_output]
    # A filter scales the deviation of white noise by its norm. Padding biases the border.
    interior = output[0, :, 1:-1, 1:-1] if min(output.shape[2:]) > 3 else output[0]
    interior = interior[:, :_SAMPLED_SIDE, :_SAMPLED_SIDE]
    norms = interior.astype(np.float64).reshape(len(interior), -1).std(1) / noise.std()
    nonzero_norms = norms[norms > norms.max() * 1e-4]
    is_normalized = (
        not nonzero_norms.size or gain * np.median(nonzero_norms) > _NORMALIZED_FILTER_NORM
    )
    return replace(input_spec, divisor=255.0 if is_normalized else 1.0), bool(nonzero_norms.size)
