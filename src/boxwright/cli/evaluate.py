"""boxwright eval."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import boxwright
from boxwright.cli import options
from boxwright.cli.terminal import Progress, print_table
from boxwright.core.errors import Error
from boxwright.core.files import reject_input_overwrite
from boxwright.core.records import format_json

if TYPE_CHECKING:
    from boxwright.evaluation.evaluate import Evaluation


@options.add_option_groups(
    options.POSTPROCESS_OPTIONS, options.RUNTIME_OPTIONS, options.MODEL_OPTIONS
)
def evaluate(
    models: Annotated[list[str], typer.Argument(help="One or more models, to compare.")],
    dataset: options.Dataset,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw precision against recall here.")] = None,
    split: options.DatasetSplit = None,
    images: options.Images = None,
    conf: Annotated[float | None, typer.Option(help="Keep scores above this (0.001).")] = None,
    **settings: Any,
) -> None:
    """Measure COCO mAP and speed on labeled images."""
    results = []
    if plot is not None:
        _validate_plot_path(plot, Path(images or dataset))
    for model in models:
        with closing(Progress(1)) as progress_bar:
            results.append(
                boxwright.evaluate(
                    model,
                    dataset,
                    split=split,
                    images=images,
                    progress=lambda done_count, total: progress_bar.update(
                        done_count / total, done_count
                    ),
                    conf=conf,
                    **settings,
                )
            )
    if as_json:
        all_models = {"models": [result.to_dict() for result in results]} if results[1:] else {}
        typer.echo(format_json(results[0].to_dict() | all_models).encode())
    else:
        _print_results(results)
    if plot is not None:
        from boxwright.evaluation.plot import write_plot

        write_plot(results, plot)
        typer.echo(f"Wrote {plot}", err=as_json)


def _validate_plot_path(plot: Path, dataset: Path) -> None:
    from boxwright.evaluation.datasets.dataset import list_files_recursively

    if plot.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise Error(f"--plot is {plot}; expected a .png, .jpg or .webp file.")
    if plot.exists():
        inputs = list_files_recursively(
            dataset if dataset.is_dir() else dataset.parent, [plot.name.lower()]
        )
        reject_input_overwrite([plot], [file for file in inputs if file.parent != Path()])


def _print_results(results: Sequence[Evaluation]) -> None:
    names = [Path(result.model).name for result in results]
    names = (
        names
        if len(set(names)) == len(names)
        else [os.path.relpath(result.model) for result in results]
    )
    by_class = [{row.name: row for row in result.boxes.classes} for result in results]
    rows = [
        [
            row.name,
            f"{row.objects:,}",
            *(
                f"{scores[row.name].map:.3f}  {scores[row.name].map50:.3f}"
                if row.name in scores
                else ""
                for scores in by_class
            ),
        ]
        for row in results[0].boxes.classes
    ]
    print_table([["Boxes' mAP and mAP50", "Objects", *names], *rows])
    rows = [[f"{results[0].pictures:,} images", *names]]
    for task in ("boxes", "rotated_boxes", "masks", "keypoints"):
        scores = [getattr(result, task) for result in results]
        for title, field in (("mAP", "map"), ("mAP50", "map50")) if any(scores) else ():
            cells = (f"{getattr(score, field):.3f}" if score else "" for score in scores)
            rows.append([f"{task.capitalize().replace('_', ' ')} {title}", *cells])
    limits = [result.boxes.max_detections for result in results]
    rows.append(["Max detections per image and class", *(f"{limit:,}" for limit in limits)])
    for title, field in (
        ("Best F1", "f1"),
        ("  at --conf", "conf"),
        ("  precision", "precision"),
        ("  recall", "recall"),
    ):
        rows.append(
            [title, *(f"{getattr(result.best_threshold, field):.3f}" for result in results)]
        )
    print_table(
        [*rows, ["Images per second", *(f"{result.pictures_per_second:.1f}" for result in results)]]
    )
