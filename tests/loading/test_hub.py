"""hf: names against a fake hub client, and the configuration files of a repository."""

import io
import json
import sys

import numpy as np
import onnx
import openvino
import pytest

import boxwright as bw
from boxwright import demo
from tests.support import darknet, reference
from tests.support.checkpoints import create_zip_checkpoint, pickle_classes
from tests.support.heads import create_detr_model
from tests.support.models import run_onnx_model

CONFIG = json.dumps({"id2label": {"0": "cat", "1": "dog", "3": "owl"}})
PREPROCESSOR = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": 0.25,
    "size": {"height": 640, "width": 640},
}


class FakeHub:
    """Serves the directory `remote` as the repository me/repo."""

    def __init__(self, directory):
        self.remote, self.snapshot = directory / "remote", directory / "snapshot"
        (self.remote / "onnx").mkdir(parents=True)
        self.downloads, self.is_offline = set(), False

    def add_files(self, files):
        for name, content in files.items():
            (self.remote / name).write_bytes(content.encode() if type(content) is str else content)

    def list_repo_files(self, repository, revision):
        if self.is_offline or repository != "me/repo":
            raise OSError("no connection")
        files = (file for file in self.remote.rglob("*") if file.is_file())
        return [file.relative_to(self.remote).as_posix() for file in files]

    def hf_hub_download(self, repository, file, revision):
        if not self.is_offline:
            (self.snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            (self.snapshot / file).write_bytes((self.remote / file).read_bytes())
            self.downloads.add(file)
        return str((self.snapshot / file).resolve(strict=True))

    def snapshot_download(self, repository, revision, local_files_only):
        return str(self.snapshot)

    def HfFileSystem(self):
        return self

    def open(self, name, mode, revision, block_size):
        return io.BytesIO((self.remote / name.removeprefix("me/repo/")).read_bytes())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", client := FakeHub(tmp_path))
    return client


def write_repository(directory, preprocessor, config=CONFIG):
    onnx.save(create_detr_model(4, False), directory / "model.onnx")
    (directory / "config.json").write_text(config)
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return directory


def test_the_float32_model_is_fetched_with_its_data_and_configuration(hub):
    model = create_detr_model(4, False)
    pixels = darknet.create_image()
    tensor = (pixels / 255 - PREPROCESSOR["image_mean"]) / 0.25
    logits, boxes = run_onnx_model(model, np.float32([tensor.transpose(2, 0, 1)]))
    corners = np.hstack([boxes[0, :, :2] + sign * boxes[0, :, 2:] / 2 for sign in (-1, 1)])
    expected = reference.select_detections(
        corners.clip(0, 1) * (96, 64, 96, 64),
        reference.sigmoid(logits[0]),
        0.05,
        None,
        300,
        multi_label=True,
    )
    onnx.save(model, hub.remote / "onnx/model.onnx", save_as_external_data=True, location="w.pb")
    configs = {"config.json": CONFIG, "preprocessor_config.json": json.dumps(PREPROCESSOR)}
    variants = [f"onnx/model_{tag}.onnx" for tag in ("fp16", "quantized", "q4f16", "uint8", "bnb4")]
    hub.add_files(configs | dict.fromkeys([*variants, "model.safetensors"], ""))
    for name, is_offline in [
        ("hf:me/repo", False),
        ("hf:me/repo@v2/onnx", False),
        ("hf:me/repo/onnx/model.onnx", True),
        ("hf:me/repo", True),
        (hub.remote, True),
    ]:
        hub.is_offline = is_offline
        detector = bw.load(name, conf=0.05)
        assert detector.spec.labels == ("cat", "dog", "N/A", "owl")
        assert {detector.spec.origins[key] for key in ("labels", "mean_std", "fit")} == {"read"}
        reference.assert_same_detections(detector(pixels[..., ::-1].copy()), expected)
    assert hub.downloads == {"onnx/model.onnx", "onnx/w.pb", *configs}


def test_companions_are_fetched(hub):
    darknet.write_model(hub.remote)
    hub.add_files({"obj.names": "a\nb\nc", "annotation.xml": ""})
    assert bw.describe("hf:me/repo").labels == ("a", "b", "c")
    openvino.save_model(openvino.Core().read_model(demo.MODEL), hub.remote / "ir.xml")
    assert bw.describe("hf:me/repo").class_count == 9


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        (["n.onnx", "s.onnx", "s_int8.onnx"], "me/repo", r"2 models: n.onnx, s.onnx. Name one"),
        (["a.onnx", "b_int8.onnx"], "me/repo", "2 models"),
        (["a.onnx"], "me/repo/b.onnx", "Its models are: a.onnx"),
        (["a.pt"], "me/repo/b.pt", "Its models are: a.pt"),
        (["README.md"], "me/repo", "no model file. Its files are: README.md"),
        ([], "me/other", "Cannot list me/other"),
        ([], "me", "expected hf:owner/repo"),
    ],
)
def test_an_ambiguous_or_wrong_name_is_refused(files, name, message, hub):
    hub.add_files(dict.fromkeys(files, ""))
    with pytest.raises(bw.Error, match=message):
        bw.describe(f"hf:{name}")
    assert not hub.downloads


def test_a_checkpoint_is_refused_without_a_download(hub):
    hub.add_files({"my best.pt": create_zip_checkpoint(pickle_classes("ultralytics.nn.tasks A"))})
    with pytest.raises(bw.Error, match=r"'my best.pt' --revision v2 .*\n  yolo export model='"):
        bw.describe("hf:me/repo@v2")
    config = json.dumps({"architectures": ["DetrForObjectDetection"]})
    hub.add_files({"config.json": config, "model.safetensors": ""})
    with pytest.raises(bw.Error, match=r"config.json model.safetensors .*\n  optimum-cli export"):
        bw.describe("hf:me/repo")
    assert hub.downloads == {"config.json"}


def test_the_graph_and_the_options_override_the_configuration(tmp_path):
    preprocessor = PREPROCESSOR | {"do_normalize": False, "size": 800, "max_size": 1333}
    spec = bw.describe(write_repository(tmp_path, preprocessor), labels="a,b,c,d")
    assert (spec.input.size, spec.input.fit, spec.input.mean) == ((96, 64), "stretch", (0, 0, 0))
    assert spec.labels == ("a", "b", "c", "d")


def test_another_model_s_configuration_is_ignored(tmp_path, caplog):
    write_repository(tmp_path, PREPROCESSOR, json.dumps({"id2label": {"0": "cat"}}))
    assert bw.describe(tmp_path).origins["mean_std"] == "assumed"
    assert "have 1 labels" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"rescale_factor": 0},
        {"image_std": None},
        {"image_mean": "a"},
        {"size": {"width": "a", "height": 1}},
    ],
)
def test_an_invalid_preprocessor_value_is_named(fields, tmp_path):
    with pytest.raises(bw.Error, match=f"preprocessor_config.json: {next(iter(fields))}"):
        bw.describe(write_repository(tmp_path, PREPROCESSOR | fields))
