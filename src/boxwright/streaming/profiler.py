"""Measures each stage of a stream, and identifies the bottleneck."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.spec import Spec
from boxwright.inference.detector import Detector
from boxwright.reporting.results import FrameResult, SourceName
from boxwright.streaming.source_queues import SourceQueue
from boxwright.streaming.stream import create_scheduler, generate_results
from boxwright.streaming.timeline import Span, Timeline

STAGES = ("decode", "prepare", "infer", "finish", "consume")
_WARMUP_FRAME_COUNT = 8
_VERDICTS = {
    "source": "The source sets the pace, and no frame is dropped. Nothing needs to change.",
    "decode": "Decoding is the bottleneck. A source with fewer pixels would help most.",
    "prepare": "Preparing frames is the bottleneck. Smaller frames, or ones that are "
    "on the device already, would help most.",
    "infer": "The network is the bottleneck. A smaller --input-size or model would help most, "
    "and then --every 2 or --precision native.",
    "finish": "Decoding boxes and NMS are the bottleneck. A higher --conf would help most.",
    "consume": "Drawing and writing results is the bottleneck. Leaving out --draw would help most.",
}
_CLASSIC_VERDICTS = {
    "infer": "Scanning windows is the bottleneck. A larger --min-size would help most, and then a "
    "larger --scale-factor or --every 2.",
    "finish": "Grouping windows is the bottleneck. A larger --min-size or --hit-threshold would "
    "help most.",
}


def profile_stream(
    detector: Detector,
    queues: Sequence[SourceQueue],
    max_frame_count: int,
    consume: Callable[[FrameResult], Any] | None = None,
    **options: Any,
) -> tuple[dict[str, Any], list[Span]]:
    """Return the report and the spans of up to `max_frame_count` frames after the warmup."""
    timeline, result_times, ages = Timeline(), [], []
    drop_ranges: dict[SourceName, list[int]] = {}  # The first and the last `dropped_count`.
    is_live = False
    scheduler = create_scheduler(detector, queues, timeline=timeline, **options)
    with closing(generate_results(scheduler)) as results:
        for result in results:
            result_times.append(time.perf_counter())
            ages.append(result_times[-1] - result.read_at)
            if len(result_times) > _WARMUP_FRAME_COUNT:
                drop_range = drop_ranges.setdefault(result.source, [result.dropped_count, 0])
                drop_range[1] = result.dropped_count
            is_live = is_live or result.is_live
            if consume:
                consume(result)
            if len(result_times) == max_frame_count + _WARMUP_FRAME_COUNT:
                break
    if len(result_times) < 2 * _WARMUP_FRAME_COUNT:
        raise Error(
            f"The sources have {len(result_times)} frames; a profile needs at least "
            f"{2 * _WARMUP_FRAME_COUNT}. Pass a video or a directory."
        )
    start, end = result_times[_WARMUP_FRAME_COUNT - 1], result_times[-1]
    frame_count = len(result_times) - _WARMUP_FRAME_COUNT
    spans = [span for span in timeline.spans if span.end > start and span.start < end]
    stages = {
        name: _summarize_stage([span for span in spans if span.stage == name], start, end)
        for name in (*STAGES, "wait")
    }
    wait_summary = stages.pop("wait")
    dropped_count = sum(last - first for first, last in drop_ranges.values())
    # A live source always appears busy, since reading it is mostly waiting for its next frame.
    bottleneck = max(STAGES[is_live:], key=lambda name: stages[name]["busy"])
    bottleneck = "source" if is_live and not dropped_count else bottleneck
    verdicts = _VERDICTS if isinstance(detector.spec, Spec) else _VERDICTS | _CLASSIC_VERDICTS
    report = {
        "engine": detector.engine,
        "device": detector.device,
        "frames": frame_count,
        "frames_per_second": frame_count / (end - start),
        "stages": stages,
        "waiting": {key: wait_summary[key] for key in ("p50_ms", "p99_ms")},
        "device_busy": stages["infer"]["busy"],
        "bytes_copied_per_frame": sum(timeline.copied_byte_counts) // len(result_times),
        "frame_age": _compute_percentiles(ages[_WARMUP_FRAME_COUNT:]),
        "dropped": dropped_count,
        "bottleneck": bottleneck,
        "verdict": verdicts[bottleneck],
    }
    return report, spans


def _compute_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    p50_ms, p99_ms = np.percentile(seconds or [0], [50, 99]) * 1e3
    return {"p50_ms": float(p50_ms), "p99_ms": float(p99_ms)}


def _summarize_stage(spans: Sequence[Span], start: float, end: float) -> dict[str, float]:
    """`busy` is the fraction of the time from `start` to `end` that at least one span covers."""
    busy_seconds, covered_until = 0.0, start
    for span in sorted(spans, key=lambda span: span.start):
        busy_seconds += max(min(span.end, end) - max(span.start, covered_until), 0)
        covered_until = max(covered_until, span.end)
    durations = [span.end - span.start for span in spans]
    return {**_compute_percentiles(durations), "busy": busy_seconds / (end - start)}


def create_trace_events(spans: Sequence[Span]) -> dict[str, Any]:
    """Return the Trace Event format, which Perfetto opens. Wait spans overlap, so are omitted."""
    spans = [span for span in spans if span.stage != "wait"]
    thread_names = sorted({span.thread for span in spans})
    thread_ids = {name: thread_id for thread_id, name in enumerate(thread_names, 1)}
    origin = min(span.start for span in spans)
    events: list[dict[str, Any]] = [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": thread_id, "args": {"name": name}}
        for name, thread_id in thread_ids.items()
    ]
    events += [
        {
            "name": stage,
            "ph": "X",
            "pid": 1,
            "tid": thread_ids[thread],
            "ts": (start - origin) * 1e6,
            "dur": (end - start) * 1e6,
        }
        for stage, thread, start, end in spans
    ]
    return {"traceEvents": events}
