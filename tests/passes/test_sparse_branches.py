"""Sparse branches preserve the detections, on the patch path and on the dense fallback."""

import onnx
import pytest

import boxwright as bw
from boxwright.loading.model import CpuTuning, Model
from boxwright.passes import sparse_branches
from tests.support import reference
from tests.support.fused_graphs import create_runner, parse_detections
from tests.support.models import SyntheticModel
from tests.support.passes import force_sparse_branches, get_op_types


@pytest.mark.parametrize("max_cells", [16, 400])  # Below and above the number of passing cells.
@pytest.mark.parametrize(("kind", "tail"), [("v8", "columns"), ("yolox", "yolox_raw")])
def test_detections_match_the_reference(tmp_path, monkeypatch, kind, tail, max_cells):
    force_sparse_branches(monkeypatch, tmp_path / "cache")
    monkeypatch.setattr(sparse_branches, "_MAX_SPARSE_CELLS", max_cells)
    model = SyntheticModel(kind, tail, size=(256, 256))
    path = model.save(tmp_path)
    prepared = Model(path).get_prepared_model(True, CpuTuning(0.1))
    assert get_op_types(onnx.ModelProto.FromString(prepared.serialized.content)).count("If") == 3
    detector = bw.load(path, conf=0.1)
    for size in [(256, 256), (256, 32), (96, 256)]:
        image = model.create_bgr_image(size)
        expected = model.compute_expected(image, size, conf=0.1)
        reference.assert_same_detections(detector(image), expected)
    fused_path = bw.fuse(path, tmp_path / "f.xml", frame_size=size, conf=0.1)
    outputs = create_runner(fused_path, "openvino")(frame=image[None])
    reference.assert_same_detections(parse_detections(outputs), expected)
