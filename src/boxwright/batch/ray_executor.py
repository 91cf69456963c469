"""Distributes a job's files with Ray Data, and yields their events in order."""

from __future__ import annotations

import itertools
import pickle
import queue
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from threading import Event, Thread
from typing import Any

from boxwright.batch.position import Position, get_next_position
from boxwright.batch.ray_cluster import compute_worker_resources, list_live_nodes
from boxwright.batch.ray_worker import Shard, Worker
from boxwright.batch.serialization import deserialize_event
from boxwright.batch.task import Task
from boxwright.core.device import Device
from boxwright.core.errors import Error, summarize_exception
from boxwright.media.sources.file import is_video
from boxwright.reporting.results import FrameResult, StreamEvent

_MAX_IMAGES_PER_SHARD = 128
_SHARDS_PER_WORKER = 4  # In a short job, so that the workers finish at about the same time.
_POLL_INTERVAL_SECONDS = 0.1
_NODE_CHECK_INTERVAL_SECONDS = 60
_RESUME_HINT = "With --out, the results so far are saved, and --resume continues from them."


def create_shards(files: Sequence[Path], start: Position, worker_count: int) -> Iterator[Shard]:
    """Each video is one shard, and consecutive images share one."""
    remaining_files = files[start.file_index :]
    image_count = len(remaining_files) // (worker_count * _SHARDS_PER_WORKER)
    image_count = min(max(image_count, 1), _MAX_IMAGES_PER_SHARD)
    for are_videos, group in itertools.groupby(remaining_files, is_video):
        for shard_files in itertools.batched(group, 1 if are_videos else image_count):
            yield Shard(start, list(shard_files))
            start = Position(start.file_index + len(shard_files))


class RayExecutor:
    """Runs one job on the cluster to which the `ray` module is connected."""

    def __init__(
        self, ray: Any, task: Task, files: Sequence[Path], device: Device, worker_count: int | None
    ) -> None:
        self._ray, self._task, self._files = ray, task, files
        self._nodes = list_live_nodes(ray)
        self._resources = compute_worker_resources(self._nodes, device, worker_count)
        self.worker_count = self._resources.worker_count

    def generate_events(
        self, position: Position, labels: Sequence[str], stop: Event
    ) -> Generator[StreamEvent]:
        shards = list(create_shards(self._files, position, self.worker_count))
        if not shards:
            return
        self.worker_count = min(self.worker_count, len(shards))
        for row in self._poll_rows(self._generate_rows(shards), stop):
            for record in row:
                event = deserialize_event(record, self._files, labels)
                self._validate_order(event, position)
                position = get_next_position(event, position.file_index, self._task.every)
                yield event
        if position.file_index < len(self._files) and not stop.is_set():
            raise Error(
                f"Ray ended before {self._files[position.file_index]} was done. {_RESUME_HINT}"
            )

    def _validate_order(self, event: StreamEvent, expected: Position) -> None:
        """Verify Ray's guarantee that rerunning a shard neither repeats nor loses a row."""
        expected_files = self._files[expected.file_index : expected.file_index + 1]
        if event.source not in expected_files or (
            isinstance(event, FrameResult) and event.frame_index != expected.frame_index
        ):
            raise Error(f"Ray returned the frames of {event.source} out of order. {_RESUME_HINT}")

    def _generate_rows(self, shards: Sequence[Shard]) -> Iterator[Any]:
        data = self._ray.data
        context = data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # Sends each row immediately, however long its video is.
        context.enable_progress_bars = context.print_on_execution_start = False
        # Only images are prefetched. A video would wait behind another while some worker is idle.
        queue_depth = 1 if any(is_video(shard.files[0]) for shard in shards) else 2
        items = [{"shard": pickle.dumps(shard)} for shard in shards]
        dataset = data.from_items(items, override_num_blocks=len(items)).map_batches(
            Worker,
            fn_constructor_args=(self._task, str(Path.cwd()), self._task.compute_fingerprint()),
            batch_size=1,
            compute=data.ActorPoolStrategy(
                size=self.worker_count, max_tasks_in_flight_per_actor=queue_depth
            ),
            num_cpus=self._resources.cpus_per_worker,
            num_gpus=self._resources.gpus_per_worker,
        )
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(pickle.loads, batch["row"])

    def _poll_rows(self, rows: Iterable[Any], stop: Event) -> Iterator[Sequence[bytes]]:
        """Iterate `rows`, which blocks, in a thread, while checking `stop` and the nodes."""
        row_queue: queue.Queue[Any] = queue.Queue(2)

        def fetch_rows() -> None:
            try:
                for row in rows:
                    row_queue.put(row)
                row_queue.put(None)
            except Exception as cause:  # Ray's errors share no base class.
                reason = summarize_exception(cause)
                row_queue.put(Error(f"The job failed on Ray: {reason}. {_RESUME_HINT}"))

        Thread(target=fetch_rows, name="boxwright ray", daemon=True).start()
        last_activity_at = time.monotonic()
        while not stop.is_set():
            try:
                row = row_queue.get(timeout=_POLL_INTERVAL_SECONDS)
            except queue.Empty:
                if time.monotonic() - last_activity_at > _NODE_CHECK_INTERVAL_SECONDS:
                    self._validate_node_count()
                    last_activity_at = time.monotonic()
                continue
            if row is None:
                return
            if isinstance(row, Error):
                raise row
            yield row
            last_activity_at = time.monotonic()

    def _validate_node_count(self) -> None:
        """A lost node's worker waits for resources to restart, which blocks all later results."""
        if len(list_live_nodes(self._ray)) < len(self._nodes):
            raise Error(f"A node has left the Ray cluster, and was not replaced. {_RESUME_HINT}")
