"""Malformed Darknet files give an Error that names the cause."""

import contextlib
import time

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boxwright as bw
from boxwright.formats.darknet.cfg import parse_sections
from boxwright.formats.darknet.convert import convert_network
from boxwright.formats.darknet.network import parse_network
from boxwright.formats.darknet.weights import read_weights
from boxwright.graph.onnx_graph import embed_weights
from tests.support.darknet import format_convolution, format_section, generate_cfg, write_model

CFG = generate_cfg(format_convolution(16) + format_section("shortcut", **{"from": -2}))
KEYS = (
    "width height channels filters size stride stride_x pad padding groups group_id dilation from "
    "layers mask num anchors classes activation scale scale_x_y new_coords share_index scale_wh"
).split()
KINDS = "net conv route shortcut yolo region sam scale_channels avgpool max reorg reorg3d".split()
VALUES = st.integers(-8, 17).map(str) | st.sampled_from(
    ["", "1e999", "nan", "1e-99", "9" * 5000, "-1,-1", "0.5", "logistic", "\u0663", ",", "1048576"]
)
LINES = st.one_of(
    st.builds("{}={}".format, st.sampled_from(KEYS), VALUES),
    st.sampled_from([f"[{kind}]" for kind in (*KINDS, "upsample", "dropout")]),
    st.text(max_size=8),
)


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, 999), st.booleans(), LINES), min_size=1, max_size=3))
def test_an_edited_cfg_is_refused_or_gives_a_valid_graph(tmp_path, edits):
    lines = CFG.splitlines()
    for index, is_replacement, line in edits:
        start = index % len(lines)
        lines[start : start + is_replacement] = [line]
    with contextlib.suppress(bw.Error):
        network = parse_network(parse_sections("\n".join(lines), tmp_path / "a.cfg"))
        network.create_spec()
        if network.weight_count < 100_000:
            (path := tmp_path / "a.weights").write_bytes(bytes(16 + 4 * network.weight_count))
            graph = convert_network(network, read_weights(path, network))
            model = embed_weights(graph.model, graph.external_weights)
            onnx.checker.check_model(model, full_check=True)  # Also infers the declared shapes.


def test_every_truncated_cfg_is_refused_or_unchanged(tmp_path):
    cfg_path, _ = write_model(tmp_path, CFG)
    expected = bw.describe(cfg_path)
    for length in [*range(0, len(CFG), 7), *range(len(CFG) - 90, len(CFG))]:
        cfg_path.write_text(CFG[:length])
        with contextlib.suppress(bw.Error):
            assert bw.describe(cfg_path) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[net]", "[metadata]", r"does not start with \[net\]"),
        ("width=96", "", r"line 1: \[net\] has no width"),
        ("width=96", "width=wide", r"line 2: \[net\] width is 'wide'; expected an integer"),
        ("width=96", "width 96", "line 2 is 'width 96'"),
        ("width=96", "width=100", "multiples of the largest stride"),
        ("width=96", "width=99999", "from 1 to 8,192"),
        ("classes=3", "classes=4", "expected filters=27 in the layer before"),
        ("mask=3,4,5", "mask=3,4,6", "expected integers from 0 to 5"),
        ("44,50", "44", r"expected 6 pairs"),
        ("layers=-3", "layers=40", r"\[route\] layers is '40'"),
        ("layers=-3", "layers=" + "-3," * 100_000, "at most 64 layer indices"),
        ("layers=-3", "layers=-1", "reads a detection layer"),
        ("mask=1,2,3", "mask=1,2,3\nnew_coords=1", "differs from the first detection layer"),
        ("leaky", "plse", "activation is 'plse'; expected one of"),
        ("pad=1", "xnor=1", "xnor is not supported"),
        ("[yolo]", "[Gaussian_yolo]", r"\[gaussian_yolo\] is not supported"),
        ("[yolo]", "[softmax]", "is not a detector's cfg"),
        ("filters=8", "filters=12", r"model.weights has [\d,]+ weights, but .*model.cfg describes"),
        ("filters=8", "filters=1000000", "the limit is"),
        ("filters=8\nsize=3", "filters=9000\nsize=255", "weights; the limit is 500,000,000"),
        ("[maxpool]", "[dropout]\n" * 3000 + "[maxpool]", "limit of 2,000 layers"),
        ("[maxpool]", "#" * 2_000_000, "limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_cfg_is_refused_quickly(old, new, message, tmp_path):
    cfg_path, _ = write_model(tmp_path, CFG)
    cfg_path.write_text(CFG.replace(old, new))
    start_time = time.monotonic()
    with pytest.raises(bw.Error, match=message):
        bw.load(cfg_path)
    assert time.monotonic() - start_time < 5


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: b"", "no Darknet weights header"),
        (lambda content: content[:14], "has 0 weights"),
        (lambda content: content[:-1], "Download it again if it is truncated"),
        (lambda content: content + bytes(4), "Use the cfg that it was trained with"),
        (lambda content: b"<!DOCTYPE html>" + content, "no Darknet weights header"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: content[:-4] + np.float32("nan").tobytes(), "NaN.* in layer 12"),
    ],
)
def test_damaged_weights_are_refused(edit, message, tmp_path):
    cfg_path, weights_path = write_model(tmp_path, CFG)
    weights_path.write_bytes(edit(weights_path.read_bytes()))
    with pytest.raises(bw.Error, match=message):
        bw.load(cfg_path)


def test_comments_and_line_endings_do_not_change_the_spec(tmp_path):
    cfg_path, _ = write_model(tmp_path, CFG)
    expected = bw.describe(cfg_path)
    text = CFG.replace("width=96", "\twidth = 96.0  # px\n; note\nwidth=32").replace("\n", "\r\n")
    cfg_path.write_bytes(b"\xef\xbb\xbf" + "# \u8bad\u7ec3\r\n".encode("gbk") + text.encode())
    assert bw.describe(cfg_path) == expected
