"""Selects the model among the files of a directory or a hub repository."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from boxwright.formats.checkpoints.refusal import is_checkpoint_name

MAX_LISTED_FILES = 20
# In order of preference.
_SUFFIX_GROUPS = ((".onnx", ".xml"), (".tflite",), (".weights",), (".pdmodel", ".pb"))
_SAVED_MODEL_METADATA = ("fingerprint.pb", "keras_metadata.pb")
_PRECISION_TAG = re.compile(
    r"[-_.](b?fp?16|float16|half|u?int[48]|q[48](f16)?|bnb4|(full_)?(integer_)?quant(ized)?)"
    r"(?![a-z0-9])"
)
_FLOAT32_TAG = re.compile(r"[-_.](fp32|float32)(?![a-z0-9])")


def list_model_candidates(names: Sequence[str]) -> list[str]:
    """Return the files of the preferred format, less the reduced-precision copies of others.

    `names` are POSIX paths. Checkpoints are returned only if no file can run.
    """
    names = [name for name in names if PurePosixPath(name).name not in _SAVED_MODEL_METADATA]
    for suffixes in _SUFFIX_GROUPS:
        if models := [name for name in names if PurePosixPath(name).suffix.lower() in suffixes]:
            base_names = {name: _FLOAT32_TAG.sub("", name.lower()) for name in models}
            originals = {name for name in base_names.values() if not _PRECISION_TAG.search(name)}
            return sorted(
                name
                for name, base_name in base_names.items()
                if base_name in originals or _PRECISION_TAG.sub("", base_name) not in originals
            )
    # Paddle 3 stores a graph as JSON.
    graphs = {f"{name.removesuffix('.pdiparams')}.json" for name in names if ".pdiparams" in name}
    if paddle_models := sorted(graphs.intersection(names)):
        return paddle_models
    return sorted(filter(is_checkpoint_name, names), key=_rank_checkpoint)


def _rank_checkpoint(name: str) -> tuple[int, bool, str]:
    return name.count("/"), not name.endswith(".safetensors"), name


def format_choices(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_FILES
    return ", ".join(names[:MAX_LISTED_FILES]) + f" and {omitted_count:,} more" * (
        omitted_count > 0
    )
