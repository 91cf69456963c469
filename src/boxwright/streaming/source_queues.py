"""Assigns sources to queues. One thread reads the sources of a queue in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from boxwright.core.errors import Error
from boxwright.media.sources.file import FileSource
from boxwright.media.sources.protocol import FrameSource

type SourceQueue = Iterable[FrameSource]

_MAX_OPEN_VIDEOS = 16
_MAX_LIVE_SOURCES = 256


def create_source_queues(sources: Sequence[FrameSource]) -> list[SourceQueue]:
    """Images share one queue, and videos share several. Every other source has its own."""
    queues: list[SourceQueue] = [
        [source] for source in sources if not isinstance(source, FileSource)
    ]
    if len(queues) > _MAX_LIVE_SOURCES:
        raise Error(
            f"sources has {len(queues)} live sources or iterables; expected at most "
            f"{_MAX_LIVE_SOURCES}."
        )
    files: list[FrameSource] = [source for source in sources if isinstance(source, FileSource)]
    videos = deque(source for source in files if source.info.is_video)
    queues += [_drain_queue(videos) for _ in range(min(len(videos), _MAX_OPEN_VIDEOS))]
    images = [source for source in files if not source.info.is_video]
    return [*queues, images] if images else queues


def _drain_queue(shared_queue: deque[FrameSource]) -> Iterator[FrameSource]:
    with suppress(IndexError):  # Another thread may empty it between a length check and a pop.
        while True:
            yield shared_queue.popleft()
