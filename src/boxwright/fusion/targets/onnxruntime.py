"""ONNX Runtime on the CPU, which runs every standard operator."""

from boxwright.fusion.targets.target import Target

TARGET = Target("onnxruntime", "onnxruntime")
