"""Summarizes a run's detections for the terminal."""

from __future__ import annotations

from collections import Counter

from boxwright.reporting.results import FrameResult

_MAX_LISTED_DETECTIONS = 20
_MAX_LISTED_LABELS = 8


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class DetectionCounter:
    """Counts frames, and detections by label."""

    def __init__(self) -> None:
        self.frame_count = 0
        self._label_counts: Counter[str] = Counter()

    def add_result(self, result: FrameResult) -> None:
        self.frame_count += 1
        self._label_counts.update(result.detections.labels)

    def __str__(self) -> str:
        entries = [
            f"{count:,} {'of class ' * label.isdecimal()}{label}"
            for label, count in self._label_counts.most_common(_MAX_LISTED_LABELS)
        ]
        entries += ["..."] * (len(self._label_counts) > _MAX_LISTED_LABELS)
        total = format_count(self._label_counts.total(), "detection")
        return f"{total} ({', '.join(entries)})" if entries else "no detections"


def format_detection_lines(result: FrameResult) -> list[str]:
    """Return one line for each of the highest-scoring detections."""
    top_detections = result.detections[:_MAX_LISTED_DETECTIONS]
    label_width = max(map(len, top_detections.labels), default=0)
    lines = [
        f"  {label:<{label_width}}  {score:.2f}  [{', '.join(f'{value:.0f}' for value in box)}]"
        for box, score, _, label in top_detections
    ]
    omitted_count = len(result.detections) - len(top_detections)
    return lines + [f"  and {omitted_count} more; --out saves them all"] * bool(omitted_count)
