"""The Graph implementation for OpenVINO IR."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import read_text
from boxwright.core.input_spec import SideInput
from boxwright.core.labels import parse_yaml_or_json
from boxwright.core.protocols import SerializedModel
from boxwright.graph.base import (
    Graph,
    Node,
    Port,
    ShapeRewrite,
    Subgraph,
    get_peak_name,
    get_shape_name,
    get_side_input_indices,
)
from boxwright.runtime import vendor_imports

_ONNX_OP_NAMES = {
    **dict.fromkeys(("Convolution", "GroupConvolution"), "Conv"),
    **dict.fromkeys(("ConvolutionBackpropData", "GroupConvolutionBackpropData"), "ConvTranspose"),
    "AvgPool": "AveragePool",
    "BatchNormInference": "BatchNormalization",
    "Broadcast": "Expand",
    "Clamp": "Clip",
    "Convert": "Cast",
    "Divide": "Div",
    "HSigmoid": "HardSigmoid",
    "HSwish": "HardSwish",
    "Interpolate": "Resize",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Power": "Pow",
    "ShapeOf": "Shape",
    "SoftPlus": "Softplus",
    "StridedSlice": "Slice",
    "Subtract": "Sub",
    "VariadicSplit": "Split",
}
# OpenVINO folds a channel reversal by gathering the weights, and the result keeps that node's name.
_GATHERED_WEIGHTS = re.compile(r"Gather_\d+(_compressed)?#\d+")
_REVERSAL_OPTION = ["conversion_parameters", "reverse_input_channels"]  # Model Optimizer's.


class IrGraph(Graph):
    def __init__(self, path: Path) -> None:
        self._openvino = vendor_imports.import_openvino()
        self.files = [path, path.with_suffix(".bin")]
        if not self.files[1].is_file():
            raise Error(f"The weights file {self.files[1]} of {path} is missing.")
        try:
            self.model = self._openvino.Core().read_model(*self.files)
        except RuntimeError as cause:
            raise Error(
                f"{path} is not OpenVINO IR, or the .xml or .bin file is cut short: "
                f"{summarize_exception(cause)}."
            ) from cause
        self.metadata = self._read_metadata()
        self._build_index()

    def _build_index(self) -> None:
        self._clear_cached_properties()
        names = self._assign_tensor_names()
        self.nodes, self._constants = [], {}
        for op in self.model.get_ordered_ops():
            op_type = op.get_type_name()
            outputs = tuple(
                names[_get_output_key(output)] for output in op.outputs() if op_type != "Result"
            )
            if op_type == "Constant":
                self._constants[outputs[0]] = op
            elif op_type not in ("Parameter", "Result"):
                inputs = tuple(names[_get_output_key(source)] for source in op.input_values())
                self.nodes.append(
                    Node(
                        _ONNX_OP_NAMES.get(op_type, op_type),
                        inputs,
                        outputs,
                        op.get_attributes(),
                        op,
                    )
                )
        self._output_keys = {name: key for key, name in names.items()}
        self.inputs = [
            _create_port(names[_get_output_key(port)], port) for port in self.model.inputs
        ]
        results = (result.input_value(0) for result in self.model.get_results())
        self.outputs = [_create_port(names[_get_output_key(port)], port) for port in results]
        for node in self.nodes:
            if (
                node.op == "Transpose"
                and (permutation := self.get_constant(node.inputs[1])) is not None
            ):
                node.attributes = {"perm": permutation.tolist()}

    def _assign_tensor_names(self) -> dict[tuple[str, int], str]:
        """Assign one unique name to each tensor: IR allows none or several. Ports keep theirs."""
        ports = [*self.model.inputs, *self.model.outputs]
        port_names = {port.get_any_name() for port in ports if port.get_names()}
        names: dict[tuple[str, int], str] = {}
        used_names = set()
        for index, op in enumerate(self.model.get_ordered_ops()):
            label = op.get_friendly_name().partition("#")[0]
            op.set_friendly_name(f"{label}#{index}")  # Identifies the node in a clone.
            for output in op.outputs() if op.get_type_name() != "Result" else ():
                aliases = output.get_names()
                name = min(aliases & port_names or aliases, default=label)
                name = f"{name}#{index}.{output.get_index()}" if name in used_names else name
                used_names.add(name)
                names[_get_output_key(output)] = name
        return names

    def _read_metadata(self) -> dict[str, str]:
        metadata: dict[str, str] = {}
        for section in ("framework", "model_info"):
            if self.model.has_rt_info(section):
                entries = self.model.get_rt_info(section).astype(dict)
                metadata |= {
                    key: str(getattr(entry, "value", entry)) for key, entry in entries.items()
                }
        if "labels" in metadata:
            metadata.setdefault("names", json.dumps(metadata.pop("labels").split()))
        # Ultralytics keeps its metadata in a sidecar file.
        sidecar = self.files[0].with_name("metadata.yaml")
        self.files.append(sidecar)
        if sidecar.is_file():
            content = parse_yaml_or_json(read_text(sidecar, "metadata file"), ".yaml", str(sidecar))
            entries = content if isinstance(content, dict) else {}
            if isinstance(entries.get("imgsz"), list):
                entries["imgsz"] = ",".join(map(str, entries["imgsz"]))
            metadata |= {key: str(value) for key, value in entries.items()}
        return metadata

    def get_stored_value(self, tensor: str) -> np.ndarray | None:
        return np.array(self._constants[tensor].data) if tensor in self._constants else None

    def find_unused_constants(self) -> dict[str, np.ndarray]:
        return {}

    def get_resize_sizes_input(self, node: Node) -> tuple[int, Sequence[int] | None] | None:
        if str(node.attributes.get("shape_calculation_mode")).lower() != "sizes":
            return None
        base_input_count = 2 if node.native.get_type_info().version_id == "opset11" else 3
        axes = self.get_constant(node.inputs[-1]) if len(node.inputs) > base_input_count else None
        return 1, None if axes is None else axes.tolist()

    def inline_side_inputs(
        self, image_name: str, spatial_axes: tuple[int, int], side_inputs: Sequence[SideInput]
    ) -> None:
        ops = self._openvino.opset13
        parameters = dict(
            zip((port.name for port in self.inputs), self.model.get_parameters(), strict=True)
        )
        dims = ops.concat(
            [ops.shape_of(parameters[image_name]), ops.constant(np.array([1, 2], np.int64))], 0
        )
        for side_input in side_inputs:
            values, shape = (
                ops.gather(dims, np.array(indices, np.int64), 0)
                for indices in get_side_input_indices(side_input, spatial_axes)
            )
            replacement = ops.convert(
                ops.broadcast(values, shape), parameters[side_input.name].get_element_type()
            )
            replace_all_uses(parameters[side_input.name].output(0), replacement.output(0))
            self.model.remove_parameter(parameters[side_input.name])
        self.model.validate_nodes_and_infer_types()
        self.side_inputs = tuple(side_inputs)
        self._build_index()

    def copy(self) -> IrGraph:
        graph = copy.copy(self)
        graph.model = self.model.clone()
        graph._build_index()
        return graph

    def bypass_nodes(self, nodes: Sequence[Node], input_shape: Sequence[int | None]) -> None:
        for node in nodes:
            replace_all_uses(node.native.output(0), node.native.input_value(0))
        shape = self._openvino.PartialShape([dim or -1 for dim in input_shape])
        self.model.get_parameters()[0].set_partial_shape(shape)
        try:
            self.model.validate_nodes_and_infer_types()
        except RuntimeError as cause:
            raise Error(
                f"The model does not accept input_shape {list(input_shape)} without its "
                f"resize: {summarize_exception(cause)}. Export it without preprocessing."
            ) from cause
        self._build_index()

    def has_reversed_weights(self, convolution: Node) -> bool:
        nodes = self.find_upstream_nodes(convolution.inputs[1:2])
        names = [convolution.inputs[1], *(name for node in nodes for name in node.inputs)]
        return any(_GATHERED_WEIGHTS.fullmatch(self._output_keys[name][0]) for name in names) or (
            self.model.has_rt_info(_REVERSAL_OPTION)
            and self.model.get_rt_info(_REVERSAL_OPTION).astype(str) == "True"
        )

    def has_nested_nms(self) -> bool:
        bodies = (node.native.get_function() for node in self.nodes if node.op == "Loop")
        return any(
            op.get_type_name() == "NonMaxSuppression" for body in bodies for op in body.get_ops()
        )

    def serialize(self) -> SerializedModel:
        return SerializedModel(self.files[0].read_bytes(), self.files[1].read_bytes())

    def extract(self, subgraph: Subgraph) -> SerializedModel:
        return serialize_ir(self.extract_model(subgraph))

    def extract_model(self, subgraph: Subgraph) -> Any:
        ov, ops = self._openvino, self._openvino.opset13
        clone = self.model.clone()
        cloned_ops = {op.get_friendly_name(): op for op in clone.get_ops()}
        replacements: dict[str, Any] = {}

        def get_output(name: str) -> Any:
            node, index = self._output_keys[name]
            return replacements[name] if name in replacements else cloned_ops[node].output(index)

        def replace_output(name: str, value: Any) -> None:
            replace_all_uses(get_output(name), value)
            replacements[name] = value

        parameters = []
        for name, shape, dtype in subgraph.inputs:
            dims = ov.PartialShape([-1 if dim is None else dim for dim in shape])
            is_converted = name in subgraph.float32_ports
            parameter = ops.parameter(dims, np.dtype("float32" if is_converted else dtype), name)
            parameter.output(0).set_names({name})
            parameters.append(parameter)
            replace_output(
                name, (ops.convert(parameter, "f16") if is_converted else parameter).output(0)
            )
        for name, value in subgraph.constants.items():
            replace_output(name, ops.constant(value, get_output(name).get_element_type()).output(0))
        for rewrite in subgraph.rewrites:
            cloned_op = cloned_ops[rewrite.node.native.get_friendly_name()]
            cloned_op.input(rewrite.input_index).replace_source_output(
                _build_shape_input(ops, rewrite, parameters[0])
            )
        for node in self.find_subgraph_nodes(subgraph) if subgraph.skip_quantization else ():
            if self.is_activation_quantizer(node):
                replace_output(node.outputs[0], get_output(node.inputs[0]))

        values = {
            get_shape_name(name): ops.shape_of(get_output(name)) for name in subgraph.shape_outputs
        }
        for name in subgraph.peak_outputs:
            flat = ops.reshape(ops.abs(ops.convert(get_output(name), "f32")), [-1], False)
            values[get_peak_name(name)] = ops.reduce_max(flat, [0])
        for name in subgraph.outputs:
            # A separate Convert node keeps two names for one tensor as two outputs.
            element_type = (
                ov.Type.f32
                if name in subgraph.float32_ports
                else get_output(name).get_element_type()
            )
            values[name] = ops.convert(get_output(name), element_type)
        for op in cloned_ops.values():
            for output in op.outputs():
                output.get_tensor().set_names(set())
        for name, value in values.items():
            value.output(0).set_names({name})
        model = ov.Model([ops.result(value) for value in values.values()], parameters)
        model.validate_nodes_and_infer_types()
        return model


def replace_all_uses(output: Any, replacement: Any) -> None:
    for consumer in output.get_target_inputs():
        consumer.replace_source_output(replacement)


def serialize_ir(model: Any) -> SerializedModel:
    try:
        with tempfile.TemporaryDirectory() as directory:
            xml_path = Path(directory, "model.xml")
            vendor_imports.import_openvino().save_model(model, xml_path, compress_to_fp16=False)
            return SerializedModel(xml_path.read_bytes(), xml_path.with_suffix(".bin").read_bytes())
    except (OSError, RuntimeError) as cause:
        raise Error(
            f"OpenVINO cannot write a temporary copy of the model: {summarize_exception(cause)}. "
            "Free some disk space, or set TMPDIR to a directory on another disk."
        ) from cause


def _get_output_key(output: Any) -> tuple[str, int]:
    return output.get_node().get_friendly_name(), output.get_index()


def _create_port(name: str, output: Any) -> Port:
    shape = output.get_partial_shape()
    axes = shape if shape.rank.is_static else ()
    dims = tuple(axis.get_length() if axis.is_static else None for axis in axes)
    return Port(name, dims, np.dtype(output.get_element_type().to_dtype()).name)


def _build_shape_input(ops: Any, rewrite: ShapeRewrite, source: Any) -> Any:
    def create_constant(value: int) -> Any:
        return ops.constant(np.array([value], np.int64))

    shape, dims = ops.shape_of(source), []
    for numerator, axes, denominator in rewrite.dims:
        dim = create_constant(numerator)
        for axis in axes:
            dim = ops.multiply(ops.gather(shape, create_constant(axis), 0), dim)
        dims.append(ops.divide(dim, create_constant(denominator)) if denominator > 1 else dim)
    return ops.concat(dims, 0).output(0)
