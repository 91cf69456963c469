"""Cuts a model at its head, makes its input size dynamic, and verifies the result."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from boxwright.analysis.probe_result import (
    ProbeResult,
    create_input_port,
    create_noise_input,
    read_input_spec,
)
from boxwright.backends.probe import CannotRunError, Probe
from boxwright.core.errors import Error
from boxwright.core.geometry import NATIVE_SIZE_MULTIPLE, Size
from boxwright.core.head import Head
from boxwright.core.input_spec import InputSpec
from boxwright.core.protocols import SerializedModel
from boxwright.core.spec import Spec
from boxwright.graph import dynamic_shapes
from boxwright.graph.base import Graph, Port, Subgraph

# INT8 kernels round differently from one compilation to the next. Reshape errors are far larger.
_RELATIVE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Body:
    """`subgraph` accepts multiples of `size_multiple`, or `fixed_size_reason` says why not."""

    subgraph: Subgraph
    serialized: SerializedModel
    size_multiple: int | None = None
    fixed_size_reason: str = ""


def extract_body(
    spec: Spec, graph: Graph, probe_result: ProbeResult | None, frame_shaped: bool
) -> Body:
    """Returns the model up to its cut, or the entire model if `spec.cut` is None.

    A `probe_result` for the same graph, input size and cut saves one run.
    """
    head = spec.head
    _validate_tensor_names(spec, head, graph)
    cut_names = head.tensor_names if spec.cut else ()
    declared_input = replace(read_input_spec(graph, spec.input.size), divisor=spec.input.divisor)
    _validate_input(spec.input, declared_input)
    port = create_input_port(declared_input)
    if spec.input.fit == "unpadded" and spec.cut is None:
        shape = declared_input.get_shape((None, None), declared_input.batch)  # type: ignore[arg-type]
        uncut_subgraph = Subgraph(
            [port._replace(shape=shape)],
            head.tensor_names,
            float32_ports=frozenset([port.name] * (port.dtype == "float16")),
        )
        return Body(uncut_subgraph, graph.extract(uncut_subgraph))
    if (
        probe_result is None
        or probe_result.graph is not graph
        or probe_result.input_spec.size != declared_input.size
        or set(cut_names) - set(probe_result.feature_maps)
    ):
        probe_result = ProbeResult(graph, declared_input, cut_names)
    dtypes = {io_port.name: io_port.dtype for io_port in (port, *graph.outputs)}
    dtypes |= {name: value.dtype.name for name, value in probe_result.feature_maps.items()}
    float16_ports = frozenset(
        name for name in (port.name, *head.tensor_names) if dtypes.get(name) == "float16"
    )
    static_subgraph, reason = Subgraph([port], head.tensor_names, float32_ports=float16_ports), ""
    size, is_resized = spec.input.size, spec.input.size != declared_input.size
    try:
        if frame_shaped and not is_resized and _has_normalized_priors(spec):
            raise dynamic_shapes.FixedShapeError("its priors are normalized to the input's size")
        if frame_shaped or is_resized or spec.input.fit == "native":
            if spec.cut is None or not spec.cut.gridded:
                raise dynamic_shapes.FixedShapeError("it cannot be cut at its head")
            body = _create_dynamic_body(spec, probe_result, static_subgraph)
            if (
                is_resized
                and any(side % (body.size_multiple or 1) for side in size)
                and not _runs_stretched(spec, body)
            ):
                raise dynamic_shapes.FixedShapeError(
                    f"its sides must be multiples of {body.size_multiple}"
                )
            return body
    except dynamic_shapes.FixedShapeError as cause:
        reason = str(cause)
    if spec.input.fit == "native":
        raise Error(
            f"fit is 'native', but this model cannot run at each frame's size, because {reason}. "
            "Pass a fixed size with --input-size."
        )
    if is_resized:
        raise Error(
            f"This model was exported at {declared_input.size[0]}x{declared_input.size[1]} "
            f"and cannot run at {size[0]}x{size[1]}, because {reason}. "
            "Change or omit input_size."
        )
    return Body(static_subgraph, graph.extract(static_subgraph), fixed_size_reason=reason)


def _has_normalized_priors(spec: Spec) -> bool:
    return spec.input.is_padded and any(level.spans_input for level in spec.levels)


def _runs_stretched(spec: Spec, body: Body) -> bool:
    """Whether a prior head runs at the Spec's size, though its strides do not divide that."""
    if spec.cut is None or spec.coding != "prior_exp" or spec.input.fit != "stretch":
        return False
    input_spec = spec.input.to_body_input()
    batch_size = body.subgraph.inputs[0].shape[0] or 1
    try:
        feature_maps = Probe(body.serialized)(
            {input_spec.name: create_noise_input(input_spec, input_spec.size, batch_size)}
        )
    except CannotRunError:
        return False
    return all(
        feature_maps[views.box.tensor].shape[:1:-1] == level.get_grid_size(input_spec.size)
        for level, views in zip(spec.levels, spec.cut.views, strict=True)
    )


def _validate_input(provided_input: InputSpec, declared_input: InputSpec) -> None:
    actual, expected = (
        f"{fields.dtype} {list(fields.get_shape(provided_input.size, fields.batch or 1))}"
        for fields in (provided_input, declared_input)
    )
    if actual != expected:
        raise Error(
            f"spec.input is {actual}; expected {expected}, the model's input. Correct spec.input."
        )


def get_probe_size(size_multiple: int) -> Size:
    """Odd, unequal cell counts are the hardest case for a reshape, and small ones run fast."""
    return 5 * size_multiple, 3 * size_multiple


def _create_dynamic_body(spec: Spec, probe_result: ProbeResult, static_subgraph: Subgraph) -> Body:
    """Raises FixedShapeError unless the body runs at another size and keeps its outputs."""
    graph, input_spec = probe_result.graph, probe_result.input_spec
    spatial_axes = (1, 2) if input_spec.layout == "nhwc" else (2, 3)
    dynamic_axes: tuple[int, ...] = (0, *spatial_axes)
    try:
        rewrites, size_multiple = dynamic_shapes.derive_dynamic_shapes(
            graph, static_subgraph.outputs, probe_result.shapes, spatial_axes
        )
    except dynamic_shapes.FixedShapeError:
        if not input_spec.resizable:
            raise
        # The export computes its own shapes. The runs below verify them.
        rewrites, size_multiple, dynamic_axes = [], 32, spatial_axes
    size_multiple = max(size_multiple, *(level.stride for level in spec.levels))
    if spec.input.fit == "native":  # Its sizes are not multiples of a larger stride.
        rewrites, size_multiple = [], NATIVE_SIZE_MULTIPLE
    shape = tuple(
        None if axis in dynamic_axes else length
        for axis, length in enumerate(static_subgraph.inputs[0].shape)
    )
    subgraph = replace(
        static_subgraph, inputs=[Port(input_spec.name, shape, input_spec.dtype)], rewrites=rewrites
    )
    serialized = graph.extract(subgraph)
    probe, dtype = (
        Probe(serialized),
        "float32" if input_spec.name in subgraph.float32_ports else input_spec.dtype,
    )

    size, batch_size = get_probe_size(size_multiple), shape[0] or 1
    try:
        probe_size_maps = probe(
            {input_spec.name: create_noise_input(input_spec, size, batch_size).astype(dtype)}
        )
        original_size_maps = (
            probe({input_spec.name: probe_result.input_tensor.astype(dtype)})
            if rewrites
            else probe_result.feature_maps
        )
    except CannotRunError as cause:
        raise dynamic_shapes.FixedShapeError("its body fails at other sizes") from cause
    assert spec.cut is not None
    for level, views in zip(spec.levels, spec.cut.views, strict=True):
        for name in {view.tensor for view in views}:
            original = probe_result.feature_maps[name].astype(np.float32)
            if probe_size_maps[name].shape != (
                batch_size,
                original.shape[1],
                *level.get_grid_size(size)[::-1],
            ):
                raise dynamic_shapes.FixedShapeError("its grids do not follow the input's size")
            variation = np.linalg.norm(original - original.mean((2, 3), keepdims=True))
            tolerance = _RELATIVE_TOLERANCE * variation + 1e-3 * np.linalg.norm(original)
            if (
                original_size_maps[name].shape != original.shape
                or np.linalg.norm(original_size_maps[name] - original) > tolerance
            ):
                raise dynamic_shapes.FixedShapeError(
                    "its reshaped body does not equal the original"
                )
    if spec.cut.prototypes:
        name = spec.cut.prototypes.tensor
        if (
            np.multiply(probe_size_maps[name].shape[2:], input_spec.size[::-1]).tolist()
            != np.multiply(probe_result.feature_maps[name].shape[2:], size[::-1]).tolist()
        ):
            raise dynamic_shapes.FixedShapeError("its prototypes do not follow the input's size")
    return Body(subgraph, serialized, size_multiple)


def _validate_tensor_names(spec: Spec, head: Head, graph: Graph) -> None:
    graph_tensors = {port.name for port in graph.inputs} | set(graph.producer)
    missing_names = [
        name for name in (spec.input.name, *head.tensor_names) if name not in graph_tensors
    ]
    if missing_names:
        raise Error(
            f"The Spec names the tensors {', '.join(missing_names)}, which this model does not "
            "have. Use this model's own Spec: boxwright inspect MODEL --json prints it."
        )
