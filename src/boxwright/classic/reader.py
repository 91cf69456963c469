"""Reads a cascade or a HOG from a file, or from an array of SVM coefficients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boxwright.classic.cascade_file import Cascade, parse_cascade
from boxwright.classic.file_storage import read_storage
from boxwright.classic.hog_file import Hog, create_hog, parse_hog, read_coefficients
from boxwright.core.errors import Error
from boxwright.core.geometry import Size

COEFFICIENT_SUFFIXES = (".txt", ".csv", ".npy")


@contextmanager
def add_error_context(subject: object) -> Iterator[None]:
    """Complete a parser's error, which is a clause, into a sentence about `subject`."""
    try:
        yield
    except Error as cause:
        raise Error(f"{subject} cannot be used: {cause}.") from cause


def read_classic(source: Any, window: Size | None = None, name: str | None = None) -> Cascade | Hog:
    """`source` is a path, or an array of SVM coefficients."""
    if not isinstance(source, Path) or source.suffix.lower() in COEFFICIENT_SUFFIXES:
        values = read_coefficients(source) if isinstance(source, Path) else source
        with add_error_context(source if isinstance(source, Path) else "This array"):
            return create_hog(values, window)
    content = read_storage(source, name)
    with add_error_context(source):
        if "support_vectors" in content:
            raise Error(
                "it is an SVM without its descriptor. Pass its support vector and -rho to "
                "HOGDescriptor.setSVMDetector, and save that"
            )
        model = parse_hog(content) if "winSize" in content else parse_cascade(content)
        if window not in (None, model.window):
            raise Error(f"its window is {model.window}, and cannot be changed to {window}")
        return model
