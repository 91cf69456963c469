"""A Paddle inference model: a .pdmodel, its .pdiparams, and PaddleDetection's infer_cfg.yml."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from boxwright.core.errors import Error
from boxwright.core.files import read_text
from boxwright.core.labels import parse_yaml_or_json
from boxwright.formats.base import ModelFormat
from boxwright.formats.openvino_ir import OPENVINO_IR
from boxwright.graph.base import Graph

_CONFIG_NAMES = ("infer_cfg.yml", "inference.yml")


def _is_paddle(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix == ".pdmodel" or (suffix == ".json" and path.with_suffix(".pdiparams").is_file())


def _load_graph(path: Path) -> Graph:
    from boxwright.graph.imported_graph import ImportedGraph  # Slow to import.

    weights = path.with_suffix(".pdiparams")
    remedy = (
        f"Convert it: paddle2onnx --model_dir {path.parent} --model_filename {path.name} "
        f"--params_filename {weights.name} --save_file model.onnx"
    )
    if path.suffix.lower() == ".json":
        raise Error(f"{path} is in Paddle 3's PIR format, which OpenVINO cannot read. {remedy}")
    if not weights.is_file():
        raise Error(f"The weights file {weights} of {path} is missing.")
    return ImportedGraph("paddle", path, [path, weights], remedy)


def _read_spec_fields(path: Path) -> dict[str, Any]:
    config_path = next(filter(Path.is_file, map(path.with_name, _CONFIG_NAMES)), None)
    if config_path is None:
        return {}
    config = parse_yaml_or_json(read_text(config_path, "Paddle config"), ".yml", str(config_path))
    try:
        steps = {step["type"]: step for step in config.get("Preprocess", ())}
        labels = [str(name) for name in config.get("label_list", ())]
        return {"input": _parse_preprocessing(steps)} | ({"labels": labels} if labels else {})
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise Error(
            f"{config_path} has an invalid Preprocess or label_list ({cause!r}). Correct or "
            "remove the file."
        ) from cause


def _parse_preprocessing(steps: dict[str, Any]) -> dict[str, Any]:
    """Every YAML scalar is a string here."""
    if "Resize" not in steps:
        return {}
    fields: dict[str, Any] = {"channels": "rgb", "divisor": 1, "mean": [0] * 3, "std": [1] * 3}
    if normalization := steps.get("NormalizeImage"):
        fields["divisor"] = 255 if normalization.get("is_scale", "true").lower() == "true" else 1
        if normalization.get("norm_type") != "none":
            fields |= {name: list(map(float, normalization[name])) for name in ("mean", "std")}
    height, width = map(int, steps["Resize"]["target_size"])
    if steps["Resize"].get("keep_ratio", "true").lower() == "false":
        fields |= {"size": [width, height], "fit": "stretch"}
    elif "Pad" in steps:
        fields |= {"size": [width, height], "fit": "top_left", "pad": 114}
    return fields


PADDLE = ModelFormat(
    "Paddle",
    _is_paddle,
    _load_graph,
    lambda path: [path.with_suffix(".pdiparams")],
    converts_to=OPENVINO_IR.name,
    read_spec_fields=_read_spec_fields,
)
