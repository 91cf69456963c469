"""Matches an NPU's outputs to the body's tensors, by name, order or shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from boxwright.core.errors import Error, validate_choice
from boxwright.core.split import BoundaryTensor

Shapes = Mapping[Any, tuple[int, ...]]


def _matches_shape(shape: tuple[int, ...], tensor: BoundaryTensor, layout: str) -> bool:
    return tensor.get_unbatched_shape(layout) in (shape, shape[1:])


def index_by_name(tensors: Sequence[BoundaryTensor]) -> dict[str, BoundaryTensor]:
    """Index `tensors` by both tensor name and node name."""
    return {name: tensor for tensor in tensors for name in (tensor.node, tensor.name)}


def match_output_keys(
    tensors: Sequence[BoundaryTensor], shapes: Shapes, layout: str, mapping: Mapping[Any, str]
) -> dict[str, Any]:
    """Return the key in `shapes` for each tensor name. Keys are output names or list indices."""
    by_name = index_by_name(tensors)
    for body_name in mapping.values():
        validate_choice("A name in mapping", body_name, by_name)
    tensor_by_key = {
        key: by_name[mapping.get(key, key)] for key in shapes if mapping.get(key, key) in by_name
    }
    is_positional = list(shapes) == list(range(len(tensors))) and not mapping
    if is_positional and all(
        _matches_shape(shapes[index], candidate, layout) for index, candidate in enumerate(tensors)
    ):
        tensor_by_key = dict(enumerate(tensors))
    key_by_name = {tensor.name: key for key, tensor in tensor_by_key.items()}
    for key, tensor in tensor_by_key.items():
        if key_by_name[tensor.name] != key:
            raise Error(
                f"Both {key} and {key_by_name[tensor.name]} map to {tensor.name}. Correct mapping."
            )
        if not _matches_shape(shapes[key], tensor, layout):
            raise _create_shape_error(tensor, shapes, layout)

    unmatched = [tensor for tensor in tensors if tensor.name not in key_by_name]
    for tensor in unmatched:
        keys = [
            key
            for key in shapes
            if key not in tensor_by_key and _matches_shape(shapes[key], tensor, layout)
        ]
        same_shape_names = [
            candidate.name for candidate in unmatched if candidate.shape == tensor.shape
        ]
        if len(keys) < len(same_shape_names):
            raise _create_shape_error(tensor, shapes, layout)
        if len(keys) > 1:
            raise Error(
                f"The outputs {' and '.join(map(str, keys))} have one shape, so their assignment "
                f"to {' and '.join(same_shape_names)} is ambiguous. Pass "
                f"mapping={{{keys[0]!r}: {same_shape_names[0]!r}, ...}}."
            )
        key_by_name[tensor.name] = keys[0]
    return key_by_name


def _create_shape_error(tensor: BoundaryTensor, shapes: Shapes, layout: str) -> Error:
    other_layout = "nchw" if layout == "nhwc" else "nhwc"
    matches_other_layout = any(
        _matches_shape(shape, tensor, other_layout) for shape in shapes.values()
    )
    actual_shapes = ", ".join(f"{key} {list(shape)}" for key, shape in shapes.items())
    return Error(
        f"{tensor.name} must have shape {list(tensor.get_unbatched_shape(layout))} under "
        f"layout={layout!r}, but the outputs are {actual_shapes}. "
        + (
            f"If they are {other_layout}, pass layout={other_layout!r}."
            if matches_other_layout
            else "Check that the NPU model was compiled from this body."
        )
    )
