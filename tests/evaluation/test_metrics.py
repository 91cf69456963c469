"""CocoEvaluator, on detections with known scores."""

import numpy as np
import pytest

import boxwright as bw
from boxwright.evaluation.datasets.dataset import Label
from boxwright.evaluation.metrics import CocoEvaluator


@pytest.mark.parametrize(("angle", "expected_map"), [(np.pi / 4, 1), (-np.pi / 4, 0)])
def test_rotated_boxes_are_scored_by_their_polygons(angle, expected_map):
    """Both diagonals of a square have the same axis-aligned box."""
    polygon = [30, 20, 180, 170, 170, 180, 20, 30]
    detections = bw.Detections(np.float32([[20, 20, 180, 180]]), np.float32([0.9]), np.int32([0]))
    detections.xywhr = np.float32([[100, 100, 150 * 2**0.5, 10 * 2**0.5, angle]])
    evaluator = CocoEvaluator(["ship"])
    evaluator.add_image(
        1, (300, 200), [Label(0, (20, 20, 160, 160), segmentation=[polygon])], detections
    )
    scores = {task: evaluator.compute_score(task).map for task in evaluator.list_tasks()}
    assert scores == pytest.approx({"boxes": 1, "rotated_boxes": expected_map}, abs=0.1001)
