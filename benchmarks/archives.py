"""Times one job in one process and on a local Ray cluster, and checks that the results are equal.

python benchmarks/archives.py MODEL SOURCE... [detect's options]
"""

from __future__ import annotations

import filecmp
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import describe_processor

_WARM_UP_FRACTION, _ROUNDS = 0.1, 3


def time_job(arguments: list[str], output_path: Path) -> tuple[float, float, int]:
    """Return the command's total seconds, steady-state frames per second and frame count."""
    command = [
        sys.executable,
        "-u",
        "-m",
        "boxwright",
        "detect",
        *arguments,
        "--out",
        str(output_path),
    ]
    start, completions = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(line, time.perf_counter()) for line in process.stdout or ()]
    seconds = time.perf_counter() - start
    assert process.returncode == 0, "the job failed"
    frame_count = 0
    for line, timestamp in lines:  # Each source prints a line as it ends.
        if match := re.search(r" \(\d+x\d+(?:, ([\d,]+) frames?)?\): ", line):
            frame_count += int((match[1] or "1").replace(",", ""))
            completions.append((frame_count, timestamp))
    warm_up_frame_count, warm_up_end = next(
        completion for completion in completions if completion[0] >= frame_count * _WARM_UP_FRACTION
    )
    assert warm_up_frame_count < frame_count, "give several sources, and not the longest last"
    return (
        seconds,
        (frame_count - warm_up_frame_count) / (completions[-1][1] - warm_up_end),
        frame_count,
    )


def main() -> None:
    print(describe_processor())
    with tempfile.TemporaryDirectory() as directory:
        local_path, ray_path = Path(directory, "here.jsonl"), Path(directory, "there.jsonl")
        for _ in range(_ROUNDS):
            local_run = time_job(sys.argv[1:], local_path)
            ray_run = time_job([*sys.argv[1:], "--ray", "local"], ray_path)
            assert filecmp.cmp(local_path, ray_path, shallow=False), "the results differ"
            total_overhead = ray_run[0] / local_run[0] - 1
            steady_overhead = local_run[1] / ray_run[1] - 1
            print(
                f"{local_run[2]:,} frames: one process {local_run[0]:.1f} s, "
                f"--ray local {ray_run[0]:.1f} s. "
                f"Overhead: {total_overhead:.1%} total, {steady_overhead:.1%} in steady state",
                flush=True,
            )


if __name__ == "__main__":
    main()
