"""Converts a body's input or outputs to NHWC, which saves a channels-last runtime a reorder."""

import onnx
from onnx import helper

from boxwright.core.protocols import get_axis_name
from boxwright.graph.renaming import rename_tensors

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def convert_input_to_nhwc(body: onnx.ModelProto) -> None:
    """Mutate `body`. The letterbox interleaves a cached row for less than a reorder costs."""
    port = body.graph.input[0]
    nchw_name, tensor_type = f"{port.name}/planes", port.type.tensor_type
    rename_tensors(body.graph.node, {port.name: nchw_name})
    body.graph.node.insert(
        0, helper.make_node("Transpose", [port.name], [nchw_name], perm=_TO_NCHW)
    )
    shape = [
        tensor_type.shape.dim[nchw_axis].dim_value or get_axis_name(nhwc_axis)
        for nhwc_axis, nchw_axis in enumerate(_TO_NHWC)
    ]
    port.CopyFrom(helper.make_tensor_value_info(port.name, tensor_type.elem_type, shape))


def convert_outputs_to_nhwc(body: onnx.ModelProto) -> None:
    """Mutate `body`. The kernels read either layout, and a reorder costs more than the read."""
    nchw_names = {port.name: f"{port.name}/planes" for port in body.graph.output}
    rename_tensors(body.graph.node, nchw_names)
    for name, nchw_name in nchw_names.items():
        body.graph.node.append(helper.make_node("Transpose", [nchw_name], [name], perm=_TO_NHWC))
