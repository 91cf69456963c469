"""A detector of bright rectangles, whose correct result is known for any tiling."""

import cv2
import numpy as np

import boxwright as bw
from tests.support import specs

SPEC = specs.create_row_spec(size=(128, 128), pad=0)


def _detect_bright_rectangles(tensor):
    """Like a network, it misses objects under four pixels."""
    _, _, stats, _ = cv2.connectedComponentsWithStats(np.uint8(tensor[0, 0] > 0.5))
    return specs.create_row_tensor(
        [([x, y, x + w, y + h], 0.9, 0) for x, y, w, h, _ in stats[1:] if min(w, h) > 3]
    )


def detect_rectangles(boxes, size, format="grey", **options):
    grey = np.zeros(size[::-1], np.uint8)
    for left, top, right, bottom in boxes:
        grey[top:bottom, left:right] = 255
    chroma = np.full(((size[1] + 1) // 2, (size[0] + 1) // 2, 2), 128, np.uint8)
    frame = bw.Frame((grey, chroma), "nv12", range="full") if format == "nv12" else grey
    return bw.load(SPEC, engine=_detect_bright_rectangles, **options)(frame).xyxy


def assert_each_box_once(xyxy, boxes, pixel_tolerance=0.5):
    assert len(xyxy) == len(boxes)
    assert all((np.abs(xyxy - box).max(1) <= pixel_tolerance).sum() == 1 for box in boxes)
