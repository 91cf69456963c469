"""A small demo detector and its sample image. It detects synthetic marks, not real defects."""

from pathlib import Path

MODEL = Path(__file__).with_name("marks.onnx")
IMAGE = Path(__file__).with_name("plate.jpg")
