"""Suppression and thresholds inside the graph, against the rows that the model returns."""

import numpy as np
import openvino
import pytest

import boxwright as bw
from tests.support import reference
from tests.support.graph_edits import append_nodes, save_model
from tests.support.models import SyntheticModel, run_onnx_model

ROW_COUNT = 120


def split_columns(builder, output):
    """Returns corners [cell, 4], the best scores [cell, 1] and their class ids [cell, 1]."""
    rows = builder.Transpose(builder.Squeeze(output, [0]), perm=[1, 0])
    centers, half_sizes, scores = (
        builder.slice_axis(rows, 0, 2),
        builder.Div(builder.slice_axis(rows, 2, 4), 2.0),
        builder.slice_axis(rows, 4, 99),
    )
    corners = builder.Concat(
        builder.Sub(centers, half_sizes), builder.Add(centers, half_sizes), axis=1
    )
    return (
        corners,
        builder.ReduceMax(scores, axes=[1]),
        builder.Cast(builder.ArgMax(scores, axis=1), to=1),
    )


def create_matrix_nms_model(synthetic, conf, iou, class_offset=1000.0):
    """Suppresses a box that any higher-scoring box overlaps, even a suppressed one."""

    def add_suppression(builder, output):
        def add_pairwise(operator, tensor):
            return operator(builder.Unsqueeze(tensor, [0]), builder.Unsqueeze(tensor, [1]))

        corners, scores, class_ids = split_columns(builder, output)
        _, order = builder.TopK(builder.Reshape(scores, [-1]), [ROW_COUNT], outputs=2)
        rows = builder.Gather(builder.Concat(corners, scores, class_ids, axis=1), order)
        shifted = builder.Add(
            builder.slice_axis(rows, 0, 4),
            builder.Mul(builder.slice_axis(rows, 5, 6), class_offset),
        )
        low, high = builder.slice_axis(shifted, 0, 2), builder.slice_axis(shifted, 2, 4)
        sides = builder.Relu(
            builder.Sub(add_pairwise(builder.Min, high), add_pairwise(builder.Max, low))
        )
        intersections = builder.ReduceProd(sides, axes=[2], keepdims=0)
        areas = builder.ReduceProd(builder.Sub(high, low), axes=[1], keepdims=0)
        unions = builder.Max(builder.Sub(add_pairwise(builder.Add, areas), intersections), 1e-9)
        overlaps = builder.Mul(
            builder.Div(intersections, unions), np.triu(np.ones((ROW_COUNT,) * 2), 1)
        )
        is_best = builder.LessOrEqual(builder.Transpose(builder.ReduceMax(overlaps, axes=[0])), iou)
        is_kept = builder.And(is_best, builder.GreaterOrEqual(builder.slice_axis(rows, 4, 5), conf))
        return builder.Unsqueeze(builder.Mul(rows, builder.Cast(is_kept, to=1)), [0])

    return append_nodes(synthetic.model, add_suppression)


def run_and_parse_rows(path, synthetic, image):
    rows = run_onnx_model(path, synthetic.create_reference_input(image)[0])[0].reshape(-1, 6)
    rows = rows[rows[:, 4] > 0]
    return rows[:, :4].clip(0, synthetic.size * 2), rows[:, 4], rows[:, 5]


@pytest.mark.parametrize(
    ("kind", "conf", "iou", "agnostic"),
    [("v8", 0.15, 0.4, False), ("v8", 0.1, 0.3, True), ("v26", 0.35, 0.45, False)],
)
def test_suppression_from_ordinary_operators(tmp_path, kind, conf, iou, agnostic):
    synthetic = SyntheticModel(kind, "columns")
    model = create_matrix_nms_model(synthetic, conf, iou, 0.0 if agnostic else 1000.0)
    path, image = save_model(model, tmp_path), synthetic.create_bgr_image()
    expected = run_and_parse_rows(path, synthetic, image)
    assert 1 < len(expected[0]) < len(synthetic.compute_expected(image, conf=conf, iou=None)[0])
    selection = bw.describe(path).selection
    assert (selection.method, selection.conf, selection.iou) == ("nms", conf, iou)
    assert (selection.agnostic, selection.max_det) == (agnostic, ROW_COUNT)
    for model in (path, bw.split(path, tmp_path / "npu", target="hailo")):
        reference.assert_same_detections(bw.load(model)(image), expected)
    reference.assert_same_detections(
        bw.Decoder(path)(
            run_onnx_model(path, synthetic.create_reference_input(image)[0]), synthetic.size
        ),
        expected,
    )

    options = {"conf": conf, "iou": iou, "agnostic": agnostic, "max_det": ROW_COUNT}
    fused = bw.load(bw.fuse(path, tmp_path / "fused.onnx"))
    reference.assert_same_detections(fused(image), synthetic.compute_expected(image, **options))
    overridden = synthetic.compute_expected(image, **options | {"iou": 0.2})
    reference.assert_same_detections(bw.load(path, iou=0.2)(image), overridden)


def test_suppression_from_ordinary_operators_in_openvino_ir(tmp_path):
    synthetic = SyntheticModel("v8", "columns")
    path, image = (
        save_model(create_matrix_nms_model(synthetic, 0.1, 0.3), tmp_path),
        synthetic.create_bgr_image(),
    )
    openvino.save_model(openvino.convert_model(path), tmp_path / "model.xml", False)
    expected = run_and_parse_rows(path, synthetic, image)
    reference.assert_same_detections(bw.load(tmp_path / "model.xml")(image), expected)


@pytest.mark.parametrize("source", ["operand", "comparison", "none"])
def test_conf_threshold_below_the_default(tmp_path, source):
    def add_nms(builder, output):
        corners, scores, class_ids = split_columns(builder, output)
        rows = builder.Concat(corners, scores, class_ids, axis=1)
        rows = builder.Compress(
            rows,
            builder.Reshape(
                builder.Greater(
                    builder.Sub(builder.slice_axis(rows, 2, 3), builder.slice_axis(rows, 0, 1)),
                    0.01,
                ),
                [-1],
            ),
            axis=0,
        )
        if source == "comparison":
            rows = builder.Compress(
                rows,
                builder.Reshape(builder.Less(0.05, builder.slice_axis(rows, 4, 5)), [-1]),
                axis=0,
            )
        boxes = builder.Add(
            builder.slice_axis(rows, 0, 4), builder.Mul(builder.slice_axis(rows, 5, 6), 1000.0)
        )
        selected = builder.NonMaxSuppression(
            builder.Unsqueeze(boxes, [0]),
            builder.Reshape(builder.slice_axis(rows, 4, 5), [1, 1, -1]),
            [300],
            [0.5],
            [0.05 if source == "operand" else 1e-8],
        )
        return builder.Gather(rows, builder.Gather(selected, 2, axis=1))

    synthetic = SyntheticModel("v8", "columns")
    path, image = (
        save_model(append_nodes(synthetic.model, add_nms), tmp_path),
        synthetic.create_bgr_image(),
    )
    expected = synthetic.compute_expected(image, conf=0.25 if source == "none" else 0.05, iou=0.5)
    reference.assert_same_detections(bw.load(path)(image), expected)
    reference.assert_same_detections(
        bw.Decoder(path)(
            run_onnx_model(path, synthetic.create_reference_input(image)[0]), synthetic.size
        ),
        expected,
    )
