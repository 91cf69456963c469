"""Reads a TFLite file, and converts it to ONNX."""
