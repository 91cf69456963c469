"""Builds the error for a checkpoint, which gives its export command."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

from boxwright.core.errors import Error
from boxwright.formats.checkpoints import exporters
from boxwright.formats.checkpoints.exporters import Exporter
from boxwright.formats.hub_config import read_model_config

_EXPORTERS_BY_SUFFIX = {
    **dict.fromkeys((".h5", ".hdf5", ".keras"), exporters.KERAS),
    ".pdparams": exporters.PADDLE,
}
_PYTORCH_NAME = re.compile(
    r".*\.(pt|pth|pth\.tar|ckpt|safetensors|torchscript)|pytorch_model.*\.bin", re.I | re.S
)
_DETECTOR_ARCHITECTURE = re.compile(r"For(ObjectDetection|Segmentation)$")


def is_checkpoint_name(name: str) -> bool:
    path = PurePath(name)
    return path.suffix.lower() in _EXPORTERS_BY_SUFFIX or bool(_PYTORCH_NAME.fullmatch(path.name))


def quote_argument(value: object) -> str:
    if sys.platform == "win32":
        return f'"{value}"'  # A Windows path cannot contain a double quote.
    return shlex.quote(str(value))


def identify_checkpoint(
    name: str, config: dict[str, Any], scan: Callable[[], Sequence[str]]
) -> Exporter:
    """`config` is the config.json beside the file. `scan` is called only if they do not suffice."""
    path = PurePath(name)
    is_transformers_name = path.name.startswith(("model", "pytorch_model", "tf_model"))
    architectures = config.get("architectures")
    if is_transformers_name and isinstance(architectures, list) and architectures:
        if not _DETECTOR_ARCHITECTURE.search(architecture := str(architectures[0])):
            raise Error(
                f"The config.json of {name} has the architecture {architecture[:80]!r}, which is "
                "not an object detector. Check the model's name."
            )
        return exporters.TRANSFORMERS
    return _EXPORTERS_BY_SUFFIX.get(path.suffix.lower()) or exporters.select_exporter(scan())


def create_export_error(name: str, exporter: Exporter, file: Path, *first_commands: str) -> Error:
    """`first_commands` create `file`, which is absolute, as commands run in other directories."""
    command = exporter.command.format(
        file=quote_argument(file), directory=quote_argument(file.parent)
    )
    commands = "".join(f"\n  {line}" for line in (*first_commands, command))
    article = "an" if exporter.name.startswith(("Ultra", "MM", "RF", "RT")) else "a"
    return Error(
        f"{name} is {article} {exporter.name} checkpoint, which cannot run without its training "
        f"code. Export it {exporter.setup}, then pass the exported model:{commands}"
    )


def create_checkpoint_error(path: Path) -> Error:
    def scan() -> list[str]:
        from boxwright.formats.checkpoints.scan import scan_names  # Slow to import.

        with path.open("rb") as stream:
            return scan_names(stream)

    exporter = identify_checkpoint(str(path), read_model_config(path.parent), scan)
    return create_export_error(str(path), exporter, path.absolute())
