"""Times implementations in interleaved rounds, so that machine noise affects them equally."""

from __future__ import annotations

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    YOLO_OFFLINE="1",
    YOLO_AUTOINSTALL="false",
)


def time_interleaved(
    functions: Mapping[str, Callable[[], object]], rounds: int = 15, calls_per_round: int = 5
) -> dict[str, float]:
    """Return each function's median seconds per call. Each round starts with a warm-up call."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            function()
            for _ in range(calls_per_round):
                start = time.perf_counter()
                function()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def run_process(code: str, environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Return the seconds until `code` has run in a new process, and its peak megabytes."""
    print_peak_memory = (
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"
    )
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", f"{code}\n{print_peak_memory}"],
        stdout=subprocess.PIPE,
        env=environment,
    ) as child:
        line = next(line for line in child.stdout if line.strip().isdigit())
        return time.perf_counter() - start, int(line) / 1024


def format_duration(seconds: float) -> str:
    if seconds >= 0.5:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 2e-3 else f"{seconds * 1e6:.1f} us"


def print_timings(title: str, times: Mapping[str, float], own_name: str = "boxwright") -> None:
    peer_times = {name: value for name, value in times.items() if name != own_name}
    fastest = min(peer_times.values(), default=times[own_name])
    peer_text = ", ".join(f"{name} {format_duration(value)}" for name, value in peer_times.items())
    print(
        f"{title}: {format_duration(times[own_name])}"
        + f", {fastest / times[own_name]:.2f}x ({peer_text})" * bool(peer_times),
        flush=True,
    )


def assert_same_detections(
    detections: Any,
    peer_rows: np.ndarray,
    score_tolerance: float = 0.01,
    conf: float = 0.25,
    pixel_tolerance: float = 4,
) -> None:
    """`peer_rows` is [N, 6]: xyxy, score, class id. Scores near the threshold are ignored."""
    own_rows = np.column_stack([detections.xyxy, detections.scores, detections.class_ids])
    assert len(own_rows), "the frame has no detections to compare"
    min_score = max(conf, own_rows[-1, 4] * (len(own_rows) >= 300)) + score_tolerance
    for rows, other_rows in ((own_rows, peer_rows), (peer_rows, own_rows)):
        for row in rows[rows[:, 4] > min_score]:
            is_match = (
                np.abs(other_rows - row) <= [*[pixel_tolerance] * 4, score_tolerance, 0]
            ).all(1)
            assert is_match.any(), f"results differ: {row} has no match"


def describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"
