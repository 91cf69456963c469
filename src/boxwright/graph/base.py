"""A common graph interface for ONNX and OpenVINO IR, with ONNX operator names."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxwright.core.input_spec import SideInput
from boxwright.core.protocols import SerializedModel

CONVOLUTION_OPS = frozenset({"Conv", "ConvInteger", "QLinearConv", "FusedConv", "ConvTranspose"})
QUANTIZATION_OPS = frozenset({"QuantizeLinear", "DequantizeLinear", "FakeQuantize"})
# Metadata that a conversion records: its source was quantized, or had a postprocessing operator.
DEQUANTIZED_KEY, POSTPROCESS_KEY = "boxwright_dequantized", "boxwright_postprocess"


class Port(NamedTuple):
    """A graph input or output. None in `shape` marks a dynamic dimension."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


@dataclass(eq=False)
class Node:
    """An operator. `native` is the underlying NodeProto or OpenVINO node."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    native: Any = field(repr=False)


class SymbolicDim(NamedTuple):
    """A dimension: `numerator` * prod(input_shape[i] for i in `input_axes`) / `denominator`."""

    numerator: int
    input_axes: tuple[int, ...] = ()
    denominator: int = 1


class ShapeRewrite(NamedTuple):
    """Replaces the shape tensor at `node.inputs[input_index]` with `dims`."""

    node: Node
    input_index: int
    dims: tuple[SymbolicDim, ...]


@dataclass(frozen=True)
class Subgraph:
    """A part of a graph to extract as a standalone model.

    Attributes:
        inputs: Tensors that become inputs.
        outputs: Tensors that become outputs.
        shape_outputs: Tensors whose shapes are also output, named by `get_shape_name`.
        constants: Tensors to replace with these values.
        rewrites: Shape inputs to compute from the shape of `inputs[0]`.
        skip_quantization: Whether to bypass the quantization of activations.
        float32_ports: Float16 inputs and outputs to expose as float32.
        peak_outputs: Tensors whose maximum magnitudes are also output, named by `get_peak_name`.
    """

    inputs: Sequence[Port]
    outputs: Sequence[str]
    shape_outputs: Sequence[str] = ()
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    rewrites: Sequence[ShapeRewrite] = ()
    skip_quantization: bool = False
    float32_ports: frozenset[str] = frozenset()
    peak_outputs: Sequence[str] = ()


def get_side_input_indices(
    side_input: SideInput, spatial_axes: tuple[int, int]
) -> tuple[list[int], list[int]]:
    """Return the indices that gather a side input's values, and those that gather its shape.

    Both index `[*image_shape, 1, 2]`, so index 4 selects the constant 1, and index 5 selects 2.
    """
    value_indices = {"width_height": spatial_axes[::-1], "height_width": spatial_axes}.get(
        side_input.holds, (4,)
    )
    return list(value_indices), [0, *spatial_axes] if side_input.holds == "pixel_mask" else [0, 5]


def get_peak_name(tensor: str) -> str:
    return f"{tensor}/boxwright_peak"


def get_shape_name(tensor: str) -> str:
    return f"{tensor}/boxwright_shape"


class Graph(ABC):
    """`nodes` are in topological order. `files` are all of the model's source files."""

    nodes: list[Node]
    inputs: list[Port]
    outputs: list[Port]
    metadata: dict[str, str]
    files: list[Path]
    side_inputs: tuple[SideInput, ...] = ()

    @abstractmethod
    def get_stored_value(self, tensor: str) -> np.ndarray | None:
        """Return the value of an initializer or a Constant node, or None for a computed tensor."""

    @abstractmethod
    def find_unused_constants(self) -> dict[str, np.ndarray]:
        """Return the initializers that have no consumer."""

    @abstractmethod
    def get_resize_sizes_input(self, node: Node) -> tuple[int, Sequence[int] | None] | None:
        """Return the index and the axes of a Resize's `sizes` input, or None if it uses scales."""

    @abstractmethod
    def inline_side_inputs(
        self, image_name: str, spatial_axes: tuple[int, int], side_inputs: Sequence[SideInput]
    ) -> None:
        """Compute `side_inputs` from the image's shape. `spatial_axes` is (height, width)."""

    @abstractmethod
    def copy(self) -> Graph:
        """Return a graph that can be mutated independently. Weights are shared."""

    @abstractmethod
    def bypass_nodes(self, nodes: Sequence[Node], input_shape: Sequence[int | None]) -> None:
        """Replace each of `nodes` with its first input, and set the model's input shape."""

    def has_reversed_weights(self, convolution: Node) -> bool:
        """Whether a converter recorded that it folded a channel reversal into the weights."""
        return False

    @abstractmethod
    def has_nested_nms(self) -> bool:
        """Whether a loop's body applies NMS, as TensorFlow's models do for each frame."""

    @property
    def is_dequantized(self) -> bool:
        """Whether its float constants were stored as integers, and so have rounding errors."""
        return DEQUANTIZED_KEY in self.metadata

    def _clear_cached_properties(self) -> None:
        for name in ("producer", "consumers", "activations"):
            vars(self).pop(name, None)

    @abstractmethod
    def serialize(self) -> SerializedModel: ...

    @abstractmethod
    def extract_model(self, subgraph: Subgraph) -> Any:
        """Return `subgraph` as an ONNX or an OpenVINO model."""

    @abstractmethod
    def extract(self, subgraph: Subgraph) -> SerializedModel: ...

    def get_constant(self, tensor: str) -> np.ndarray | None:
        """Like `get_stored_value`, but looks through Cast and Identity nodes."""
        node = self.producer.get(tensor)
        if node is not None and node.op in ("Cast", "Identity"):
            return self.get_constant(node.inputs[0])
        return self.get_stored_value(tensor)

    @functools.cached_property
    def producer(self) -> dict[str, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @functools.cached_property
    def consumers(self) -> dict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                consumers[tensor].append(node)
        return consumers

    @functools.cached_property
    def activations(self) -> set[str]:
        """Tensors computed from input values, unlike constants, shapes and quantization scales."""
        return self.find_downstream_tensors(port.name for port in self.inputs)

    def find_downstream_tensors(self, tensors: Iterable[str]) -> set[str]:
        """Return `tensors` and every tensor that depends on their values."""
        reached = set(tensors)
        for node in self.nodes:
            if node.op not in ("Shape", "Size") and not reached.isdisjoint(node.inputs):
                reached.update(node.outputs[: 1 if node.op == "DynamicQuantizeLinear" else None])
        return reached

    def find_upstream_nodes(
        self, tensors: Iterable[str], stop: Callable[[str], bool] | None = None
    ) -> list[Node]:
        """Return the ancestors of `tensors` in topological order, up to where `stop` is true."""
        required, nodes = set(tensors), []
        for node in reversed(self.nodes):
            if any(name in required and not (stop and stop(name)) for name in node.outputs):
                nodes.append(node)
                required.update(node.inputs)
        return nodes[::-1]

    def find_nchw_source(self, tensor: str) -> str:
        """Return the tensor of which `tensor` is the NHWC transpose, or else `tensor`."""
        node = self.producer.get(tensor)
        while node is not None and node.op in ("Identity", "Cast"):
            node = self.producer.get(node.inputs[0])
        is_transpose = node is not None and list(node.attributes.get("perm", ())) == [0, 2, 3, 1]
        return node.inputs[0] if node and is_transpose else tensor

    def get_activation_inputs(self, node: Node) -> list[str]:
        """Return the inputs of `node` that are in `activations`."""
        return [tensor for tensor in node.inputs if tensor in self.activations]

    def find_subgraph_nodes(self, subgraph: Subgraph) -> list[Node]:
        boundary = {port.name for port in subgraph.inputs} | set(subgraph.constants)
        return self.find_upstream_nodes(
            [*subgraph.outputs, *subgraph.shape_outputs, *subgraph.peak_outputs],
            boundary.__contains__,
        )

    def is_activation_quantizer(self, node: Node) -> bool:
        return node.op in QUANTIZATION_OPS and node.inputs[0] in self.activations
