"""boxwright inspect."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from boxwright.cli import options
from boxwright.cli.terminal import print_sections
from boxwright.core.errors import Error
from boxwright.core.records import format_json


@options.add_option_groups(options.MODEL_OPTIONS)
def inspect(
    model: options.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print the Spec, for --spec.")] = False,
    device: Annotated[
        str | None,
        typer.Option(help="Report the nodes that fall back from it: gpu, cuda, tensorrt."),
    ] = None,
    **overrides: Any,
) -> None:
    """Explain a model's input, its outputs, and the assumptions made about them."""
    from boxwright.formats.classic import CLASSIC
    from boxwright.loading.model import Model
    from boxwright.loading.resolve import resolve_model
    from boxwright.reporting.explanation import Section, create_split_section, explain_spec

    if as_json and device:
        raise Error("--json prints the Spec, which does not depend on --device. Pass one of them.")
    if (resolved := resolve_model(model)).format is CLASSIC:
        _inspect_classic(resolved.path, as_json, **overrides)
        return
    source = Model(resolved, quiet=True, **overrides)
    if as_json:
        typer.echo(source.spec.to_json().encode())
        return
    sections = explain_spec(source.spec)
    if source.split:
        sections.insert(1, create_split_section(source.split))
    if device:
        from boxwright.loading.node_placement import describe_node_placement

        sections.append(Section(f"This file on {device}", describe_node_placement(source, device)))
    print_sections(sections)


def _inspect_classic(source: Any, as_json: bool, **overrides: Any) -> None:
    from boxwright.loading.classic import load_classic

    summary = load_classic(source, **overrides).to_dict()
    if as_json:
        typer.echo(format_json(summary).encode())
        return
    lines = [f"{name.replace('_', ' ').capitalize()}: {value}" for name, value in summary.items()]
    print_sections([("Model", lines)])
