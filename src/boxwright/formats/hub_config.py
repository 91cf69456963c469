"""Reads a partial Spec from Hugging Face's config.json and preprocessor_config.json."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from boxwright.core import records
from boxwright.core.errors import Error
from boxwright.core.input_spec import MAX_INPUT_SIDE
from boxwright.core.spec import MAX_CLASSES

MODEL_CONFIG, PREPROCESSOR_CONFIG = "config.json", "preprocessor_config.json"
MAX_CONFIG_BYTES = 16_000_000
# Repositories keep their exports here, and their configuration files in the parent.
_EXPORT_DIRECTORIES = ("onnx", "openvino")


def read_model_config(directory: Path) -> dict[str, Any]:
    """Return {} for an invalid file too, as other programs use the same name."""
    with suppress(Error):
        return _read_config(directory / MODEL_CONFIG)
    return {}


def read_hub_fields(model_path: Path) -> dict[str, Any]:
    directory = model_path.absolute().parent
    directories = [directory, directory.parent][: 1 + (directory.name in _EXPORT_DIRECTORIES)]
    fields: dict[str, Any] = {}
    for directory in reversed(directories):
        if labels := _parse_labels(read_model_config(directory).get("id2label")):
            fields["labels"] = labels
        if config := _read_config(path := directory / PREPROCESSOR_CONFIG):
            fields["input"] = _parse_normalization(config, path) | _parse_resize(config, path)
    return fields


def _read_config(path: Path) -> dict[str, Any]:
    # Unlike Path.is_file, os.path.isfile does not raise for an unreadable directory.
    if not os.path.isfile(path):  # noqa: PTH113
        return {}
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise Error(f"{path} exceeds the limit of 16 MB for a configuration file. Remove it.")
    return records.read_json_object(path, "configuration file")


def _parse_labels(names_by_id: Any) -> list[str]:
    """The keys are column indices, so a gap stays one."""
    if not isinstance(names_by_id, dict):
        return []
    names = {
        int(key): str(name).strip()
        for key, name in names_by_id.items()
        if key.isdecimal() and len(key) < 10 and int(key) < MAX_CLASSES
    }
    return [names.get(index) or "N/A" for index in range(max(names, default=-1) + 1)]


def _parse_normalization(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """A key that is omitted takes its processor's default, which is left to analysis."""
    fields: dict[str, Any] = {}
    if config.get("do_rescale") is False:
        fields["divisor"] = 1.0
    elif config.get("do_rescale") or "rescale_factor" in config:
        factor = config.get("rescale_factor", 1 / 255)
        if not 1e-6 < records.deserialize_value(float, factor, f"{path}: rescale_factor") < 1e6:
            raise Error(f"{path}: rescale_factor is {factor}; expected a value such as 1/255.")
        fields["divisor"] = round(1 / factor, 6)
    if config.get("do_normalize") is False:
        fields |= {"mean": [0.0] * 3, "std": [1.0] * 3}
    elif config.get("image_mean") is not None:
        for name in ("mean", "std"):
            value = config.get(f"image_{name}")
            values = value if isinstance(value, list) else [value]
            fields[name] = records.deserialize_value(
                tuple[float, float, float],
                values * 3 if len(values) == 1 else values,
                f"{path}: image_{name}",
            )
        if min(fields["std"]) <= 0:
            raise Error(f"{path}: image_std is {fields['std']}; expected positive values.")
    if fields:
        fields["channels"] = "bgr" if config.get("do_flip_channel_order") else "rgb"
    return fields


def _parse_resize(config: dict[str, Any], path: Path) -> dict[str, Any]:
    size = config.get("size")
    if isinstance(size, int):  # The form that older DETR processors save.
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    # Whether boxes are relative to the padded image depends on training, so that fit is not read.
    is_padded = config.get("do_pad") and config.get("pad_size")
    if not isinstance(size, dict) or config.get("do_resize") is False or is_padded:
        return {}
    keys_by_fit = {"stretch": ("width", "height"), "unpadded": ("longest_edge", "shortest_edge")}
    for fit, keys in keys_by_fit.items():
        if all(sides := [size.get(key) for key in keys]):
            sides = records.deserialize_value(tuple[int, int], sides, f"{path}: size")
            if not all(1 <= side <= MAX_INPUT_SIDE for side in sides):
                raise Error(f"{path}: size is {size}; expected sides of 1 to {MAX_INPUT_SIDE}.")
            return {"size": sides, "fit": fit}
    return {}
