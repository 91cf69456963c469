"""Records the time span of each stage, for the profiler."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """Times are from `time.perf_counter`."""

    stage: str
    thread: str
    start: float
    end: float


@dataclass
class Timeline:
    spans: list[Span] = field(default_factory=list)
    copied_byte_counts: list[int] = field(default_factory=list)

    def record_span(self, stage: str, start: float, end: float, copied_bytes: int = 0) -> None:
        self.spans.append(Span(stage, threading.current_thread().name, start, end))
        if copied_bytes:
            self.copied_byte_counts.append(copied_bytes)
