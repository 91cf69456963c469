"""Darknet models, against OpenCV's reader."""

import json
import shutil

import numpy as np
import onnx
import pytest

import boxwright as bw
from boxwright.formats.registry import load_graph
from boxwright.graph.onnx_graph import embed_weights
from tests.support import darknet, reference
from tests.support.commands import run_boxwright
from tests.support.darknet import format_convolution, format_section, generate_cfg, write_model
from tests.support.models import run_onnx_model, strip_names
from tests.support.wild import compute_f1

IMAGE = darknet.create_image()
BGR = np.ascontiguousarray(IMAGE[..., ::-1])
OPTIONS = {"conf": 0.25, "iou": 0.45}
BLOCKS = {
    "route_groups": format_convolution(16)
    + format_section("route", layers=-1, groups=2, group_id=1)
    + format_convolution(8, activation="mish")
    + format_section("route", layers="-1,-2"),
    "depthwise_shortcut": format_convolution(16, 5, "swish", groups=16)
    + format_section("dropout", probability=0.2)
    + format_section("shortcut", **{"from": -3}, activation="leaky"),
    "partial_shortcuts": format_convolution(8, activation="relu")
    + format_section("shortcut", **{"from": -2}, activation="linear")
    + format_convolution(16)
    + format_section("shortcut", **{"from": -2}, activation="linear"),
    "pooling_pyramid": format_section("maxpool", size=2, stride=1)
    + format_section("maxpool", size=5, stride=1)
    + format_section("route", layers="-1,-2,2"),
    "squeeze_excitation": format_section("avgpool")
    + format_convolution(16, 1, "logistic")
    + format_section("scale_channels", **{"from": -3}),
    "spatial_attention": format_convolution(16, 1, "logistic")
    + format_section("sam", **{"from": -2}),
}
CFGS = {
    **{name: generate_cfg(block) for name, block in BLOCKS.items()},
    "scale_x_y": generate_cfg(head_options={"scale_x_y": 1.2}),
    "new_coords": generate_cfg(
        head_options={"activation": "logistic", "new_coords": 1, "scale_x_y": 2.0}
    ),
    "region": format_section("net", width=96, height=64, channels=3)
    + format_convolution(8, stride=2)
    + format_convolution(8, stride=2)
    + format_section("reorg", stride=2)
    + format_convolution(16, 1, "linear", batch_normalize=0)
    + format_section("region", anchors="1.5,1, 2,3.25", num=2, classes=3, coords=4, softmax=1),
}


def compute_expected(paths, rgb=IMAGE):
    rows, size = darknet.run_opencv(*paths, rgb), rgb.shape[1::-1] * 2
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]) * size
    boxes, scores, class_ids = reference.select_detections(corners, rows[:, 5:], **OPTIONS)
    assert len(scores) >= 10
    return boxes.clip(0, size), scores, class_ids


def export_onnx(cfg_path):
    graph = load_graph(cfg_path)
    return embed_weights(graph.model, graph.external_weights)


@pytest.mark.parametrize("name", CFGS)
def test_detections_equal_opencv(name, tmp_path):
    paths = write_model(tmp_path, CFGS[name])
    onnx.checker.check_model(export_onnx(paths[0]), full_check=True)
    reference.assert_same_detections(bw.load(paths[0], **OPTIONS)(BGR), compute_expected(paths))


@pytest.mark.parametrize("name", ["new_coords", "region"])
def test_fuse_split_and_decoder_equal_opencv(name, tmp_path):
    paths = write_model(tmp_path, CFGS[name])
    expected, results = compute_expected(paths), []
    for target in ("onnxruntime", "tensorrt"):
        output = tmp_path / f"{target}.onnx"
        bw.fuse(paths[1], output, target=target, frame_size=(96, 64), **OPTIONS)
        results.append(bw.load(output)(BGR))
    results.append(bw.load(bw.split(paths[1], tmp_path / "split", target="rknn"), **OPTIONS)(BGR))
    decoder = bw.Decoder(paths[1], **OPTIONS)
    outputs = run_onnx_model(export_onnx(paths[0]), decoder.prepare(BGR))
    results.append(decoder(outputs, frame_size=(96, 64)))
    for detections in results:
        reference.assert_same_detections(detections, expected)


def test_letter_box_runs_at_the_frame_shape(tmp_path):
    paths = write_model(tmp_path, generate_cfg(width=96, height=96, letter_box=1))
    spec = bw.describe(paths[0])
    assert (spec.input.fit, spec.input.pad, set(spec.origins.values())) == ("centre", 128, {"read"})
    expected = compute_expected(write_model(tmp_path, stem="unpadded"))
    reference.assert_same_detections(bw.load(paths[0], **OPTIONS)(BGR), expected)


def test_options_override_the_cfg(tmp_path):
    cfg_path, _ = write_model(tmp_path, generate_cfg(width=160, height=160))
    detector = bw.load(cfg_path, input_size=(96, 64), **OPTIONS)
    reference.assert_same_detections(
        detector(BGR), compute_expected(write_model(tmp_path, stem="b"))
    )
    (tmp_path / "spec.json").write_text(json.dumps({"input": {"fit": "top_left"}}))
    spec = bw.describe(cfg_path, spec=tmp_path / "spec.json", anchors=range(1, 13))
    assert (spec.input.fit, spec.levels[0].anchors) == ("top_left", ((1, 2), (3, 4), (5, 6)))
    assert [spec.origins[key] for key in ("fit", "anchors", "size")] == ["given", "given", "read"]


def test_the_32_bit_header_is_read(tmp_path):
    paths = write_model(tmp_path, version=(0, 1, 0))
    reference.assert_same_detections(bw.load(paths[0], **OPTIONS)(BGR), compute_expected(paths))


def test_a_shared_dilated_convolution_equals_its_dense_kernel(tmp_path):
    """OpenCV ignores both options, so the reference is a 5x5 kernel with zeros between its taps."""
    first = format_convolution(16, batch_normalize=0)
    shared = format_convolution(16, batch_normalize=0, share_index=-1, dilation=2)
    cfg_path, weights_path = write_model(tmp_path, generate_cfg(first + shared))
    values = np.fromfile(weights_path, "<f4")
    start = 5 + 8 * (4 + 27) + 16 * (4 + 72)
    end, kernels = start + 16 * (1 + 144), np.zeros((16, 16, 5, 5), "<f4")
    kernels[..., ::2, ::2] = values[start + 16 : end].reshape(16, 16, 3, 3)
    dense = generate_cfg(first + format_convolution(16, 5, batch_normalize=0))
    paths = write_model(tmp_path, dense, "dense")
    np.hstack([values[:end], values[start : start + 16], kernels.ravel(), values[end:]]).tofile(
        paths[1]
    )
    reference.assert_same_detections(bw.load(cfg_path, **OPTIONS)(BGR), compute_expected(paths))


def test_anchors_takes_the_cfg_of_a_converted_model(tmp_path):
    cfg = generate_cfg(head_options={"activation": "logistic", "new_coords": 1, "scale_x_y": 1.5})
    paths = write_model(tmp_path, cfg)
    onnx.save(strip_names(export_onnx(paths[0])), tmp_path / "converted.onnx")
    detector = bw.load(tmp_path / "converted.onnx", anchors=paths[0], labels="a,b,c", **OPTIONS)
    assert detector.spec.input.fit == "stretch"
    reference.assert_same_detections(detector(BGR), compute_expected(paths))
    with pytest.raises(bw.Error, match="Cannot read the Darknet cfg"):
        bw.describe(tmp_path / "converted.onnx", anchors="missing.cfg")


@pytest.mark.parametrize(
    ("cfg_name", "weights_name", "model_name"),
    [
        ("a.CFG", "a.WEIGHTS", "a.WEIGHTS"),
        ("a.cfg", "a.weights", "."),
        ("a.cfg", "b.weights", "a.cfg"),
        ("a.cfg", "b.weights", "b.weights"),
        ("cfg/a.cfg", "backup/a_best.weights", "backup/a_best.weights"),
        ("cfg/a.cfg", "a.weights", "cfg/a.cfg"),
    ],
)
def test_either_file_finds_the_other(cfg_name, weights_name, model_name, tmp_path):
    for path, name in zip(write_model(tmp_path), (cfg_name, weights_name), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        path.rename(tmp_path / name)
    (tmp_path / "setup.cfg").write_text("[metadata]\nname = a\n")
    assert bw.describe(tmp_path / model_name).class_count == 3


def test_a_missing_or_ambiguous_companion_is_refused(tmp_path):
    cfg_path, weights_path = write_model(tmp_path)
    shutil.copy(weights_path.rename(tmp_path / "model_best.weights"), tmp_path / "x.weights")
    with pytest.raises(bw.Error, match=r"matches 2 .weights files: model_best.weights, x.weights"):
        bw.describe(cfg_path)
    cfg_path.unlink()
    with pytest.raises(bw.Error, match=r"x.cfg is missing"):
        bw.describe(tmp_path / "x.weights")


def test_the_cache_distinguishes_the_weights_of_equal_cfgs(tmp_path):
    for stem, seed in (("a", 0), ("b", 2), ("b", 3)):
        paths = write_model(tmp_path, stem=stem, seed=seed)
        reference.assert_same_detections(bw.load(paths[0], **OPTIONS)(BGR), compute_expected(paths))


def test_a_names_file_gives_labels(tmp_path, caplog):
    cfg_path, _ = write_model(tmp_path)
    (tmp_path / "obj.names").write_text("cat\ndog\nsea lion\n")
    (tmp_path / "other.names").write_text("a\nb\n")
    output = json.loads(run_boxwright("inspect", cfg_path, "--json").stdout)
    assert (output["labels"], output["origins"]["labels"]) == (["cat", "dog", "sea lion"], "read")
    assert bw.describe(cfg_path, labels="x,y,z").labels == ("x", "y", "z")
    (tmp_path / "other.names").write_text("a\nb\nc\n")
    assert bw.describe(cfg_path).labels == ()
    assert "Pass --labels" in caplog.text
    (tmp_path / "model.names").write_text("d\ne\nf\n")
    assert bw.describe(cfg_path).labels == ("d", "e", "f")


def test_yolo_fastest_has_the_expected_detections(corpus):
    assert compute_f1(corpus, "yolo_fastest_11.weights") >= 0.9
