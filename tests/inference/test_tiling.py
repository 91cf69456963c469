"""Tiled detection, with an engine that detects bright rectangles, so results are exact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boxwright as bw
from tests.support.heads import SyntheticTaskModel
from tests.support.tiling import assert_each_box_once, detect_rectangles


@settings(max_examples=30)
@given(st.integers(0, 60), st.integers(0, 60), st.sampled_from(["grey", "nv12"]))
def test_small_objects_are_detected_once_at_any_offset(x, y, format):
    boxes = [(i, j, i + 12, j + 9) for i in range(x, 680, 17) for j in range(y, 360, 47)]
    assert len(detect_rectangles(boxes, (701, 381), format)) == 0
    assert_each_box_once(
        detect_rectangles(boxes, (701, 381), format, tile=True, max_det=999), boxes
    )


def test_thin_object_is_merged_and_large_object_is_not_split():
    thin, large = (30, 20, 600, 28), (100, 90, 500, 330)
    assert_each_box_once(detect_rectangles([thin], (700, 380), tile=True), [thin])
    assert_each_box_once(detect_rectangles([thin, large], (700, 380), tile=True), [thin, large], 6)


def test_frame_within_one_tile():
    assert_each_box_once(
        detect_rectangles([(5, 5, 60, 60)], (128, 100), tile=128), [(5, 5, 60, 60)]
    )


@pytest.mark.parametrize("extra", ["seg", "obb", (3, 2)])
def test_extras_are_translated_to_frame_coordinates(extra, tmp_path):
    model = SyntheticTaskModel("v8", "columns", extra=extra)
    path, image = model.save(tmp_path), model.create_bgr_image((256, 96))
    detections = bw.load(path, tile=True, tile_overlap=0, max_det=999)(image)
    tile_detections = bw.load(path)(image[:, 128:])
    pairs = [
        (i, j)
        for i, j in np.argwhere(
            np.abs(detections.xyxy[:, None] - tile_detections.xyxy - (128, 0) * 2).max(2) < 0.01
        )
        if abs(detections.scores[i] - tile_detections.scores[j]) < 1e-4
    ]
    assert len(pairs) > 1
    for i, j in pairs:
        if extra == "seg":
            assert (detections.masks[i][:, 128:] != tile_detections.masks[j]).mean() < 0.01
        elif extra == "obb":
            np.testing.assert_allclose(
                detections.xywhr[i], tile_detections.xywhr[j] + (128, 0, 0, 0, 0), atol=0.01
            )
        else:
            np.testing.assert_allclose(
                detections.keypoints[i], tile_detections.keypoints[j] + (128, 0, 0), atol=0.01
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 8}, "at least 32"),
        ({"tile": True, "tile_overlap": 1}, "0 to 0.9"),
        ({"tile": 32}, "4,096"),
    ],
)
def test_invalid_tiling_is_rejected(options, message):
    with pytest.raises(bw.Error, match=message):
        detect_rectangles([], (4000, 3000), **options)
