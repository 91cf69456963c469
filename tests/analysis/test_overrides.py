"""Options and partial Spec files that override an inferred Spec."""

import json

import pytest

import boxwright as bw
from tests.support import reference
from tests.support.entry_points import assert_load_and_decoder_match
from tests.support.models import (
    CUSTOM_ANCHORS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    V5_ANCHORS,
    EarlyYolox,
    SyntheticModel,
)
from tests.support.specs import write_partial_spec


def test_assumed_anchors_are_marked_and_can_be_overridden(tmp_path):
    synthetic = SyntheticModel("v5", "flat_rows", anchors=CUSTOM_ANCHORS)
    assumed = bw.describe(synthetic.save(tmp_path))
    assert (assumed.origins["anchors"], assumed.origins["coding"]) == ("assumed", "assumed")
    assert list(assumed.levels[0].anchors) == V5_ANCHORS[8]
    overridden = assert_load_and_decoder_match(
        synthetic, tmp_path, anchors=[CUSTOM_ANCHORS[stride] for stride in (8, 16, 32)]
    )
    assert overridden.origins["anchors"] == "given"
    overridden.save(tmp_path / "spec.json")
    assert (
        assert_load_and_decoder_match(synthetic, tmp_path, spec=tmp_path / "spec.json")
        == overridden
    )
    assert bw.describe(synthetic.save(tmp_path), box_coding="Darknet").coding == "sigmoid_exp"


def test_partial_spec_overrides_one_field(tmp_path):
    synthetic, image = (
        SyntheticModel("v8", "columns"),
        SyntheticModel("v8", "columns").create_bgr_image(),
    )
    (tmp_path / "spec.json").write_text(json.dumps({"input": {"channels": "BGR"}}))
    detector = bw.load(synthetic.save(tmp_path), spec=tmp_path / "spec.json")
    reference.assert_same_detections(detector(image[..., ::-1]), synthetic.compute_expected(image))
    assert detector.spec.origins["channels"] == "given"


def test_wrong_label_count_is_rejected(tmp_path):
    with pytest.raises(bw.Error, match="9 classes, but 8 labels"):
        bw.load(SyntheticModel("yolox", "yolox_raw", 9).save(tmp_path), labels=list("abcdefgh"))


def test_80_unnamed_classes_default_to_coco_labels(tmp_path):
    spec = bw.describe(SyntheticModel("v8", "columns", 80).save(tmp_path))
    assert (spec.labels[0], spec.labels[79], spec.origins["labels"]) == (
        "person",
        "toothbrush",
        "assumed",
    )


@pytest.mark.parametrize(
    ("overrides", "expected_divisor", "expected_mean", "expected_std"),
    [
        ({"channels": "bgr"}, 255, IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]),
        ({"divisor": 1}, 1, (0, 0, 0), (1, 1, 1)),
        ({"mean": [104, 117, 123]}, 1, (104, 117, 123), (1, 1, 1)),
        ({"mean": [0.5] * 3}, 255, (0.5,) * 3, IMAGENET_STD),
    ],
)
def test_omitted_input_fields_follow_the_overrides(
    tmp_path, overrides, expected_divisor, expected_mean, expected_std
):
    path = EarlyYolox("yolox", "yolox_raw").save(tmp_path)
    input_spec = bw.describe(path, spec=write_partial_spec(tmp_path, {"input": overrides})).input
    assert (input_spec.divisor, input_spec.mean, input_spec.std) == (
        expected_divisor,
        expected_mean,
        expected_std,
    )
