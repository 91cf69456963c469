"""Published models of listed families, against their authors' decoding."""

import pytest

import boxwright as bw
from tests.support.wild import compute_f1

VOC_ANCHORS = "26,48, 67,84, 72,175, 189,126, 137,236, 265,259"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("layout_cdla.onnx", {}),
        ("yolov9n_wholebody25_post.onnx", {}),
        ("v5lite_e_320.onnx", {"fit": "stretch"}),
        ("rtmdet_nano.onnx", {"input_size": (320, 320)}),
        ("yolo_fastest_voc.tflite", {"anchors": VOC_ANCHORS}),
    ],
)
def test_f1(corpus, name, options):
    assert compute_f1(corpus, name, **options) >= 0.9


@pytest.mark.parametrize(
    ("name", "option"),
    [("rtmdet_nano.onnx", "--input-size"), ("yolo_fastest_voc.tflite", "--anchors")],
)
def test_setting_that_the_file_lacks_is_reported(corpus, caplog, name, option):
    bw.Decoder(corpus / "wild" / name)
    (record,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert option in record.getMessage() and "boxwright doctor" in record.getMessage()
