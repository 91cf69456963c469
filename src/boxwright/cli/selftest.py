"""boxwright selftest."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from typing import Annotated

import typer

from boxwright.core.records import format_json


def selftest(
    device: Annotated[
        str | None, typer.Option(help="Check only this device. By default, all that are present.")
    ] = None,
    cuda_arch: Annotated[
        str | None, typer.Option(metavar="sm_87", help="Also compile the CUDA kernels for it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check this installation on this machine's devices. Its output is what a bug report needs."""
    from boxwright.backends.registry import select_device
    from boxwright.selftest import environment, runner

    logging.getLogger("boxwright").setLevel(logging.ERROR)  # Warnings would clutter results.
    kernel_results = (
        runner.compile_kernels(runner.parse_architecture(cuda_arch)) if cuda_arch else ()
    )
    versions, devices = environment.get_versions(), environment.find_devices()
    if not as_json:
        print(*(f"{name}: {value}" for name, value in (versions | devices).items()), "", sep="\n")
    device_names = [select_device("auto", device).name] if device else list(devices)
    results = []
    for result in itertools.chain(runner.check_devices(device_names, bool(device)), kernel_results):
        results.append(result)
        if not as_json:
            detail = f"{result.ms_per_frame:8.2f} ms" if result.ms_per_frame else result.message
            line = f"{result.status:5} {result.device:9} {result.name:30} {detail}"
            print(line.rstrip(), flush=True)
    counts = Counter(result.status for result in results)
    if as_json:
        report = {"passed": not counts["fail"], "versions": versions, "devices": devices}
        typer.echo(
            format_json(report | {"checks": [result._asdict() for result in results]}).encode()
        )
    else:
        print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped.")
    raise typer.Exit(int(bool(counts["fail"])))
