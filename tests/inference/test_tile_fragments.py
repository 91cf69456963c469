"""Objects truncated by tile edges, from scripted detections and from a trained model."""

import numpy as np
import pytest

import boxwright as bw
from boxwright.core.options import PostprocessOptions
from boxwright.inference.tile_merge import merge_tile_detections
from tests.support.tiling import assert_each_box_once, detect_rectangles

REGIONS = np.array([(0, 0, 1000, 600), (0, 0, 600, 600), (400, 0, 1000, 600)])
PERSON = (450, 100, 700, 550, 0.9, 0)


def merge_regions(*rows_by_region):
    """Rows are x1, y1, x2, y2, score and class_id, in frame pixels. Returns sorted boxes."""
    parts = []
    for region, rows in zip(REGIONS, rows_by_region, strict=True):
        table = np.array(rows, np.float32).reshape(-1, 6)
        boxes = table[:, :4] - np.tile(region[:2], 2).astype(np.float32)
        parts.append(bw.Detections(boxes, table[:, 4], table[:, 5].astype(np.int32)))
    detections = merge_tile_detections(
        parts, REGIONS, PostprocessOptions(0.25, 0.45, 300, None, False, False)
    )
    return sorted(map(tuple, detections.xyxy.tolist()))


@pytest.mark.parametrize(
    "fragment",
    [
        (560, 400, 600, 540, 0.95, 0),  # A leg.
        (580, 500, 600, 520, 0.5, 0),
        (500, 300, 600, 400, 0.6, 1),  # Misclassified.
        (0, 0, 600, 600, 0.6, 0),  # The entire tile.
    ],
)
def test_fragment_beside_the_complete_object_is_dropped(fragment):
    assert merge_regions([PERSON], [(450, 100, 600, 550, 0.8, 0), fragment], [PERSON]) == [
        PERSON[:4]
    ]


@pytest.mark.parametrize(
    ("left_rows", "right_rows"),
    [
        ([(500, 300, 520, 340, 0.5, 0)], []),  # Complete, inside a larger object of its class.
        ([(590, 300, 600, 340, 0.9, 0)], [(590, 300, 615, 340, 0.5, 0)]),
        ([(585, 300, 600, 330, 0.5, 1)], []),  # Truncated, of another class.
        ([(560, 10, 600, 80, 0.5, 0)], []),  # Truncated, outside every other object.
    ],
)
def test_small_object_is_kept(left_rows, right_rows):
    expected = sorted([PERSON[:4], (right_rows or left_rows)[0][:4]])
    assert merge_regions([PERSON], left_rows, right_rows) == expected


def test_empty_regions_give_no_detections():
    assert merge_regions([], [], []) == []


@pytest.mark.parametrize("overlap", [0, 0.01, 0.2])
def test_object_across_a_tile_edge_is_reported_once(overlap):
    boxes = [(120, 20, 136, 28), (250, 120, 262, 136), (300, 200, 520, 206)]
    assert_each_box_once(
        detect_rectangles(boxes, (1024, 256), tile=True, tile_overlap=overlap), boxes
    )


@pytest.mark.parametrize("tile", [640, 416])
@pytest.mark.parametrize(("image_name", "person_count"), [("bus.jpg", 4), ("zidane.jpg", 2)])
def test_person_count_in_photos(corpus, tile, image_name, person_count):
    detector = bw.load(corpus / "models/yolov8n_deq.onnx", tile=tile, classes=["person"])
    assert len(detector(corpus / "photos" / image_name)) == person_count
