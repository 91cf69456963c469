"""boxwright doctor."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, echo

import boxwright
from boxwright.cli import options
from boxwright.cli.outputs import SPEC_SIGNATURE, write_spec_file
from boxwright.cli.terminal import print_sections
from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import reject_input_overwrite
from boxwright.core.provenance import reject_foreign_json
from boxwright.core.records import format_json, read_json_object

if TYPE_CHECKING:
    from boxwright.diagnostics.findings import Diagnosis

_NPU_PANEL = "NPU outputs"
_QUESTION_TITLES = {
    "scale": "Pixel scale",
    "channels": "Color order",
    "padding": "Padding",
    "head": "Head",
    "size": "Input size",
}
_MAX_RANKED_ROWS = 6


@options.add_option_groups(options.MODEL_OPTIONS)
def doctor(
    model: options.Model,
    pictures: Annotated[
        list[str], Argument(help="Images, directories, globs or a labeled dataset.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", "--out", help="Where to write the best Spec.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    most_pictures: Annotated[int, Option(help="The maximum number of images.", min=1)] = 24,
    engine: options.Engine = "auto",
    dump: Annotated[
        Path | None,
        Option(
            help="A split model's outputs for one image, from numpy.savez.",
            rich_help_panel=_NPU_PANEL,
        ),
    ] = None,
    layout: Annotated[
        str, Option(help="nchw, or nhwc for channels-last outputs.", rich_help_panel=_NPU_PANEL)
    ] = "nchw",
    quantization: Annotated[
        Path | None,
        Option(help='JSON of {"name": [scale, zero point]}.', rich_help_panel=_NPU_PANEL),
    ] = None,
    mapping: Annotated[
        Path | None, Option(help='JSON of {"NPU name": "body name"}.', rich_help_panel=_NPU_PANEL)
    ] = None,
    chip_sigmoid: options.ChipSigmoid = False,
    **overrides: Any,
) -> None:
    """Diagnose silent faults in a model or its processing, and fit what its file omits."""
    if dump is not None:
        if pictures[1:]:
            raise Error(f"{len(pictures)} images were passed; expected 1, the input of --dump.")
        _compare_dump(
            Path(model), Path(pictures[0]), dump, layout, quantization, mapping, chip_sigmoid
        )
    if output is not None:
        if output.suffix.lower() != ".json":
            raise Error(f"--output is {output}; expected a .json file.")
        reject_input_overwrite(
            [output], [*options.list_model_inputs(model, overrides), *map(Path, pictures)]
        )
        reject_foreign_json(output, SPEC_SIGNATURE)
    diagnosis = boxwright.doctor(
        model, pictures, most_pictures=most_pictures, engine=engine, **overrides
    )
    if as_json:
        echo(format_json(diagnosis.to_dict()).encode())
    else:
        _print_diagnosis(diagnosis)
    default_path = Path(f"{Path(model).stem}.spec.json")
    faults = {finding.fault for finding in diagnosis.findings}
    if diagnosis.spec is None and "unknown_head" in faults:
        raise Error(f"No Spec was written. {' '.join(diagnosis.doubts)}")
    is_changed = any(row.is_chosen != row.is_current for row in diagnosis.ranking) or bool(
        faults & {"anchors", "box_coding"}
    )
    if output is None and (is_changed or (overrides["spec"] and diagnosis.findings)):
        output = default_path if not default_path.exists() else None
        if output is None:
            echo(f"{default_path} exists. Pass -o FILE to write the best Spec.", err=as_json)
    if output is not None and diagnosis.spec is not None:
        write_spec_file(output, diagnosis.spec)
        echo(f"Wrote the best Spec. Use it with --spec {output}", err=as_json)


def _print_diagnosis(diagnosis: Diagnosis) -> None:
    sections = []
    for question, title in _QUESTION_TITLES.items():
        rows = [row for row in diagnosis.ranking if row.question == question]
        lines = [
            f"{row.evidence:4.0%}  {row.answer}"
            + "  (in use)" * row.is_current
            + "  (chosen)" * (row.is_chosen and not row.is_current)
            for rank, row in enumerate(rows)
            if rank < _MAX_RANKED_ROWS or row.is_current or row.is_chosen
        ]
        sections.append((f"{title}, by evidence", lines))
    if fit := diagnosis.fit:
        anchors = " ".join(f"{width:.0f},{height:.0f}" for width, height in fit.anchors)
        lines = [
            f"{fit.certainty.capitalize()}: {fit.coding} coding with anchors {anchors}",
            f"Standard error {fit.anchor_error:.0%}. Boxes of one object have a median IoU of "
            f"{fit.agreement:.2f}.",
        ]
        sections.append((f"Head, fitted to {fit.image_count} shifted and scaled images", lines))
    findings = [
        f"{finding.certainty.capitalize()}: {finding.message}" for finding in diagnosis.findings
    ]
    summary = findings or ["Nothing is wrong that these images show."]
    # Without a Spec, the error message has the doubts.
    doubts = diagnosis.doubts if diagnosis.spec else ()
    print_sections(
        [*sections, (f"Findings, from {diagnosis.pictures} images", [*summary, *doubts])]
    )


def _compare_dump(
    directory: Path,
    image: Path,
    dump: Path,
    layout: str,
    quantization: Path | None,
    mapping: Path | None,
    chip_sigmoid: bool,
) -> None:
    """Compare an NPU's dumped tensors with the float body's, and exit with 1 on a mismatch."""
    decoder = boxwright.Decoder(
        directory,
        layout=layout,
        quantization=read_json_object(quantization, "quantization file") if quantization else None,
        mapping=read_json_object(mapping, "mapping file") if mapping else None,
        chip_sigmoid=chip_sigmoid,
    )
    results = decoder.compare(_load_arrays(dump), image)
    for name, error, is_off, cause in results:
        print(f"{'OFF' if is_off else 'ok '}  {error:7.1%}  {name}  {cause}".rstrip())
    raise Exit(int(any(result.is_off for result in results)))


def _load_arrays(path: Path) -> dict[str, Any]:
    import numpy as np

    try:
        loaded = np.load(path)
        return {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as cause:
        raise Error(
            f"Cannot read {path} as arrays from numpy.savez: {summarize_exception(cause)}."
        ) from cause
