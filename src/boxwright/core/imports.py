"""Imports a large module without garbage collection pauses."""

from __future__ import annotations

import gc
import importlib
import sys
from typing import Any

_MAX_INTERPRETER_FROZEN_COUNT = 1000  # Python 3.12 freezes a few hundred objects of its own.


def import_without_gc(module: str) -> Any:
    """Import `module`. The collector is not touched if the application disabled or froze it."""
    if (
        module in sys.modules
        or not gc.isenabled()
        or gc.get_freeze_count() > _MAX_INTERPRETER_FROZEN_COUNT
    ):
        return importlib.import_module(module)
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()  # With unfreeze, moves new objects to the oldest generation without a scan.
        gc.unfreeze()
        gc.enable()
