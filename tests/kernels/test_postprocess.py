"""Decoding and NMS, on every device, against NumPy."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxwright as bw
from tests.support import reference, specs
from tests.support.models import CUSTOM_ANCHORS
from tests.support.nms import run_nms

SIZE = (640, 640)


def decode_table(backend, table, **options):
    return bw.Decoder(specs.create_row_spec(table.shape[2] - 4), **options)(
        backend.put(table), SIZE
    )


def create_random_table(count, class_count, seed=0, side=60):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 640 - side, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(side / 4, side, (count, 2))])
    # Quantized scores produce ties, whose order is defined.
    return np.hstack([boxes, rng.integers(0, 50, (count, class_count)) / 50 + 0.001]).astype("f4")[
        None
    ]


def test_adjacent_boxes_far_from_origin_are_kept(backend):
    pair = [([500, 500, 520, 520], 0.9, 0), ([530, 500, 550, 520], 0.8, 0)]
    assert decode_table(backend, specs.create_row_tensor(pair)).xyxy.tolist() == [
        box for box, _, _ in pair
    ]


def test_float16_pairs(backend):
    entries = [([600, 600, 630, 630], 0.9, 79), ([601, 600, 631, 630], 0.8, 79)]
    entries += [([0, 0, 300, 300], 0.7, 3), ([2, 0, 302, 300], 0.6, 3)]
    detections = decode_table(backend, specs.create_row_tensor(entries, 80, np.float16))
    assert detections.xyxy.tolist() == [entries[0][0], entries[2][0]]
    assert detections.class_ids.tolist() == [79, 3]


def test_batch_frames_are_independent(backend):
    box = [10, 20, 30, 40]
    batch = np.vstack([specs.create_row_tensor([(box, score, 0)]) for score in (0.9, 0, 0.5)])
    decoder = bw.Decoder(specs.create_row_spec())
    detections = decoder(backend.put(batch), [SIZE, SIZE, (1280, 1280)])
    assert [frame_detections.xyxy.tolist() for frame_detections in detections] == [
        [box],
        [],
        [[20, 40, 60, 80]],
    ]
    assert detections[1].xyxy.shape == (0, 4)


def test_classes_are_filtered_before_max_det(backend):
    table = specs.create_row_tensor([([0, 0, 90, 90], 0.92, 1), ([200, 0, 290, 90], 0.91, 0)], 2)
    detections = decode_table(backend, table, labels=["person", "bus"], classes="person", max_det=1)
    assert detections.labels == ["person"]


def test_thresholds_are_strict_and_clipping_comes_last(backend):
    entries = [([0, 0, 100, 100], 0.9, 0), ([0, 0, 100, 50], 0.8, 0), ([200, 0, 300, 9], 0.5, 0)]
    entries += [([600, 0, 700, 100], 0.7, 0), ([600, 0, 990, 100], 0.6, 0)]
    detections = decode_table(backend, specs.create_row_tensor(entries), conf=0.5, iou=0.5)
    np.testing.assert_allclose(detections.scores, [0.9, 0.8, 0.7, 0.6])
    assert detections.xyxy[:, 2].max() == 640


@pytest.mark.parametrize("count", [0, 1, 30, 300, 8400])
def test_no_candidate_is_dropped(backend, count):
    if backend.slow and count > 300:
        pytest.skip("too slow to simulate")
    table = create_random_table(count, 2)
    expected = reference.select_detections(table[0, :, :4], table[0, :, 4:], conf=0, max_det=10**5)
    detections = decode_table(backend, table, conf=0, max_det=10**5)
    np.testing.assert_array_equal(detections.xyxy, expected[0])
    np.testing.assert_array_equal(detections.class_ids, expected[2])


@pytest.mark.parametrize("options", [{"agnostic": True}, {"multi_label": True}, {"conf": 0.95}])
def test_options(backend, options):
    table = create_random_table(40 if backend.slow else 3000, 11, side=400)
    expected = reference.select_detections(table[0, :, :4], table[0, :, 4:], max_det=37, **options)
    detections = decode_table(backend, table, max_det=37, **options)
    np.testing.assert_array_equal(detections.xyxy, expected[0])
    np.testing.assert_array_equal(detections.class_ids, expected[2])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_non_finite_values_are_dropped(backend, dtype):
    valid = ([10, 10, 50, 50], 0.5, 0)
    entries = [valid] + [([9, 9, invalid, 50], 0.9, 0) for invalid in (np.nan, np.inf, -np.inf)]
    entries += [([100, 9, 150, 50], invalid, 0) for invalid in (np.nan, np.inf, -np.inf)]
    assert decode_table(backend, specs.create_row_tensor(entries, 1, dtype)).xyxy.tolist() == [
        valid[0]
    ]


def create_synthetic_head(kind, size, strides, class_count=3):
    anchors = CUSTOM_ANCHORS if kind in ("v5", "darknet") else None
    spec, rng = (
        specs.create_grid_spec(kind, class_count, size, strides, anchors),
        np.random.default_rng(1),
    )
    feature_maps = [
        rng.normal(0, 1, tensor.shape).astype(np.float32) for tensor in spec.output_tensors
    ]
    if kind == "v26":
        feature_maps = [
            np.concatenate([np.abs(feature_map[:, :4]), feature_map[:, 4:]], 1)
            for feature_map in feature_maps
        ]

    def compute_expected(values, conf):
        levels = zip(values, strides, strict=True)
        decoded = [
            reference.decode_level(kind, feature_map[0], s, anchors and anchors[s])
            for feature_map, s in levels
        ]
        boxes, *rest = reference.select_detections(
            *map(np.vstack, zip(*decoded, strict=True)), conf=conf
        )
        return boxes.clip(0, size * 2), *rest

    return spec, feature_maps, compute_expected


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("kind", ["v8", "v26", "yolox", "v5", "darknet"])
def test_every_coding(backend, kind, dtype):
    size = (64, 32) if backend.slow else (640, 352)
    spec, feature_maps, compute_expected = create_synthetic_head(kind, size, (8, 16, 32))
    feature_maps = [values.astype(dtype) for values in feature_maps]
    detections = bw.Decoder(spec, conf=0.3)([backend.put(values) for values in feature_maps], size)
    assert len(detections) > 3
    reference.assert_same_detections(detections, compute_expected(feature_maps, 0.3))


def test_nhwc_maps_with_ambiguous_shape(backend):
    spec, feature_maps, compute_expected = create_synthetic_head(
        "v26", (48, 48), (8,), class_count=2
    )
    nhwc = np.ascontiguousarray(feature_maps[0].transpose(0, 2, 3, 1))
    assert nhwc.shape == feature_maps[0].shape
    detections = bw.Decoder(spec, layout="nhwc")(backend.put(nhwc), (48, 48))
    reference.assert_same_detections(detections, compute_expected(feature_maps, 0.25))


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [(np.uint8, 131), (np.int8, -7), (np.uint16, 999)]
)
def test_quantized_outputs(backend, dtype, zero_point):
    spec, (values,), compute_expected = create_synthetic_head("yolox", (64, 64), (8,))
    quantized = (values / 0.04).round()
    raw_values = (quantized + zero_point).astype(dtype)
    detections = bw.Decoder(spec, quantization={"map_8": (0.04, zero_point)})(
        backend.put(raw_values), (64, 64)
    )
    reference.assert_same_detections(detections, compute_expected([quantized * 0.04], 0.25))
    with pytest.raises(bw.Error, match="quantization="):
        bw.Decoder(spec)(raw_values, (64, 64))


def test_mismatched_outputs_are_rejected():
    spec, feature_maps, _ = create_synthetic_head("v8", (64, 32), (8, 16))
    decoder = bw.Decoder(spec)
    for outputs, message in [
        (feature_maps[:1], "expected 2"),
        (feature_maps[::-1], "order of the outputs"),
        ([feature_map.transpose(0, 2, 3, 1) for feature_map in feature_maps], "layout"),
        ({"a": feature_maps[0], "b": feature_maps[1]}, "map_8, map_16"),
    ]:
        with pytest.raises(bw.Error, match=message):
            decoder(outputs, (64, 32))
    with pytest.raises(bw.Error, match="2 frame sizes"):
        decoder(feature_maps, [(64, 32)] * 2)


@given(st.integers(1, 3000), st.integers(4, 600), st.sampled_from([0.0, 0.3, 0.45, 0.7, 0.9]))
def test_nms_equals_opencv(count, side, iou):
    boxes = np.ascontiguousarray(create_random_table(count, 1, count, side)[0, :, :4])
    scores = np.random.default_rng(side).permutation(count).astype(np.float32) + 1
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:].astype(float) - boxes[:, :2]])
    assert run_nms(boxes, scores, iou).tolist() == list(cv2.dnn.NMSBoxes(xywh, scores, 0, iou))
