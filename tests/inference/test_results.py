"""Masks, keypoints and rotated boxes: decoding, models, exports and result files."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

import boxwright as bw
from boxwright.core import formulas
from boxwright.core.head import Head, View
from tests.support import specs
from tests.support.fused_graphs import TARGETS
from tests.support.heads import (
    SyntheticTaskModel,
    compute_reference_mask,
    compute_rotated_iou,
    run_rotated_nms,
)
from tests.support.models import run_onnx_model, strip_names

EXTRAS = ["seg", "obb", (17, 3), (3, 2), (4, 3)]
SIZE = (640, 640)


def create_spec_with_view(view_name, column_count, box_form="corners", **head):
    """Return a Spec with one output of rows: a box, one score and the extra columns."""
    spec, box = specs.create_row_spec(), View("rows", "rows", 5 + column_count)
    views = replace(spec.head.views[0], box=box, scores=replace(box, start=4, activated=True))
    views = replace(views, **{view_name: replace(box, start=5)})
    return replace(spec, outputs=Head((views,), box_form, gridded=False, **head))


SIDES, ANGLES = st.integers(2, 60), st.sampled_from([0, np.pi / 2, np.pi / 4, 0.3, -1.1, 1e-4])
ROTATED_BOXES = st.tuples(st.integers(0, 30), st.integers(0, 30), SIDES, SIDES, ANGLES)


@given(ROTATED_BOXES, ROTATED_BOXES)
def test_rotated_iou_is_exact(first, second):
    """Integers and right angles give collinear edges, so the reference's input is perturbed."""
    expected = compute_rotated_iou(first, np.add(second, [3e-3, 2e-3, 0, 0, 1e-4]))
    boxes = [np.float32(box) for box in (first, second)]
    arguments = [
        argument
        for box in boxes
        for argument in (formulas.compute_corners(*box[:4]), (np.cos(box[4]), np.sin(box[4])))
    ]
    assert not formulas.is_rotated_iou_above(*arguments, np.float32(expected + 0.01))
    assert expected < 0.02 or formulas.is_rotated_iou_above(*arguments, np.float32(expected - 0.01))


def test_rotated_nms(backend):
    rng, count = np.random.default_rng(0), 45 if backend.slow else 400
    boxes = rng.uniform([280, 280, 60, 10, -2], [360, 360, 150, 40, 2], (count, 5))
    scores = rng.uniform(0.3, 1, count)
    table = np.float32([np.column_stack([boxes[:, :4], scores, boxes[:, 4]])])
    table[0, 0, 5], scores[0] = np.nan, 0
    detections = bw.Decoder(create_spec_with_view("angle", 1, "centre_size"), iou=0.2)(
        backend.put(table), (1280, 1280)
    )
    keep = run_rotated_nms(boxes[1:], scores[1:], np.zeros(count), 0.2)
    np.testing.assert_allclose(detections.xywhr, boxes[1:][keep] * (2, 2, 2, 2, 1), atol=1e-2)
    assert 3 < len(keep) < count - 5 and np.array_equal(
        detections[1:3].angles, detections.xywhr[1:3, 4]
    )


@pytest.mark.parametrize("output_format", ["float32", "float16", "uint8 nhwc"])
def test_masks_are_in_frame_coordinates(backend, output_format):
    rng, frame_size = np.random.default_rng(0), (333, 187)
    spec = create_spec_with_view("mask_weights", 4, prototypes=View("maps", "planes", 4))
    quantized = rng.integers(0, 256, (1, 4, 20, 20))
    maps = np.float32((quantized - 128) / 16)
    boxes = [[0, 100, 300, 400], [330, 150, 700, 640], [5, 5, 50, 50], [400, 300, 401, 301]]
    table = np.float32([np.column_stack([boxes, [0.9, 0.8, 0.7, 0.6], rng.normal(size=(4, 4))])])
    options, prototypes = {}, maps.astype(output_format.split()[0])
    if "nhwc" in output_format:
        options = {"layout": "nhwc", "quantization": {"maps": (1 / 16, 128)}}
        prototypes = quantized.transpose(0, 2, 3, 1).astype(np.uint8, order="C")
    detections = bw.Decoder(spec, **options)(
        {"rows": backend.put(table), "maps": backend.put(prototypes)}, frame_size
    )
    letterbox = (frame_size, (640, 359), (0, 140), SIZE)
    expected = [
        compute_reference_mask(weights, maps[0], box, *letterbox)
        for weights, box in zip(table[0, :, 5:], detections.xyxy, strict=True)
    ]
    assert (np.asarray(detections.masks) != expected).sum() < 0.001 * np.sum(expected)
    assert detections.masks.shape == (4, 187, 333) and np.array_equal(
        detections[1:].masks[0], detections.masks[1]
    )
    assert sum(patch.logits.size for patch in detections.masks.patches) < 400


@pytest.mark.parametrize("extra", EXTRAS)
def test_detector_and_decoder_match_reference(extra, tmp_path):
    synthetic = SyntheticTaskModel("v8", "columns", extra=extra)
    onnx.save(strip_names(synthetic.model), path := tmp_path / "m.onnx")
    image, decoder = synthetic.create_bgr_image((256, 192)), bw.Decoder(path)
    synthetic.assert_matches_reference(bw.load(path)(image), image)
    synthetic.assert_matches_reference(
        decoder(run_onnx_model(path, decoder.prepare(image)), (256, 192)), image
    )
    assert bw.Spec.from_dict(json.loads(decoder.spec.to_json())) == decoder.spec
    assert len(bw.load(path, conf=1)(image)) == 0


@pytest.mark.parametrize("tail", ["maps_only", "joined_maps"])
@pytest.mark.parametrize("extra", ["obb", (5, 3)])
def test_raw_maps(extra, tail, tmp_path):
    synthetic = SyntheticTaskModel("v8", tail, class_count=3 if extra == "obb" else 1, extra=extra)
    synthetic.assert_matches_reference(
        bw.load(synthetic.save(tmp_path))(synthetic.create_bgr_image()),
        synthetic.create_bgr_image(),
    )


@pytest.mark.parametrize("extra", EXTRAS[:3])
def test_cuda_decodes_the_cut_tensors(device, extra, tmp_path):
    synthetic = SyntheticTaskModel("v8", "columns", size=(64, 64), extra=extra)
    path, image = synthetic.save(tmp_path), synthetic.create_bgr_image()
    spec, model = bw.describe(path), onnx.load(path)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in spec.cut.tensor_names)
    maps = dict(
        zip(
            spec.cut.tensor_names,
            map(device.put, run_onnx_model(model, synthetic.create_reference_input(image)[0])),
            strict=True,
        )
    )
    synthetic.assert_matches_reference(bw.Decoder(spec)(maps, synthetic.size), image)


@pytest.mark.parametrize("extra", EXTRAS[:4])
def test_fused_and_split(extra, tmp_path):
    synthetic = SyntheticTaskModel("v8", "columns", extra=extra)
    path, image = synthetic.save(tmp_path), synthetic.create_bgr_image()
    for target in TARGETS:
        options = (
            {"frame_size": synthetic.size, "candidates": 256} if target != "onnxruntime" else {}
        )
        synthetic.assert_matches_reference(
            bw.load(bw.fuse(path, tmp_path / "f.onnx", target=target, **options))(image), image
        )
    with pytest.raises(bw.Error, match="plugin knows only upright boxes"):
        bw.fuse(
            path, tmp_path / "p.onnx", target="tensorrt", nms="plugin", frame_size=synthetic.size
        )
    synthetic.assert_matches_reference(
        bw.load(bw.split(path, tmp_path / "npu", target="hailo"))(image), image
    )


@pytest.mark.parametrize("extra", EXTRAS[:3])
def test_result_files_and_drawing(extra, tmp_path):
    synthetic = SyntheticTaskModel("v8", "columns", extra=extra)
    path, image = synthetic.save(tmp_path), synthetic.create_bgr_image()
    cv2.imwrite(str(tmp_path / "a.png"), image)
    script = "from boxwright.cli.main import app\nfor out in 'jsonl json csv txt'.split():\n"
    script += (
        f"    app(['detect', {str(path)!r}, 'a.png', '--out', 'o.' + out], standalone_mode=False)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    detections = bw.load(path)(image)[:1]
    line = json.loads((tmp_path / "o.jsonl").read_text())["detections"][0]
    coco = json.loads((tmp_path / "o.json").read_text())["annotations"][0]
    row = next(csv.DictReader((tmp_path / "o.csv").open()))
    text = np.float32((tmp_path / "o.txt").read_text().split("\n")[0].split()[1:])
    blank = np.zeros_like(image)
    is_drawn = bw.draw(blank, detections) != bw.draw(
        blank, bw.Detections(detections.xyxy, detections.scores, detections.class_ids)
    )
    if extra == "seg":
        for rle in (
            line["mask"],
            coco["segmentation"],
            {**line["mask"], "counts": row["mask"].lstrip("'")},
        ):
            assert np.array_equal(coco_masks.decode(rle), detections.masks[0])
        x, y = (text.reshape(-1, 2) * synthetic.size).round().astype(np.int32).T
        filled = cv2.fillPoly(np.zeros((384, 512), np.uint8), [np.column_stack([x, y]) * 4], 1)
        assert (filled[2::4, 2::4] != detections.masks[0]).mean() < 0.02
        assert line["mask_area"] == coco["area"] == detections.masks[0].sum() > 0
        assert is_drawn.any() and not is_drawn[~detections.masks[0]].any()
    elif extra == "obb":
        np.testing.assert_allclose(
            [line["xywhr"], coco["xywhr"]], detections.xywhr[[0, 0]], atol=0.01
        )
        np.testing.assert_allclose(
            text.reshape(4, 2) * synthetic.size, detections.corners[0], atol=0.01
        )
        assert float(row["angle"]) == line["xywhr"][4] and is_drawn.any()
        assert detections.to_supervision().data["xyxyxyxy"].shape == (1, 4, 2)
    else:
        for keypoints in (
            line["keypoints"],
            coco["keypoints"],
            text[4:].reshape(-1, 3) * (*synthetic.size, 1),
        ):
            np.testing.assert_allclose(
                np.reshape(keypoints, (-1, 3)), detections.keypoints[0], atol=0.01
            )
        assert float(row["keypoint_16_y"]) == line["keypoints"][16][1] and is_drawn.any()
