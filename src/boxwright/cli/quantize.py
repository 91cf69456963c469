"""boxwright quantize."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import boxwright
from boxwright.cli import options


@options.add_option_groups(options.MODEL_OPTIONS)
def quantize(
    model: options.Model,
    dataset: options.Dataset,
    output: Annotated[Path, Option("-o", "--output", "--out", help="The .onnx file to write.")],
    max_drop: Annotated[float, Option(help="The maximum mAP loss, in points out of 100.")] = 1.0,
    split: options.DatasetSplit = None,
    images: options.Images = None,
    engine: options.Engine = "auto",
    target: Annotated[str, Option(help="cpu, or tensorrt for symmetric int8.")] = "cpu",
    **overrides: Any,
) -> None:
    """Write an INT8 model, if it stays accurate and is faster on this machine."""
    result = boxwright.quantize(
        model,
        dataset,
        output,
        max_drop=max_drop,
        split=split,
        images=images,
        engine=engine,
        target=target,
        **overrides,
    )
    print(f"{result}\nWrote {result.path}")
