"""Runs the checks, and turns any exception into a failed result."""

from __future__ import annotations

import functools
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from boxwright.core.errors import Error
from boxwright.kernels.cuda import compiler
from boxwright.kernels.cuda.numba_compat import assume_capability
from boxwright.selftest.checks import DeviceChecks, SkippedError


class CheckResult(NamedTuple):
    device: str
    name: str
    status: Literal["pass", "fail", "skip"]
    ms_per_frame: float | None = None
    message: str = ""


def parse_architecture(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)", text.lower())):
        raise Error(f"--cuda-arch is {text!r}; expected a name such as sm_87.")
    return int(match[1]), int(match[2])


def check_devices(devices: Sequence[str], is_requested: bool) -> Iterator[CheckResult]:
    """A runtime that is not installed is a failure only on a device that `is_requested`."""
    with tempfile.TemporaryDirectory() as directory:
        for device in devices:
            checks = DeviceChecks(device, Path(directory))
            if remedy := checks.find_missing_runtime():
                yield CheckResult(
                    device, "networks", "fail" if is_requested else "skip", None, remedy
                )
            for name, check in () if remedy else checks.list_network_checks():
                yield _run_check(device, name, check)
            for name, check in checks.list_classic_checks():
                yield _run_check(device, name, check)


def compile_kernels(capability: tuple[int, int]) -> Iterator[CheckResult]:
    def compile_kernel(name: str) -> None:
        with assume_capability(capability):
            compiler.compile_kernel(name, capability)

    architecture = f"sm_{capability[0]}{capability[1]}"
    for name in compiler.KERNEL_NAMES:
        yield _run_check(architecture, f"compile {name}", functools.partial(compile_kernel, name))


def _run_check(device: str, name: str, check: Callable[[], float | None]) -> CheckResult:
    try:
        seconds = check()
    except SkippedError as error:
        return CheckResult(device, name, "skip", None, str(error))
    except Error as error:
        return CheckResult(device, name, "fail", None, str(error))
    except Exception as cause:  # A defect in a library or in Boxwright, which the report locates.
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        location = f"{Path(frame.filename).name}:{frame.lineno}"
        return CheckResult(device, name, "fail", None, f"{cause!r} at {location}")
    return CheckResult(device, name, "pass", seconds and round(seconds * 1e3, 3))
