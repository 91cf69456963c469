"""TensorFlow and Paddle models, through OpenVINO's readers."""

import numpy as np
import pytest

import boxwright as bw
from boxwright.backends.probe import Probe
from boxwright.formats.paddle import PADDLE
from boxwright.formats.registry import load_graph
from tests.support.frameworks import SIZE, WEIGHTS, write_frozen_graph, write_paddle_model

INFER_CONFIG = """
Preprocess:
- {type: Resize, keep_ratio: false, target_size: [320, 416]}
- {type: NormalizeImage, is_scale: true, mean: [0.1, 0.2, 0.3], std: [0.4, 0.5, 0.6]}
label_list: [cat, "no"]
"""
WRITERS = pytest.mark.parametrize("write_model", [write_frozen_graph, write_paddle_model])


@WRITERS
def test_a_model_in_a_directory_computes_its_convolution(write_model, tmp_path):
    write_model(tmp_path)
    graph = load_graph(tmp_path)
    image = np.random.default_rng(0).random((1, 3, SIZE, SIZE), np.float32)
    expected = np.einsum("oi,nihw->nohw", WEIGHTS[..., 0, 0], image).clip(0)
    if write_model is write_frozen_graph:
        image, expected = (np.moveaxis(tensor, 1, 3).copy() for tensor in (image, expected))
    (actual,) = Probe(graph.serialize())({graph.inputs[0].name: image}).values()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@WRITERS
def test_an_unsupported_operator_is_named(write_model, tmp_path):
    with pytest.raises(bw.Error, match=r"does not support the operators? Abacus\..*2onnx"):
        bw.describe(write_model(tmp_path, "Abacus")[0])


@WRITERS
@pytest.mark.parametrize("fraction", [0, 0.3, 0.9])
def test_a_truncated_file_is_refused(write_model, fraction, tmp_path):
    for index in (0, -1):
        files = write_model(tmp_path)
        content = files[index].read_bytes()
        files[index].write_bytes(content[: int(len(content) * fraction)])
        with pytest.raises(bw.Error, match="truncated"):
            bw.describe(files[0])


def test_missing_paddle_weights_are_named(tmp_path):
    model, weights = write_paddle_model(tmp_path)
    weights.unlink()
    with pytest.raises(bw.Error, match=r"model\.pdiparams .* is missing"):
        bw.describe(model)


def test_a_pir_model_gets_the_conversion_command(tmp_path):
    (tmp_path / "model.json").write_text('{"base_code": {"magic": "pir"}}')
    (tmp_path / "model.pdiparams").touch()
    with pytest.raises(bw.Error, match=r"PIR format.*paddle2onnx"):
        bw.describe(tmp_path / "model.json")


def test_the_paddle_config_gives_labels_and_preprocessing(tmp_path):
    (tmp_path / "infer_cfg.yml").write_text(INFER_CONFIG)
    assert PADDLE.read_spec_fields(tmp_path / "model.pdmodel") == {
        "labels": ["cat", "no"],
        "input": {
            "channels": "rgb",
            "divisor": 255,
            "size": [416, 320],
            "fit": "stretch",
            "mean": [0.1, 0.2, 0.3],
            "std": [0.4, 0.5, 0.6],
        },
    }
    (tmp_path / "infer_cfg.yml").write_text("Preprocess: [3]")
    with pytest.raises(bw.Error, match="invalid Preprocess"):
        PADDLE.read_spec_fields(tmp_path / "model.pdmodel")
