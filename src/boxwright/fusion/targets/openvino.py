"""OpenVINO on the CPU."""

from boxwright.fusion.targets.target import Target

TARGET = Target("openvino", "openvino", prefers_uint8_resize=True, prefers_cpu_tuning=True)
