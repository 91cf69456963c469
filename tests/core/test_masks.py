"""Mask encodings, compared with pycocotools and OpenCV."""

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from boxwright.core.masks import MaskPatch, Masks


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.5, 1]), st.booleans())
def test_rle_and_polygons_are_lossless(seed, density, fills_frame):
    pixels = np.random.default_rng(seed).random((7, 9)) < density
    (left, top), size = ((0, 0), (9, 7)) if fills_frame else ((700, 2), (900, 40))
    masks = Masks([MaskPatch(np.float32(pixels) - 0.5, (left, top, left + 9, top + 7))], size)
    expected = coco_masks.encode(np.asfortranarray(masks[0], np.uint8))
    assert masks.rle(0) == {"size": expected["size"], "counts": expected["counts"].decode()}
    assert masks.areas.tolist() == [pixels.sum()]
    filled = np.zeros((28, 36), np.uint8)
    cv2.fillPoly(
        filled, [np.int32((polygon - (left, top)) * 4) for polygon in masks.polygons(0)], 1
    )
    assert np.array_equal(filled[2::4, 2::4], pixels)
