"""Lays a fused model out as a repository for Triton Inference Server's ONNX Runtime backend."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.text_encoding import CEscape

from boxwright.core.errors import Error, validate_choice, validate_positive_int
from boxwright.core.files import has_content, list_directory, read_prefix, reject_url
from boxwright.core.provenance import create_foreign_file_error
from boxwright.export.triton_config import merge_config
from boxwright.fusion.planner import MAX_BATCH, FuseOptions, is_dynamic_batch

_DEFAULT_MAX_BATCH_SIZE = 8
_GPU_INSTANCE_GROUP = "instance_group { kind: KIND_GPU }"
_CONFIG_LINES_BY_TARGET = {
    "onnxruntime": [],
    "onnxruntime-gpu": [_GPU_INSTANCE_GROUP],
    "tensorrt": [
        _GPU_INSTANCE_GROUP,
        "optimization {",
        '  execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } }',
        "}",
    ],
}
_TRITON_DTYPES: dict[int, str] = {
    onnx.TensorProto.BOOL: "TYPE_BOOL",
    onnx.TensorProto.UINT8: "TYPE_UINT8",
    onnx.TensorProto.INT32: "TYPE_INT32",
    onnx.TensorProto.FLOAT: "TYPE_FP32",
}


@dataclass(frozen=True)
class TritonModel:
    """One model's directory in a repository. Triton batches up to `max_batch_size` requests."""

    directory: Path
    target: str
    max_batch_size: int

    @property
    def model_file(self) -> Path:
        return self.directory / "1" / "model.onnx"

    @property
    def config_file(self) -> Path:
        return self.directory / "config.pbtxt"

    def render_config(self, model: bytes, labels: Sequence[str]) -> bytes:
        """Return config.pbtxt for `model`, with the user's edits to the existing file."""
        if has_content(self.model_file) and b"boxwright" not in read_prefix(self.model_file):
            raise create_foreign_file_error(
                self.model_file, "Remove it, or give the model another name with -o."
            )
        graph = onnx.ModelProto.FromString(model).graph
        is_batched = not graph.input[0].type.tensor_type.shape.dim[0].dim_value
        is_dynamic_int8 = any(node.op_type == "DynamicQuantizeLinear" for node in graph.node)
        if is_batched and self.max_batch_size > 1 and is_dynamic_int8:
            raise Error(
                "The model is in dynamic INT8, which computes one scale per batch, so one "
                "request's frame would change another's boxes. Pass --batch 1, or fuse a float or "
                "a QDQ export."
            )
        lines = [
            f"name: {_quote_string(self.directory.name)}",
            'backend: "onnxruntime"',
            f"max_batch_size: {self.max_batch_size if is_batched else 0}",
            *["dynamic_batching { }"] * is_batched,
            *(_format_port("input", port, is_batched) for port in graph.input),
            *(_format_port("output", port, is_batched) for port in graph.output),
            *_CONFIG_LINES_BY_TARGET[self.target],
        ]
        if labels:  # Triton's label_filename names an output's positions, and not its values.
            labels_json = _quote_string(json.dumps(list(labels)))
            lines.append(f'parameters {{ key: "labels" value {{ string_value: {labels_json} }} }}')
        return merge_config(self.config_file, "\n".join(lines)).encode()


def derive_model_name(file: Path) -> str:
    """The name is used in URLs, and Triton ignores a directory that starts with a dot."""
    return re.sub(r"[^\w.-]+", "_", file.stem).lstrip(".") or "model"


def create_triton_model(repository: Path, name: str, options: FuseOptions) -> TritonModel:
    """Validates `options` against Triton's limits, before the slower graph construction."""
    reject_url(repository, "triton")
    validate_choice("With --triton, target", options.target, _CONFIG_LINES_BY_TARGET)
    if options.threshold_inputs:
        raise Error(
            "Triton batches requests, but conf and iou inputs would apply to the whole batch. "
            "Omit --threshold-inputs: fuse with a low --conf, and filter by score in the client."
        )
    if options.nms == "plugin":
        raise Error(
            "Triton loads this model with ONNX Runtime, which lacks the EfficientNMS plugin. "
            "Omit --nms plugin."
        )
    max_batch_size = _DEFAULT_MAX_BATCH_SIZE if is_dynamic_batch(options.batch) else options.batch
    triton_model = TritonModel(
        repository / name, options.target, validate_positive_int("batch", max_batch_size, MAX_BATCH)
    )
    for version in list_directory(triton_model.directory):
        if version.name.isdecimal() and int(version.name) > 1:
            raise Error(
                f"Triton would serve {version} in place of the version 1 that fuse writes. Remove "
                "it, or give the model another name with -o."
            )
    return triton_model


def _format_port(direction: str, port: onnx.ValueInfoProto, is_batched: bool) -> str:
    tensor = port.type.tensor_type
    dims = [axis.dim_value or -1 for axis in tensor.shape.dim[int(is_batched) :]]
    name, data_type = _quote_string(port.name), _TRITON_DTYPES[tensor.elem_type]
    return f"{direction} {{ name: {name} data_type: {data_type} dims: {dims} }}"


def _quote_string(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
