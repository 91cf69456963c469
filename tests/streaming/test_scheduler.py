"""Batching across sources, the batch delay, the start index and failed sources."""

import threading

import numpy as np

from boxwright.core.detections import Detections
from boxwright.core.errors import Error
from boxwright.media.decode_options import DecodeOptions
from boxwright.media.sources.iterable import IterableSource
from boxwright.reporting.results import FrameResult, SourceEnd
from boxwright.streaming.scheduler import Scheduler, WorkerConfig

IMAGE = np.zeros((4, 4, 3), np.uint8)
TIMEOUT = 60


def create_config(on_batch, max_batch_size=1, max_batch_delay=0.0):
    def detect_frames(frames, timeline, serial_executor):
        on_batch(frames)
        return [Detections.empty() for _ in frames]

    return WorkerConfig(detect_frames, 1, max_batch_size, DecodeOptions(), max_batch_delay)


def record_batch_sizes(iterables, max_batch_delay, on_batch):
    sizes = []
    config = create_config(
        lambda frames: (sizes.append(len(frames)), on_batch()), 8, max_batch_delay
    )
    queues = [[IterableSource(images, index)] for index, images in enumerate(iterables)]
    events = list(Scheduler(queues, config).generate_events())
    assert not any(event.error for event in events if isinstance(event, SourceEnd))
    return sizes


def summarize_events(scheduler):
    """Return the frame index of each result, and the error of each end."""
    return [
        event.frame_index if isinstance(event, FrameResult) else event.error
        for event in scheduler.generate_events()
    ]


def test_synchronized_sources_share_batches():
    barrier = threading.Barrier(5, timeout=TIMEOUT)

    def generate_frames():
        for _ in range(3):
            yield IMAGE
            barrier.wait()

    sources = [generate_frames() for _ in range(4)]
    assert record_batch_sizes(sources, TIMEOUT, barrier.wait) == [4, 4, 4]


def test_a_stalled_source_does_not_block_the_others():
    has_detected = threading.Event()

    def generate_frames():
        assert has_detected.wait(TIMEOUT)
        yield IMAGE

    assert record_batch_sizes([[IMAGE], generate_frames()], 0.01, has_detected.set) == [1, 1]


def test_start_index_applies_only_to_the_first_source():
    queue = [IterableSource([IMAGE] * 7, index) for index in range(2)]
    scheduler = Scheduler([queue], create_config(lambda _: None), every=2, start_index=4)
    assert summarize_events(scheduler) == [4, 6, None, 0, 2, 4, 6, None]


def test_a_source_ends_at_its_first_error_and_the_next_one_runs():
    error, invalid_image = Error("invalid frame"), np.zeros((2, 2, 3), np.uint8)

    def reject_invalid_frame(frames):
        if frames[0].size == (2, 2):
            raise error

    queue = [IterableSource([IMAGE, invalid_image, *[IMAGE] * 20], 0), IterableSource([IMAGE], 1)]
    scheduler = Scheduler([queue], create_config(reject_invalid_frame))
    assert summarize_events(scheduler) == [0, error, 0, None]
