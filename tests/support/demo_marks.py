"""The ground truth of the demo image."""

import json

from boxwright import demo
from tests.support import reference

MARK_BOXES = {
    mark["label"]: mark["box"] for mark in json.loads(demo.IMAGE.with_suffix(".json").read_text())
}


def assert_demo_marks(labeled_boxes, min_iou=0.7):
    """Assert that the (label, xyxy) pairs, in the demo image's pixels, are each mark once."""
    assert sorted(label for label, _ in labeled_boxes) == sorted(MARK_BOXES)
    for label, box in labeled_boxes:
        assert reference.compute_iou(MARK_BOXES[label], box) > min_iou, (label, box)
