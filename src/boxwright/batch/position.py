"""The point in a job's files from which it starts or resumes."""

from __future__ import annotations

from typing import NamedTuple

from boxwright.reporting.results import SourceEnd, StreamEvent


class Position(NamedTuple):
    """The next frame to process, and the index of its file in the job."""

    file_index: int = 0
    frame_index: int = 0


def get_next_position(event: StreamEvent, file_index: int, every: int) -> Position:
    """Return the position after `event`, which belongs to the file at `file_index`."""
    if isinstance(event, SourceEnd):
        return Position(file_index + 1)
    return Position(file_index, event.frame_index + every)
