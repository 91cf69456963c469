"""The default settings that select detections from candidates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# Each threshold compiles another sparse body. Below the lowest, too many cells pass to gain.
SPARSE_CONF_THRESHOLDS = (0.25, 0.1)


@dataclass(frozen=True)
class Selection:
    """The selection method and its default thresholds, which the caller's options override."""

    method: Literal["nms", "top_k"] = "nms"
    conf: float = 0.25
    iou: float = 0.45
    max_det: int = 300
    agnostic: bool = False
    multi_label: bool = False
