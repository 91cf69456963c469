"""The network without CPU tuning, which optimized configurations are verified against."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxwright.core.protocols import SerializedModel
from boxwright.loading.model_cache import read_model_entry, write_model_entry

# Stored instead of a baseline that equals the network in use.
_UNCHANGED = SerializedModel(b"")


class Baseline(NamedTuple):
    """`model` is None where the network in use has no rewrites."""

    serialized: SerializedModel | None
    is_quantized: bool


# For a cache entry that was pruned or corrupted: the network in use, with the wider tolerance.
MISSING_BASELINE = Baseline(None, True)


def store_baseline(model: SerializedModel, build: Callable[[], Baseline]) -> Callable[[], Baseline]:
    """Cache the baseline of `model` and return its loader. `build` runs on a cache miss only.

    The loader does not reference `build`, so it keeps no parsed graph in memory.
    """
    entry = model.cache_directory and model.cache_directory / "baseline"
    # Unlike Path.exists, os.path.exists does not raise for an unreadable directory.
    if entry is None or not os.path.exists(entry):  # noqa: PTH110
        baseline = build()
        stored = baseline.serialized or _UNCHANGED
        changed_weights = {
            name: values
            for name, values in stored.external_weights.items()
            if name not in model.external_weights
            or not np.array_equal(values, model.external_weights[name])
        }
        metadata = [list(stored.external_weights), baseline.is_quantized]
        write_model_entry(entry, replace(stored, external_weights=changed_weights), metadata)
        if entry is None or not os.path.exists(entry):  # noqa: PTH110
            return lambda: baseline

    def load_baseline() -> Baseline:
        if (content := read_model_entry(entry)) is None:
            with suppress(OSError):  # The next load rebuilds a corrupt entry.
                entry.unlink()
            return MISSING_BASELINE
        stored, (weight_names, is_quantized) = content
        weights = {**model.external_weights, **stored.external_weights}
        restored = replace(stored, external_weights={name: weights[name] for name in weight_names})
        return Baseline(restored if stored.content else None, is_quantized)

    return load_baseline
