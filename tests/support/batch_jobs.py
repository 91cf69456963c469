"""Runs and interrupts `boxwright detect` jobs in the working directory."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from boxwright import demo
from boxwright.cli.main import app
from tests.support.commands import COMMAND

OUTPUT_NAMES = ["results.jsonl", "results.csv", "results.json", "results.parquet", "labels"]
LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and Ray")


def run_job(*arguments, model=demo.MODEL):
    """Run in this process, which saves the import time. Return the exit code."""
    return app(["detect", str(model), *map(str, arguments)], standalone_mode=False)


@contextmanager
def start_job(*arguments, **options):
    command = [*COMMAND, "detect", demo.MODEL, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_journal(process, min_bytes):
    while sum(path.stat().st_size for path in Path().rglob(".*.journal")) < min_bytes:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


def interrupt_job(signal_number, *arguments, journal_bytes=10_000):
    """Return the job's output. The default size is reached early in the first video."""
    with start_job(*arguments) as process:
        wait_for_journal(process, journal_bytes)
        process.send_signal(signal_number)
        output = process.communicate()[0]
    expected_code = -signal_number if signal_number == signal.SIGKILL else 130
    assert process.returncode == expected_code, output
    return output


def read_files(directory=Path()):
    files = filter(Path.is_file, directory.rglob("*"))
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}
