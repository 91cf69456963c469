"""TensorRT 7.2."""

from __future__ import annotations

from dataclasses import replace

from boxwright.fusion.targets import tensorrt
from boxwright.graph.base import Graph, Node

_UNSUPPORTED_OPS = (
    *(
        "Mod",
        "GatherND",
        "ScatterND",
        "ScatterElements",
        "Round",
        "CumSum",
        "Einsum",
        "Sign",
        "Xor",
    ),
    *("GreaterOrEqual", "LessOrEqual", "IsNaN", "IsInf", "OneHot", "Reciprocal", "HardSwish"),
    *("QuantizeLinear", "DequantizeLinear"),
)


def _check_asymmetric_resize(graph: Graph, node: Node) -> str | None:
    if (
        node.op == "Resize"
        and node.attributes.get("coordinate_transformation_mode") != b"asymmetric"
    ):
        return "TensorRT 7.2 resizes only in asymmetric mode"
    return None


TARGET = replace(
    tensorrt.TARGET,
    name="tensorrt-7",
    max_opset=13,
    supports_uint8_input=False,
    supports_pad_value=False,
    supports_dynamic_batch=False,
    has_nms_plugin=False,
    unsupported_ops={
        **tensorrt.TARGET.unsupported_ops,
        **dict.fromkeys(_UNSUPPORTED_OPS, "TensorRT 7.2 lacks it"),
    },
    constraints=(*tensorrt.TARGET.constraints, _check_asymmetric_resize),
    limitations=(
        "The uint8 input: TensorRT 7.2 has no such type, so pass the pixels as float32, 0 to 255.",
    ),
)
