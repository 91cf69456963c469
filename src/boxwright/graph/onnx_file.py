"""Reads and validates an ONNX file and its external data."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, external_data_helper, helper

from boxwright.core.errors import Error, summarize_exception

MAX_MODEL_BYTES = 2_000_000_000  # Just below protobuf's message size limit.
_REMEDY = "Export or download it again."
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def read_onnx(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """Return the model, with its external data loaded, and the paths of all its files."""
    try:
        _validate_size(path, path.stat().st_size)
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as cause:
        raise Error(f"Cannot read the model {path}: {summarize_exception(cause)}.") from cause
    except (DecodeError, UnicodeError):
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise Error(f"{path} is not an ONNX model, or is cut short. {_REMEDY}")
    graphs = [model.graph, *_iterate_subgraphs(model.graph.node)]
    graphs += [graph for function in model.functions for graph in _iterate_subgraphs(function.node)]
    nodes = [node for owner in (*graphs, *model.functions) for node in owner.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [
        attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")
    ]

    def raise_first_defect(defects: Iterable[str]) -> None:
        for defect in defects:
            raise Error(f"{path} is damaged: {defect}. {_REMEDY}")

    raise_first_defect(_find_invalid_names(model, nodes, tensors))
    data_files = _load_external_data(path, tensors)
    raise_first_defect(_find_invalid_tensors(model.graph, tensors))
    raise_first_defect(_find_invalid_nodes(model))
    return model, [path, *data_files]


def _validate_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        raise Error(
            f"{path} is {size_bytes / 1e9:.1f} GB, past the limit of 2 GB for a model. Export a "
            "smaller model, or use float16."
        )


def _iterate_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for graph in (
        attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")
    ):
        yield graph
        yield from _iterate_subgraphs(graph.node)


def _load_external_data(path: Path, tensors: list[TensorProto]) -> list[Path]:
    # Hugging Face's cache symlinks both a model and its weights into one blob directory.
    allowed_directories = (path.parent.resolve(), path.resolve().parent)
    resolved_paths, size_bytes = dict[Path, Path](), path.stat().st_size
    loaded_bytes = size_bytes
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        entries = {entry.key: entry for entry in tensor.external_data}
        name = entries["location"].value if "location" in entries else ""
        try:
            if (data_path := path.parent / name) not in resolved_paths:
                resolved_paths[data_path] = Path(os.path.realpath(data_path))
                if not any(
                    directory in resolved_paths[data_path].parents
                    for directory in allowed_directories
                ):
                    raise Error(
                        f"{path} has the external data location {name!r}, which is not a file in "
                        "its directory, so the weights were not read. Export the model again with "
                        "its weights in the same directory."
                    )
                _validate_size(path, size_bytes := size_bytes + data_path.stat().st_size)
            entries["location"].value = resolved_paths[data_path].name
            external_data_helper.load_external_data_for_tensor(
                tensor, str(resolved_paths[data_path].parent)
            )
        except (OSError, ValueError, onnx.checker.ValidationError) as cause:
            raise Error(
                f"{path} stores its weights in {name}, which cannot be read: "
                f"{summarize_exception(cause)}. Keep that file, whole, in the model's directory."
            ) from cause
        tensor.data_location = TensorProto.DEFAULT  # Older onnx versions do not reset these.
        del tensor.external_data[:]
        # Tensors may overlap in a file, so the loaded size can exceed the file size.
        _validate_size(path, loaded_bytes := loaded_bytes + len(tensor.raw_data))
    return sorted(resolved_paths)


def _find_invalid_names(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], tensors: list[TensorProto]
) -> Iterator[str]:
    """Protobuf returns bytes for a string field that is not valid UTF-8."""
    messages: list[Any] = [*model.graph.input, *model.graph.output, *nodes, *tensors]
    strings = [message.name for message in messages] + [
        opset.domain for opset in model.opset_import
    ]
    strings += [entry.value for tensor in tensors for entry in tensor.external_data]
    for node in nodes:
        strings += [node.op_type, node.domain, *node.input, *node.output]
        strings += [attribute.name for attribute in node.attribute]
    return (
        f"the name {string!r} is not valid UTF-8" for string in strings if isinstance(string, bytes)
    )


def _find_invalid_tensors(graph: onnx.GraphProto, tensors: list[TensorProto]) -> Iterator[str]:
    known_types = helper.get_all_tensor_dtypes()
    for port in (*graph.input, *graph.output):
        if (element_type := port.type.tensor_type.elem_type) and element_type not in known_types:
            yield f"{port.name} has the unknown type {element_type}"
    for tensor in tensors:
        name, shape = tensor.name or "a constant", list(tensor.dims)
        if tensor.data_type not in known_types:
            yield f"{name} has the unknown type {tensor.data_type}"
        elif tensor.data_type <= TensorProto.UINT64:  # Later types pack or pair their values.
            field_length = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
            item_size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            element_count = (
                len(tensor.raw_data) / item_size if tensor.HasField("raw_data") else field_length
            )
            if element_count != math.prod(shape) or min(shape, default=0) < 0:
                yield f"{name} has the shape {shape}, but contains {int(element_count):,} values"


def _find_invalid_nodes(model: onnx.ModelProto) -> Iterator[str]:
    """OpenVINO crashes the process on a node that lacks a required input."""
    graph, opsets = model.graph, {opset.domain: opset.version for opset in model.opset_import}
    defined_names = {"", *(tensor.name for tensor in (*graph.input, *graph.initializer))}
    defined_names |= {tensor.values.name for tensor in graph.sparse_initializer}
    defined_names |= {name for node in graph.node for name in node.output}
    input_names = [name for node in graph.node for name in node.input]
    for name in (*input_names, *(port.name for port in graph.output)):
        if name not in defined_names:
            yield f"nothing makes the tensor {name}"
    for node in graph.node:
        try:
            schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 0), node.domain)
        except (onnx.defs.SchemaError, TypeError):  # A custom operator, or an invalid opset.
            continue
        lacks_input = len(node.input) < schema.min_input or any(
            formal.option != _OPTIONAL and not name
            for formal, name in zip(schema.inputs, node.input, strict=False)
        )
        if lacks_input or not node.output or (node.op_type == "Constant" and not node.attribute):
            yield f"a {node.op_type} node lacks an input or an output"
