"""Compares an NPU's outputs with the float body's, and diagnoses mismatches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from boxwright.core.formulas import sigmoid

# The error of 8-bit quantization is well below this. A wrong tensor's is 1 or more.
_MAX_RELATIVE_ERROR = 0.4


class Comparison(NamedTuple):
    """`error` is the RMS difference divided by the float tensor's standard deviation."""

    name: str
    error: float
    is_off: bool
    cause: str = ""


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    error = float(np.sqrt(np.mean((actual - expected) ** 2)) / (expected.std() or 1))
    return error if np.isfinite(error) else np.inf


def compare_tensors(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> list[Comparison]:
    """Compare tensors by name. Both mappings have float arrays in the body's layout."""
    results = []
    for name, values in actual.items():
        error = _compute_relative_error(values, expected[name])
        causes = (
            cause
            for cause, left, right in _generate_hypotheses(name, values, expected)
            if _compute_relative_error(left, right) < _MAX_RELATIVE_ERROR
        )
        cause = (
            next(causes, "Check the input's colour order and scale, and the calibration.")
            if error > _MAX_RELATIVE_ERROR
            else ""
        )
        results.append(Comparison(name, error, error > _MAX_RELATIVE_ERROR, cause))
    return results


def _generate_hypotheses(
    name: str, actual: np.ndarray, expected: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each common fault's message, and two tensors that match if it is the cause."""
    reference = expected[name]
    with np.errstate(over="ignore"):
        activated = sigmoid(reference)
    if actual.min() >= 0 and actual.max() <= 1.01 and reference.min() < 0:
        yield "The NPU has applied a sigmoid. Pass chip_sigmoid=True.", reference, reference
    if reference.min() >= 0 and actual.min() >= 0.49:
        yield "The NPU has applied a second sigmoid. Compile without it.", actual, activated
    for other_name, values in expected.items():
        if other_name != name and values.shape == actual.shape:
            yield f"It is {other_name}. Correct the mapping.", actual, values
    if actual.ndim == 4 and len(set(actual.shape[1:])) == 1:
        for order in ((0, 3, 1, 2), (0, 2, 3, 1)):
            yield "Its axes are in another order. Check layout.", actual.transpose(order), reference
    if actual.std() > 0:
        rescaled = (actual - actual.mean()) / actual.std() * reference.std() + reference.mean()
        yield "Its scale or zero point is wrong. Check quantization.", rescaled, reference
