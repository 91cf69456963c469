"""Registers and runs the example of each extension point in docs/developing.md."""

import gzip
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import boxwright as bw
from boxwright import demo
from boxwright.analysis import families
from boxwright.backends.registry import BACKENDS
from boxwright.core.pixel_formats import FORMATS
from boxwright.export.npu import NPU_TARGETS, npu_target
from boxwright.formats import registry as format_registry
from boxwright.fusion.targets import TARGETS
from boxwright.media.sources import registry as source_registry
from tests.support.commands import PLATE
from tests.support.models import SyntheticModel

PAGE = Path(__file__).parents[2] / "docs/developing.md"


@pytest.fixture(scope="module")
def examples():
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S):
        exec(block, namespace)
    return namespace


def assert_demo_detections(detections, shape="frame"):
    expected = bw.load(demo.MODEL, shape=shape)(demo.IMAGE)
    assert len(expected) == 9
    assert detections.labels == expected.labels
    np.testing.assert_allclose(detections.xyxy, expected.xyxy, atol=1)


def test_backend(examples, monkeypatch):
    monkeypatch.setitem(BACKENDS, "numpy", examples["NumpyBackend"]())
    detector = bw.load(demo.MODEL, engine="numpy")
    assert_demo_detections(detector(demo.IMAGE))
    assert detector.engine == "numpy"


def test_model_format(examples, monkeypatch, tmp_path):
    formats = (examples["GZIP_ONNX"], *format_registry.MODEL_FORMATS)
    monkeypatch.setattr(format_registry, "MODEL_FORMATS", formats)
    (path := tmp_path / "model.onnx.gz").write_bytes(gzip.compress(demo.MODEL.read_bytes()))
    assert_demo_detections(bw.load(path)(demo.IMAGE))


def test_source(examples, monkeypatch, tmp_path):
    source_types = (examples["NpySource"], *source_registry.SOURCE_TYPES)
    monkeypatch.setattr(source_registry, "SOURCE_TYPES", source_types)
    np.save(tmp_path / "frames.npy", [PLATE[..., ::-1]] * 2)
    first, second = bw.stream(bw.load(demo.MODEL), f"npy:{tmp_path}/frames.npy")
    assert (first.index, second.index) == (0, 1)
    assert_demo_detections(second.detections)


def test_fuse_target(examples, monkeypatch, tmp_path):
    monkeypatch.setitem(TARGETS, "webgpu", examples["TARGET"])
    path = bw.fuse(
        demo.MODEL, tmp_path / "fused.onnx", target="webgpu", frame_size=PLATE.shape[1::-1]
    )
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load(path).graph.node}
    assert_demo_detections(bw.load(path)(demo.IMAGE))


def test_family(examples, monkeypatch, tmp_path):
    matchers = (examples["match_two_levels"], *families.GRID_MATCHERS)
    monkeypatch.setattr(families, "GRID_MATCHERS", matchers)
    onnx.save(SyntheticModel("v8", "columns", strides=(16, 32)).model, tmp_path / "model.onnx")
    spec = bw.describe(tmp_path / "model.onnx")
    assert (spec.family, spec.input.fit) == ("TwoLevel", "stretch")


def test_npu(examples, monkeypatch, tmp_path):
    monkeypatch.setitem(NPU_TARGETS, "acme", examples["ACME"])
    monkeypatch.setattr(npu_target, "__file__", str(tmp_path / "npu_target.py"))
    (tmp_path / "acme.template").write_text("# SETTINGS\n")
    bw.split(demo.MODEL, tmp_path / "split", target="acme")
    assert " = " in (tmp_path / "split/compile_acme.py").read_text()
    assert_demo_detections(bw.load(tmp_path / "split")(demo.IMAGE), shape="model")


def test_pixel_format(examples, monkeypatch):
    monkeypatch.setitem(FORMATS, "argb", examples["ARGB"])
    assert_demo_detections(bw.load(demo.MODEL)(bw.Frame(np.insert(PLATE, 0, 255, 2), "argb")))
