"""`draw` annotates a copy of an array, a PIL image or a YUV frame."""

import cv2
import numpy as np
from PIL import Image

import boxwright as bw


def test_draw_returns_an_annotated_copy_of_the_same_type():
    detections = bw.Detections(
        np.float32([[40, 60, 160, 140]]), np.float32([0.9]), np.int32([0]), ["x"]
    )
    bgr = np.full((200, 300, 3), 90, np.uint8)
    annotated = bw.draw(bgr, detections)
    is_modified = (annotated != 90).any(2)
    assert (bgr == 90).all()
    assert is_modified[[60, 139], 40:160].all() and is_modified[60:140, [40, 159]].all()
    assert not is_modified[65:135, 45:155].any() and not is_modified[140:].any()
    np.testing.assert_array_equal(
        np.asarray(bw.draw(Image.fromarray(bgr), detections))[..., ::-1], annotated
    )

    i420 = bw.draw(
        bw.Frame(cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420), "i420"), detections
    ).to_numpy()
    packed_i420 = np.concatenate([plane.ravel() for plane in i420]).reshape(300, 300)
    np.testing.assert_allclose(
        cv2.cvtColor(packed_i420, cv2.COLOR_YUV2BGR_I420)[60:], annotated[60:], atol=3
    )
