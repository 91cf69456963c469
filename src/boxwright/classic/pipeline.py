"""The three stages of a classic detector: preprocess, scan and group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from boxwright.classic.cascade_file import Cascade
from boxwright.classic.grouping import WindowGroups, group_windows
from boxwright.classic.hog_file import Hog
from boxwright.classic.scan_plan import ScanPlan, create_cascade_plan, create_hog_plan
from boxwright.classic.search import SearchOptions
from boxwright.core.detections import Detections
from boxwright.core.formulas import sigmoid
from boxwright.core.frame import Frame
from boxwright.core.geometry import Size
from boxwright.core.options import PostprocessOptions

_HALF_SCORE_MEMBER_COUNT = 3  # Scores 0.5. OpenCV's default keeps only groups with more members.


class Scanner(Protocol):
    """`parallelism` is the number of parts of a frame that it can scan concurrently."""

    parallelism: int

    def preprocess(self, frame: Frame, plan: ScanPlan) -> int: ...

    def scan(self) -> None: ...

    def get_hits(self) -> np.ndarray: ...


@functools.lru_cache(maxsize=64)
def get_scan_plan(
    model: Cascade | Hog, search_options: SearchOptions, size: Size, parallelism: int
) -> ScanPlan:
    if isinstance(model, Hog):
        return create_hog_plan(model, search_options, size, parallelism)
    return create_cascade_plan(model, search_options, size)


def detect_windows(
    scanner: Scanner, model: Cascade | Hog, search_options: SearchOptions, frame: Frame
) -> WindowGroups:
    plan = get_scan_plan(model, search_options, frame.size, scanner.parallelism)
    scanner.preprocess(frame, plan)
    scanner.scan()
    return group_windows(plan, scanner.get_hits(), search_options, frame.size)


class ClassicPipeline:
    """All frames have the same shape key, because a scanner resizes its own buffers."""

    max_batch_size, backend_name = 1, "numba"

    def __init__(
        self,
        model: Cascade | Hog,
        search_options: SearchOptions,
        postprocess_options: PostprocessOptions,
        labels: tuple[str, ...],
        create_scanner: Callable[[], Scanner],
    ) -> None:
        self.model, self.labels, self._create_scanner = model, labels, create_scanner
        self.search_options, self.postprocess_options = search_options, postprocess_options

    def get_shape_key(self, frame: Frame) -> None:
        return None

    def create_slot(self, key: None, batch_size: int, static_shape: bool) -> ClassicSlot:
        return ClassicSlot(self, self._create_scanner())


class ClassicSlot:
    def __init__(self, pipeline: ClassicPipeline, scanner: Scanner) -> None:
        self._pipeline, self._scanner, self.infer = pipeline, scanner, scanner.scan

    def preprocess(self, frames: Sequence[Frame]) -> int:
        pipeline, self._size = self._pipeline, frames[0].size
        self._plan = get_scan_plan(
            pipeline.model, pipeline.search_options, self._size, self._scanner.parallelism
        )
        return self._scanner.preprocess(frames[0], self._plan)

    def postprocess(self) -> list[Detections]:
        pipeline, options = self._pipeline, self._pipeline.postprocess_options
        groups = group_windows(
            self._plan, self._scanner.get_hits(), pipeline.search_options, self._size
        )
        if self._plan.kind == "hog":
            scores = sigmoid(np.clip(groups.weights, -80, 80)).astype(np.float32)
        else:
            scores = (
                groups.member_counts / (groups.member_counts + _HALF_SCORE_MEMBER_COUNT)
            ).astype(np.float32)
        count = min(int((scores > options.conf).sum()), options.max_det) * (
            options.classes != frozenset()
        )
        xyxy = groups.boxes[:count].astype(np.float32)
        xyxy[:, 2:] += xyxy[:, :2]
        return [Detections(xyxy, scores[:count], np.zeros(count, np.int32), pipeline.labels)]
