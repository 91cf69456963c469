"""TensorRT 8.6 to 11."""

from __future__ import annotations

import numpy as np

from boxwright.fusion.targets.target import (
    DATA_DEPENDENT_OPS,
    INTEGER_OPS,
    Target,
    check_constant_k,
)
from boxwright.graph.base import Graph, Node

MAX_TOP_K = 3839


def _check_max_k(graph: Graph, node: Node) -> str | None:
    count = graph.get_constant(node.inputs[1]) if node.op == "TopK" else None
    return (
        f"K must be at most {MAX_TOP_K}" if count is not None and count.max() > MAX_TOP_K else None
    )


def _check_symmetric_int8(graph: Graph, node: Node) -> str | None:
    if node.op not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    zero_point = graph.get_constant(node.inputs[2]) if len(node.inputs) > 2 else None
    if zero_point is not None and (zero_point.dtype == np.uint8 or zero_point.any()):
        return "TensorRT supports only int8 with a zero point of 0"
    return None


def _check_standard_domain(graph: Graph, node: Node) -> str | None:
    domain = getattr(node.native, "domain", "")
    return (
        f"it belongs to {domain}, not to standard ONNX" if domain not in ("", "ai.onnx") else None
    )


TARGET = Target(
    "tensorrt",
    "onnxruntime",
    requires_static_shapes=True,
    max_opset=17,
    max_candidates=MAX_TOP_K,
    supports_uint8_gather=False,  # uint8 is for inputs and outputs only.
    has_nms_plugin=True,
    unsupported_ops={
        **DATA_DEPENDENT_OPS,
        **dict.fromkeys(INTEGER_OPS, "TensorRT does not run dynamic INT8"),
        **dict.fromkeys(("BitShift", "Det", "MaxUnpool", "Multinomial"), "TensorRT lacks it"),
    },
    constraints=(check_constant_k, _check_max_k, _check_symmetric_int8, _check_standard_domain),
)
