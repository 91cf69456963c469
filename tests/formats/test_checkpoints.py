"""A checkpoint is refused with the command that exports it."""

import json
import pickle
import re
import shlex
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxwright as bw
from boxwright.formats.checkpoints import exporters
from tests.support.checkpoints import (
    create_legacy_checkpoint,
    create_safetensors,
    create_zip_checkpoint,
    pickle_classes,
    pickle_state,
)
from tests.support.commands import run_boxwright

ULTRALYTICS = create_zip_checkpoint(pickle_classes("ultralytics.nn.tasks DetectionModel"))
PICKLES = {
    "YOLOv5": pickle_classes("models.yolo Model", "models.common C3"),
    "YOLOv6": pickle_classes("yolov6.models.yolo Model"),
    "YOLOv7": pickle_classes("models.yolo Model", "models.common MP"),
    "YOLOv9": pickle_classes("models.yolo DualDDetect", "models.common MP"),
    "YOLOX": pickle_state("backbone.backbone.dark2.0.conv.weight", "head.obj_preds.0.bias"),
    "MMDetection": pickle_state("bbox_head.rtm_cls.0.weight"),
    "NanoDet": pickle_state("model.head.gfl_cls.0.weight"),
    "RF-DETR": pickle_state("backbone.0.projector.stages.0.0.cv1.conv.weight"),
    "D-FINE": pickle_state("decoder.dec_score_head.0.bias", "decoder.pre_bbox_head.layers.0.bias"),
    "RT-DETR": pickle_state("decoder.dec_score_head.0.bias"),
    "torchvision": pickle_state("rpn.head.cls_logits.bias", "roi_heads.box_head.fc6.bias"),
    "PyTorch": pickle_state("layer1.weight"),
}


def get_refusal(path, content):
    path.write_bytes(content)
    with pytest.raises(bw.Error) as caught:
        bw.load(path)
    return str(caught.value)


@pytest.mark.parametrize("create", [create_zip_checkpoint, create_legacy_checkpoint])
@pytest.mark.parametrize("kind", PICKLES)
def test_a_pickle_is_identified_by_its_names(kind, create, tmp_path):
    assert f" {kind} checkpoint" in get_refusal(tmp_path / "a.pth", create(PICKLES[kind]))


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        ("a.pt", create_zip_checkpoint(b".", "best/constants.pkl"), "torch.jit._serialization"),
        ("a.safetensors", create_safetensors("bbox_predictor.layers.0.bias"), "optimum-cli"),
        ("a.CKPT", create_zip_checkpoint(PICKLES["NanoDet"]), "--model_path"),
        ("a.h5", b"\x89HDF", "keras.saving.load_model"),
        ("a.keras", b"PK", "keras.saving.load_model"),
        ("a.pdparams", b"", "tools/export_model.py"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_containers_are_identified(name, content, command, tmp_path):
    assert command in get_refusal(tmp_path / name, content)


def test_a_directory_is_identified_by_its_config(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    for architecture, message in [
        ("YolosForObjectDetection", f"optimum-cli export onnx --model {re.escape(str(tmp_path))} "),
        ("BertModel", "not an object detector"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
        with pytest.raises(bw.Error, match=message):
            bw.load(tmp_path)


def test_the_path_is_one_shell_argument(tmp_path):
    (path := tmp_path / "it's $(my) {file}; best.pt").write_bytes(ULTRALYTICS)
    command = run_boxwright("inspect", path, code=1).stderr.splitlines()[-1]
    assert shlex.split(command) == ["yolo", "export", f"model={path}", "format=onnx"]


def test_a_pickle_is_not_executed(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "created",)

    content = pickle.dumps(DirectoryCreator())
    for container in (content, create_zip_checkpoint(content)):
        get_refusal(tmp_path / "a.pt", container)
    assert not (tmp_path / "created").exists()


def test_a_large_compressed_pickle_is_read_in_part(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", PICKLES["YOLOv5"][:-2] + (b"C\xff" + bytes(255)) * 100_000)
    assert "YOLOv5" in get_refusal(path, path.read_bytes())


@given(st.integers(0, len(ULTRALYTICS)), st.binary(max_size=12), st.booleans())
def test_a_damaged_checkpoint_is_refused(tmp_path, offset, patch, is_truncated):
    suffix = b"" if is_truncated else ULTRALYTICS[offset + len(patch) :]
    assert "Export it" in get_refusal(tmp_path / "a.pt", ULTRALYTICS[:offset] + patch + suffix)


def test_the_documentation_has_every_command():
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    for exporter in (*exporters.EXPORTERS, exporters.KERAS, exporters.PADDLE):
        assert exporter.command.format(file="FILE", directory="DIRECTORY") in page
