"""A HOG descriptor and its linear SVM, from OpenCV's saved format or from coefficients."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.classic import file_storage
from boxwright.classic.file_storage import get_number, parse_numbers, validate_integer
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import read_text
from boxwright.core.geometry import Size

MAX_WINDOW_SIDE, MAX_BINS, MAX_FEATURES = 1024, 180, 1_000_000
OPENCV_SIZE_NAMES = {
    "window": "winSize",
    "block": "blockSize",
    "block_stride": "blockStride",
    "cell": "cellSize",
}


@dataclass(frozen=True, eq=False)
class Hog:
    """The defaults are OpenCV's. `coefficients` may end with a bias, or be empty."""

    window: Size = (64, 128)
    block: Size = (16, 16)
    block_stride: Size = (8, 8)
    cell: Size = (8, 8)
    bins: int = 9
    sigma: float = -1.0
    clip_threshold: float = 0.2
    gamma: bool = True
    levels: int = 64
    signed: bool = False
    coefficients: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    family = "HOG"

    def __post_init__(self) -> None:
        for attribute, name in OPENCV_SIZE_NAMES.items():
            for side in getattr(self, attribute):
                validate_integer(side, f"a side of {name}", 1, MAX_WINDOW_SIDE)
        validate_integer(self.bins, "nbins", 2, MAX_BINS)
        validate_integer(self.levels, "nlevels", 1, 10_000)
        sides = zip(self.window, self.block, self.block_stride, self.cell, strict=True)
        if any(b > w or b % c or (w - b) % s for w, b, s, c in sides):
            raise Error(
                f"cells of {self.cell} must fill a block of {self.block}, and blocks at a stride "
                f"of {self.block_stride} must fill the window of {self.window}"
            )
        validate_integer(self.length, "the descriptor's length", 1, MAX_FEATURES)
        if len(self.coefficients) not in (0, self.length, self.length + 1):
            raise Error(
                f"there are {len(self.coefficients):,} coefficients, but a window of "
                f"{self.window[0]}x{self.window[1]} needs {self.length:,}, or one more for a bias"
            )

    @property
    def cells(self) -> Size:
        return self.block[0] // self.cell[0], self.block[1] // self.cell[1]

    @property
    def blocks(self) -> Size:
        (width, height), (stride_x, stride_y) = self.window, self.block_stride
        return (width - self.block[0]) // stride_x + 1, (height - self.block[1]) // stride_y + 1

    @property
    def features(self) -> int:
        return math.prod(self.cells) * self.bins

    @property
    def length(self) -> int:
        return math.prod(self.blocks) * self.features

    @property
    def window_sigma(self) -> float:
        return self.sigma if self.sigma > 0 else sum(self.block) / 8


def parse_hog(content: dict[str, Any]) -> Hog:
    def parse_size(name: str) -> Size:
        width, height = parse_numbers(file_storage.get_field(content, name), name, 2)
        return validate_integer(width, name, 1, MAX_WINDOW_SIDE), validate_integer(
            height, name, 1, MAX_WINDOW_SIDE
        )

    window, block, block_stride, cell = map(parse_size, OPENCV_SIZE_NAMES.values())
    return Hog(
        window,
        block,
        block_stride,
        cell,
        validate_integer(get_number(content, "nbins"), "nbins", 2, MAX_BINS),
        get_number(content, "winSigma"),
        get_number(content, "L2HysThreshold"),
        get_number(content, "gammaCorrection") != 0,
        validate_integer(get_number(content, "nlevels", 64), "nlevels", 1, 10_000),
        get_number(content, "signedGradient", 0) != 0,
        np.array(parse_numbers(content.get("SVMDetector", []), "SVMDetector"), np.float32),
    )


def validate_coefficients(values: Any) -> np.ndarray:
    try:
        coefficients = np.array(values, np.float32)
    except (TypeError, ValueError) as cause:
        raise Error(f"the coefficients must be numbers ({summarize_exception(cause)})") from cause
    if coefficients.squeeze().ndim > 1 or not np.isfinite(coefficients).all():
        raise Error(f"the coefficients, of shape {coefficients.shape}, must be a finite 1-D array")
    return coefficients.ravel()


def read_coefficients(path: Path) -> Any:
    file_storage.validate_file_size(path)
    if path.suffix.lower() != ".npy":
        text = read_text(path, "file of coefficients")
        # A missing value would be read as an SVM without a bias.
        if re.search(r"[,;] *[,;]", f",{text.strip()},"):
            raise Error(f"{path} has an empty cell, or a separator at an end. Fill or remove it.")
        return re.findall(r"[^\s,;\[\]\"]+", text)
    try:
        return np.load(path, mmap_mode="r")
    except Exception as cause:  # A damaged header raises errors of many kinds.
        raise Error(
            f"{path} is not a NumPy array of numbers: {summarize_exception(cause)}."
        ) from cause


def create_hog(values: Any, window: Size | None) -> Hog:
    """Pair coefficients with OpenCV's default descriptor, or with its Daimler descriptor."""
    coefficients, daimler = validate_coefficients(values), Hog((48, 96), gamma=False)
    if window is None and len(coefficients) - daimler.length in (0, 1):
        return replace(daimler, coefficients=coefficients)
    try:
        return Hog(window or Hog.window, coefficients=coefficients)
    except Error as cause:
        raise Error(
            f"{cause}. Pass the window size as input_size, or save a HOGDescriptor"
        ) from None


def serialize_hog(hog: Hog, name: str, as_xml: bool) -> str:
    """Return the descriptor in OpenCV's XML or YAML format."""
    fields: dict[str, Any] = {
        opencv_name: getattr(hog, attribute) for attribute, opencv_name in OPENCV_SIZE_NAMES.items()
    }
    fields |= {"nbins": hog.bins, "derivAperture": 1, "winSigma": hog.window_sigma}
    fields |= {
        "histogramNormType": 0,
        "L2HysThreshold": hog.clip_threshold,
        "gammaCorrection": int(hog.gamma),
    }
    fields |= {"nlevels": hog.levels, "signedGradient": int(hog.signed)}
    if len(hog.coefficients):
        fields["SVMDetector"] = tuple(f"{value:.9e}" for value in hog.coefficients)
    type_id, lines = "opencv-object-detector-hog", []
    for key, value in fields.items():
        if isinstance(value, tuple):
            joined = ("\n" if as_xml else ",\n      ").join(map(str, value))
            value = joined if as_xml else f"[ {joined} ]"
        lines.append(f"<{key}>{value}</{key}>\n" if as_xml else f"   {key}: {value}\n")
    if not as_xml:
        return f"%YAML:1.0\n---\n{name}: !!{type_id}\n{''.join(lines)}"
    element = f'<{name} type_id="{type_id}">\n{"".join(lines)}</{name}>'
    return f'<?xml version="1.0"?>\n<opencv_storage>\n{element}\n</opencv_storage>\n'
