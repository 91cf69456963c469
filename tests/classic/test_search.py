"""Validation of a classic detector's options."""

import pytest

import boxwright as bw
from tests.support.cascades import (
    generate_cascade_xml,
    write_cascade,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 50, "max_size": (40, 60)}, "above the maximum"),
        ({"scale_factor": 1}, "at least 1.001"),
        ({"min_size": "big"}, "width, height"),
        ({"padding": 8}, "option of HOG"),
        ({"iou": 0.5}, "option of networks"),
        ({"labels": ["a", "b"]}, "1 class, but 2"),
        ({"device": "npu"}, "cpu, cuda"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    with pytest.raises(bw.Error, match=message):
        bw.load(write_cascade(tmp_path, generate_cascade_xml()), **options)
