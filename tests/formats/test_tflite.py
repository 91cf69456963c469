"""TFLite detectors: their postprocessing operator, their metadata and malformed files."""

from contextlib import suppress

import numpy as np
import pytest

import boxwright as bw
from boxwright.backends.probe import Probe
from boxwright.formats.registry import load_graph
from tests.support.tflite import SSD_SIZE, ModelWriter, run_litert, write_ssd
from tests.support.wild import compute_f1

LABELS = ("cat", "dog", "bird")
IMAGE = np.random.default_rng(1).integers(0, 256, (SSD_SIZE, SSD_SIZE, 3), np.uint8)
TENSOR = ((IMAGE[None] - [120, 125, 130]) / 100).astype(np.float32)


def assert_matches_operator(detections, path):
    scores, boxes, count, class_ids = (output[0] for output in run_litert(path, TENSOR))
    assert len(detections) == count > 3
    expected_boxes = boxes[: int(count), [1, 0, 3, 2]].clip(0, 1) * SSD_SIZE
    np.testing.assert_allclose(detections.xyxy, expected_boxes, atol=0.05)
    np.testing.assert_allclose(detections.scores, scores[: int(count)], atol=1e-3)
    np.testing.assert_array_equal(detections.class_ids, class_ids[: int(count)])


@pytest.fixture(scope="module", params=[False, True], ids=["agnostic", "per_class"])
def ssd(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ssd") / "ssd.tflite"
    labels = LABELS if request.param else ("???", *LABELS)
    return write_ssd(
        path, is_per_class=request.param, has_background=not request.param, labels=labels
    )


def test_the_spec_has_the_operator_settings_and_the_metadata(ssd):
    spec = bw.describe(ssd)
    assert (spec.selection.conf, spec.selection.iou, spec.selection.max_det) == (0.3, 0.4, 12)
    assert spec.labels == LABELS
    assert spec.origins["labels"] == spec.origins["mean_std"] == "read"


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime", "litert"])
def test_detect_matches_the_operator(ssd, engine):
    assert_matches_operator(bw.load(ssd, engine=engine)(bw.Frame(IMAGE, "rgb")), ssd)


@pytest.mark.parametrize("options", [{}, {"target": "tensorrt", "frame_size": (SSD_SIZE,) * 2}])
def test_a_fused_model_matches_the_operator(ssd, options, tmp_path):
    fused = bw.fuse(ssd, tmp_path / "fused.onnx", **options)
    assert_matches_operator(bw.load(fused)(bw.Frame(IMAGE, "rgb")), ssd)


def test_a_split_model_ends_at_its_convolutions_and_matches_the_operator(ssd, tmp_path):
    directory = bw.split(ssd, tmp_path / "split", target="hailo")
    assert {node.op for node in load_graph(directory / "body.onnx").nodes} == {"Transpose", "Conv"}
    assert_matches_operator(bw.load(directory)(bw.Frame(IMAGE, "rgb")), ssd)


def test_a_decoder_reads_the_outputs_of_litert(ssd):
    assert_matches_operator(bw.Decoder(ssd)(run_litert(ssd, TENSOR), (SSD_SIZE,) * 2), ssd)


def test_options_replace_the_settings_of_the_operator(ssd):
    detector = bw.load(ssd, conf=0.01, iou=0.9, max_det=100, fit="centre")
    assert len(detector(bw.Frame(IMAGE, "rgb"))) > 12
    with pytest.raises(bw.Error, match="cannot run at 96x96"):
        bw.load(ssd, input_size=(96, 96))


def test_an_unsupported_operator_is_named(tmp_path):
    writer = ModelWriter()
    output = writer.add_operator("Abacus", [writer.add_input((1, 8, 8, 3))], (1, 4))
    with pytest.raises(bw.Error, match=r"uses Abacus.*--engine litert"):
        bw.describe(writer.save(tmp_path / "model.tflite", [output]))


@pytest.mark.parametrize("length", [0, 6, 8, 40, 1000, -100])
def test_a_truncated_file_is_refused(length, tmp_path):
    path = write_ssd(tmp_path / "ssd.tflite")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(bw.Error, match="download it again"):
        bw.describe(path)


def test_corrupted_bytes_raise_only_error(tmp_path):
    path, rng = write_ssd(tmp_path / "ssd.tflite", labels=LABELS), np.random.default_rng(0)
    content = np.fromfile(path, np.uint8)
    # The tables are around the weights, which take most of the file.
    offsets = np.flatnonzero(np.convolve(content == 0, np.ones(8), "same") > 2)
    for _ in range(300):
        corrupted = content.copy()
        corrupted[rng.choice(offsets, 2)] = rng.choice([0, 1, 2, 9, 127, 255], 2)
        corrupted.tofile(path)
        with suppress(bw.Error), np.errstate(all="ignore"):
            graph = load_graph(path)
            if graph.inputs[0].shape == TENSOR.shape:
                Probe(graph.serialize())({graph.inputs[0].name: TENSOR})


@pytest.mark.parametrize("engine", ["auto", "litert"])
@pytest.mark.parametrize("name", ["ssd_mobilenet_v1_quant", "yolov5n_int8", "yolov8n_int8"])
def test_a_published_model_needs_no_hints(corpus, name, engine):
    if engine == "litert":
        pytest.importorskip("ai_edge_litert")
    assert compute_f1(corpus, f"{name}.tflite", engine=engine) >= 0.9


def test_labels_are_read_from_an_ultralytics_attachment(corpus):
    assert bw.describe(corpus / "wild/yolov8n_int8.tflite").origins["labels"] == "read"
