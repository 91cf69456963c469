"""The runtimes that a model can be fused for, one per module."""

from boxwright.fusion.targets import (
    onnxruntime,
    onnxruntime_gpu,
    openvino,
    openvino_gpu,
    tensorrt,
    tensorrt_7,
)
from boxwright.fusion.targets.target import Target

__all__ = ["TARGETS", "Target"]
TARGETS: dict[str, Target] = {
    module.TARGET.name: module.TARGET
    for module in (onnxruntime, onnxruntime_gpu, openvino, openvino_gpu, tensorrt, tensorrt_7)
}
