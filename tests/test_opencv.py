"""The OpenCV-compatible interface."""

import cv2
import numpy as np
import pytest

import boxwright as bw
from boxwright import opencv
from tests.support.cascades import (
    create_texture,
    generate_cascade_xml,
    require_opencv_4,
    write_cascade,
)

require_opencv_4()


def test_cascade_return_types_match_opencv(tmp_path):
    path = write_cascade(tmp_path, generate_cascade_xml())
    classifier, opencv_classifier = (
        opencv.CascadeClassifier(filename=path),
        cv2.CascadeClassifier(filename=path),
    )

    def describe_types(value):
        is_tuple = isinstance(value, tuple)
        return [*map(describe_types, value)] if is_tuple else (value.dtype, value.shape)

    for image in (create_texture(90, 70), np.zeros((40, 40), np.uint8)):
        for name in ("detectMultiScale", "detectMultiScale2"):
            options = {"image": image, "minSize": (14, 14), "flags": opencv.CASCADE_SCALE_IMAGE}
            assert describe_types(getattr(classifier, name)(**options)) == describe_types(
                getattr(opencv_classifier, name)(**options)
            )
    for name in ("empty", "getOriginalWindowSize", "getFeatureType", "isOldFormatCascade"):
        assert getattr(classifier, name)() == getattr(opencv_classifier, name)()
    assert opencv.cvtColor is cv2.cvtColor
    missing = opencv.CascadeClassifier(tmp_path / "none.xml")
    assert missing.empty()
    with pytest.raises(bw.Error, match=r"none\.xml does not exist"):
        missing.detectMultiScale(image)
