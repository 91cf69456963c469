"""Files that earlier format versions wrote still load."""

from pathlib import Path

import pytest

import boxwright as bw
from boxwright import demo
from tests.support.demo_marks import MARK_BOXES
from tests.support.heads import SyntheticTaskModel
from tests.support.models import run_onnx_model

STORED = Path(__file__).parents[1] / "stored"


def test_version_1_spec_loads():
    spec = bw.Spec.load(STORED / "spec_v1.json")
    decoder = bw.Decoder(spec)
    detections = decoder(run_onnx_model(demo.MODEL, decoder.prepare(demo.IMAGE)), (960, 540))
    assert sorted(detections.labels) == sorted(MARK_BOXES)
    with pytest.raises(bw.Error, match="Upgrade"):
        bw.Spec.from_dict({**spec.to_dict(), "version": 99})


@pytest.mark.parametrize(
    ("name", "extra"), [("fused_v2.onnx", "obb"), ("split_v2", "seg"), ("spec_v2.json", (3, 2))]
)
def test_version_2_files_load(name, extra):
    synthetic, path = (SyntheticTaskModel("v8", "columns", extra=extra), STORED / name)
    options = (
        {"engine": lambda tensor: run_onnx_model(synthetic.model, tensor)} if "spec" in name else {}
    )
    synthetic.assert_matches_reference(
        bw.load(path, **options)(synthetic.create_bgr_image()), synthetic.create_bgr_image()
    )
