"""Workarounds for numba-cuda, and the only uses of its private names."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from boxwright.core.errors import format_install_hint, import_optional


@functools.cache
def import_numba_cuda() -> Any:
    """Return `numba.cuda`, ready to compile, with NumPy unchanged."""
    cuda = import_optional("numba.cuda", format_install_hint("cuda13"))
    if "row_stack" not in vars(np):
        # numba-cuda 0.30 registers an overload of np.row_stack, which NumPy 2.5 removed.
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]
    return cuda


@contextmanager
def assume_capability(capability: tuple[int, int]) -> Iterator[None]:
    """Compile without a GPU: numba-cuda asks the current device for each callee's architecture."""
    import_numba_cuda()
    dispatcher: Any = importlib.import_module("numba.cuda.dispatcher")
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original
