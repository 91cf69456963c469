"""Finds the file that a model's name stands for."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.files import PathLike
from boxwright.formats.base import ModelSource
from boxwright.formats.classic import CLASSIC
from boxwright.formats.registry import identify_model


def resolve_model(model: PathLike | ModelSource) -> ModelSource:
    """`model` is a file, a directory that holds one model, or hf:owner/repo[/file]."""
    if isinstance(model, ModelSource):
        return model
    if not isinstance(model, str | os.PathLike):
        raise Error(f"model is a {type(model).__name__}; expected a path.")
    if isinstance(model, str) and model.startswith("hf:"):
        from boxwright.loading.hub import download_model

        return identify_model(download_model(model))
    return identify_model(Path(model).expanduser())


def is_classic(model: object) -> bool:
    """Whether `model` names a cascade or a HOG, or is an array of SVM coefficients."""
    if isinstance(model, str | os.PathLike | ModelSource):
        return resolve_model(model).format is CLASSIC
    return isinstance(model, np.ndarray | list | tuple)
