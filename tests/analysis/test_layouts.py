"""Heads at other class counts, bin counts, level counts and column orders than the published."""

import logging

import numpy as np
import onnx
import openvino
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.entry_points import assert_all_entry_points_match
from tests.support.layouts import CONF, LayoutModel
from tests.support.models import OnnxBuilder, SyntheticModel, run_onnx_model

FOUR_LEVELS = (8, 16, 32, 64)


def assert_decoder_matches(model, directory, **options):
    path, image = model.save(directory), model.create_bgr_image()
    expected = model.compute_expected(image)
    assert len(expected[0]) > 1
    decoder = bw.Decoder(path, conf=CONF, anchors=model.anchors, **options)
    outputs = run_onnx_model(path, decoder.prepare(image))
    reference.assert_same_detections(decoder(outputs, model.size), expected)
    return decoder.spec


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


# 10 classes fit a box, objectness, 5 classes and 16 keypoints. 4, 32 and 53 fit other divisions.
@pytest.mark.parametrize("class_count", [1, 4, 10, 32, 53])
@pytest.mark.parametrize(
    ("family", "bin_count", "strides", "activation", "output"),
    [
        ("picodet", 8, FOUR_LEVELS, "scores", "fields"),
        ("picodet", 5, (8, 16, 32), "none", "nchw"),
        ("nanodet", 11, (8, 16, 32), "scores", "fields"),
        ("nanodet_plus", 3, FOUR_LEVELS, "scores", "rows"),
        ("nanodet_plus", 8, (16, 32), "none", "nhwc"),
    ],
)
def test_class_bin_and_level_counts(
    tmp_path, caplog, family, bin_count, strides, activation, output, class_count
):
    model = LayoutModel(family, "sb", class_count, bin_count, strides, True, activation, output)
    spec = assert_decoder_matches(model, tmp_path)
    assert (spec.class_count, spec.bins, get_warnings(caplog)) == (class_count, bin_count, [])


@pytest.mark.parametrize("output", ["nchw", "nhwc"])
@pytest.mark.parametrize("order", ["bos", "bso", "obs", "osb", "sbo", "sob"])
@pytest.mark.parametrize(("family", "is_merged"), [("v5", True), ("yolox", True), ("yolox", False)])
def test_column_orders_with_objectness(tmp_path, family, is_merged, order, output):
    assert_decoder_matches(
        LayoutModel(family, order, 8, is_merged=is_merged, output=output), tmp_path
    )


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(("order", "output"), [("bs", "nhwc"), ("sb", "nhwc"), ("sb", "nchw")])
@pytest.mark.parametrize("bin_count", [1, 16])
def test_column_orders_with_distances(tmp_path, bin_count, order, output, is_merged):
    model = LayoutModel("v8", order, 12, bin_count, is_merged=is_merged, output=output)
    assert_decoder_matches(model, tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"family": "nanodet_plus", "order": "sb", "bin_count": 3, "activation": "scores"},
        {"family": "v8", "order": "sb", "bin_count": 16, "reduces_bins": True, "is_merged": False},
        {"family": "yolox", "order": "osb", "output": "nhwc"},
    ],
    ids=lambda fields: fields["family"],
)
def test_each_entry_point(tmp_path, fields):
    model = LayoutModel(class_count=10, **fields)
    path, image = model.save(tmp_path), model.create_bgr_image()
    expected = model.compute_expected(image)
    assert_all_entry_points_match(path, image, expected, conf=CONF)
    static_path = bw.fuse(
        path, tmp_path / "static.onnx", conf=CONF, target="tensorrt-7", frame_size=model.size
    )
    openvino.save_model(openvino.Core().read_model(path), tmp_path / "model.xml", False)
    for other_path in (static_path, tmp_path / "model.xml"):
        reference.assert_same_detections(bw.load(other_path, conf=CONF)(image), expected)


def test_unpublished_raw_head_warns(tmp_path, caplog):
    assert_decoder_matches(LayoutModel("v8", "bs", 3, 12, is_merged=False), tmp_path)
    (warning,) = get_warnings(caplog)
    assert "cell origin" in warning and "boxwright doctor" in warning


def test_bins_that_also_fit_priors_need_labels(tmp_path):
    """16 box and 12 score columns are 4 bins and 12 classes, or 4 priors and 3 classes."""
    model = LayoutModel("picodet", "sb", 12, 4, is_merged=False)
    with pytest.raises(bw.Error):
        bw.describe(model.save(tmp_path))
    assert_decoder_matches(model, tmp_path, labels=list("abcdefghijkl"))


def test_weak_first_layer_keeps_nanodet_normalization(tmp_path):
    model = LayoutModel("nanodet_plus", "sb", 3, 8, activation="scores", stem_gain=0.08)
    assert assert_decoder_matches(model, tmp_path).input.divisor == 255


class DualHeadModel(SyntheticModel):
    """An unconverted YOLOv9, whose auxiliary head may have its own stem."""

    def _build_shared_stem(self, level_maps):
        """The auxiliary head is first, as YOLOv9 orders them."""
        nodes = {node.output[0]: node for node in self._builder.nodes}
        features = [nodes[box].input[0] for box, _ in level_maps]
        auxiliary = self._build_columns([self._build_head(x) for x in features])
        return [*auxiliary, *self._build_columns(level_maps)]

    def _build_second_stem(self, level_maps):
        nodes = {node.output[0]: node for node in self._builder.nodes}
        features = [
            self._builder.Add(nodes[box].input[0], x)
            for (box, _), x in zip(level_maps, self._build_body(), strict=True)
        ]
        auxiliary = self._build_columns([self._build_head(x) for x in features])
        return [*self._build_columns(level_maps), *auxiliary]


@pytest.mark.parametrize(("tail", "origin"), [("shared_stem", "assumed"), ("second_stem", "read")])
def test_main_head_is_selected(tmp_path, tail, origin):
    model = DualHeadModel("v8", tail)
    path, image = model.save(tmp_path), model.create_bgr_image()
    assert_all_entry_points_match(path, image, model.compute_expected(image))
    assert bw.describe(path).origins["head"] == origin


class BestScoreModel(SyntheticModel):
    def _build_best_score(self, level_maps):
        """Maps of distances, the best score and the scores, as exported for Luxonis cameras."""
        builder: OnnxBuilder = self._builder
        outputs = []
        for box, logits in level_maps:
            bins = builder.Softmax(builder.Reshape(box, [4, 16, 0, 0]), axis=1)
            distances = builder.Conv(bins, np.arange(16.0).reshape(1, 16, 1, 1))
            scores = builder.Sigmoid(logits)
            columns = builder.Reshape(distances, [1, 4, 0, 0]), builder.ReduceMax(scores, axes=[1])
            outputs.append(builder.Concat(*columns, scores, axis=1))
        return outputs


def test_maps_with_a_best_score_column(tmp_path):
    model = BestScoreModel("v8", "best_score")
    image = model.create_bgr_image()
    assert_all_entry_points_match(model.save(tmp_path), image, model.compute_expected(image))


def test_converted_darknet_model_stretches(tmp_path, caplog):
    model = SyntheticModel("darknet", "maps_only")
    path, image = model.save(tmp_path), model.create_bgr_image((128, 48))
    assert bw.describe(path).input.fit == "stretch"
    actual = reference.to_rows(bw.load(path)(image))
    expected = list(zip(*model.compute_expected(image), strict=True))
    assert len(expected) > 1 and reference.find_unmatched(actual, expected, 0.02) == []
    (warning,) = get_warnings(caplog)
    assert "published defaults" in warning and "doctor MODEL PHOTOS -o spec.json" in warning


def test_fit_option(tmp_path):
    onnx.save(SyntheticModel("v8", "columns").model, path := tmp_path / "model.onnx")
    spec = bw.describe(path, fit="stretch")
    assert (spec.input.fit, spec.origins["fit"]) == ("stretch", "given")
    with pytest.raises(bw.Error, match="fit"):
        bw.describe(path, fit="crop")
