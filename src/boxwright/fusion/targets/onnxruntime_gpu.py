"""ONNX Runtime's CUDA and DirectML providers. A static graph can be captured as a CUDA graph."""

from boxwright.fusion.targets.target import (
    DATA_DEPENDENT_OPS,
    INTEGER_OPS,
    Target,
    check_constant_k,
)

TARGET = Target(
    "onnxruntime-gpu",
    "onnxruntime",
    requires_static_shapes=True,
    max_opset=17,  # The CUDA provider's kernels lag behind new opsets.
    unsupported_ops={
        **DATA_DEPENDENT_OPS,
        **dict.fromkeys(INTEGER_OPS, "the CUDA provider leaves dynamic INT8 on the host"),
    },
    constraints=(check_constant_k,),
)
