"""doctor, on heads whose priors, anchors or training size are not in the file."""

import functools
import json

import numpy as np
import onnx
import pytest
from PIL import Image

import boxwright as bw
from boxwright.analysis.families import anchored, prior_tables
from boxwright.analysis.map_grids import group_maps
from boxwright.core.input_spec import InputSpec
from boxwright.diagnostics.fitting.geometry import BOX_CODINGS
from boxwright.diagnostics.fitting.head_fit import fit_head
from boxwright.diagnostics.fitting.layouts import generate_layouts
from boxwright.diagnostics.fitting.observations import collect_observations
from tests.support import simulated_heads, wild
from tests.support.commands import run_boxwright
from tests.support.models import V5_ANCHORS, OnnxBuilder, run_onnx_model


def fit_simulated_head(coding, y_first=False, image_count=12):
    run_network = functools.partial(
        simulated_heads.run_simulated_network, coding=coding, y_first=y_first
    )
    size = simulated_heads.INPUT_SIZE
    feature_maps = run_network(bw.Frame(np.zeros((*size[::-1], 3), np.uint8), "rgb"))
    grids = group_maps({name: value.shape for name, value in feature_maps.items()}, size)
    layouts = [
        layout
        for layout in generate_layouts(grids, InputSpec("images", size))
        if layout.head.views[0].scores.tensor == "scores8" and not layout.head.views[0].background
    ]
    images = simulated_heads.create_rectangle_images(image_count)
    return fit_head(layouts, collect_observations(run_network, layouts, images), BOX_CODINGS)


@pytest.mark.parametrize(
    ("coding", "y_first"),
    [("sigmoid_square", False), ("sigmoid_exp", False), ("prior_exp", False), ("prior_exp", True)],
)
def test_coding_and_anchors_are_recovered(coding, y_first):
    spec, report, _ = fit_simulated_head(coding, y_first)
    assert (spec.coding, spec.cut.y_first, report.certainty) == (coding, y_first, "sure")
    actual = [level.anchors for level in spec.levels]
    np.testing.assert_allclose(actual, list(simulated_heads.ANCHORS.values()), rtol=0.06)


@pytest.mark.parametrize(
    ("coding", "image_count", "message"),
    [
        ("noise", 8, "No box coding"),
        ("other_variance", 12, "a zoom of 2"),
        ("prior_exp", 3, "Only 3 images"),
    ],
)
def test_insufficient_evidence_gives_no_spec(coding, image_count, message):
    fit = fit_simulated_head(coding, image_count=image_count)
    assert fit.spec is None and message in fit.doubts[0]


def test_refusal_names_a_doctor_command_that_rejects_images_without_objects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder, outputs = OnnxBuilder(), []
    for column_count in (4, 3):
        weights = np.random.default_rng(0).normal(0, 0.02, (5 * column_count, 3, 16, 16))
        feature_map = builder.Conv("images", weights, np.full(len(weights), -5.0), strides=[16, 16])
        rows = builder.Transpose(feature_map, perm=[0, 2, 3, 1])
        outputs.append(builder.Reshape(rows, [1, -1, column_count]))
    onnx.save(builder.build_onnx_model([1, 3, 64, 96], outputs), path := tmp_path / "a b.onnx")
    with pytest.raises(bw.Error) as refusal:
        bw.load(path)
    for expected in (
        "[1, 120, 4]",
        "6x4 (stride 16, 20+15 channels)",
        "5 boxes per cell, with 3+4 columns",
        "Nearest family: SSD. It differs in grids: 1, expected 2 to 7",
        f"boxwright doctor '{path}' PHOTOS -o spec.json",
    ):
        assert expected in str(refusal.value)
    Image.new("RGB", (80, 60)).save("blank.png")
    process = run_boxwright("doctor", path, "blank.png", "-o", "spec.json", "--json", code=1)
    assert json.loads(process.stdout)["spec"] is None and "Give 12 or more" in process.stderr
    assert not list(tmp_path.glob("*.json"))


@pytest.fixture(scope="module")
def person_images(corpus):
    """Images with a visible nose. The expected detections play no part in the selection."""
    labels = json.loads((corpus / "coco50/person_keypoints_val2017.json").read_text())
    image_ids = {entry["image_id"] for entry in labels["annotations"] if entry["keypoints"][2]}
    return [path for path in sorted(corpus.glob("coco50/images/*")) if int(path.stem) in image_ids]


@pytest.fixture
def copy_without_tables(monkeypatch, tmp_path):
    """Withholds the published values. A copy has its own digest, so no cached Spec applies."""
    monkeypatch.setattr(prior_tables, "PUBLISHED_PRIORS", ())
    for table in anchored.PUBLISHED_ANCHORS:
        for stride, anchors in table.items():
            monkeypatch.setitem(table, stride, ((stride, stride),) * len(anchors))

    def copy_model(source):
        model = onnx.load(source)
        model.doc_string = "Published tables are withheld."
        onnx.save(model, tmp_path / source.name)
        return tmp_path / source.name

    return copy_model


@pytest.mark.parametrize("name", ["ultraface_slim_raw.onnx", "retinaface_mnet025.onnx"])
def test_withheld_priors_are_fitted(corpus, person_images, copy_without_tables, name, tmp_path):
    model, spec_path = copy_without_tables(corpus / "wild" / name), tmp_path / "spec.json"
    diagnosis = bw.doctor(model, person_images, most_pictures=10)
    assert [finding.fault for finding in diagnosis.findings] == ["unknown_head"]
    diagnosis.spec.save(spec_path)
    assert wild.compute_f1(corpus, name, model, spec=spec_path) >= 0.9

    image, decoder = Image.open(corpus / "photos/zidane.jpg"), bw.Decoder(spec_path, conf=0.5)
    actual = decoder(run_onnx_model(model, decoder.prepare(image)), image.size)
    expected = bw.load(model, spec=spec_path, conf=0.5)(image)
    assert len(expected) >= 2
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1)


def test_withheld_yolov5_anchors_are_fitted(corpus, person_images, copy_without_tables):
    model = copy_without_tables(corpus / "models/yolov5n_raw5d.onnx")
    diagnosis = bw.doctor(model, person_images, most_pictures=6)
    assert [finding.fault for finding in diagnosis.findings] == ["anchors"]
    actual = [level.anchors for level in diagnosis.spec.levels]
    np.testing.assert_allclose(actual, list(V5_ANCHORS.values()), rtol=0.1, atol=1)
    detector, match_count, box_count = bw.load(model, spec=diagnosis.spec, shape="model"), 0, 0
    for image, entries in json.loads((corpus / "expected/yolov5n_raw5d.json").read_text()).items():
        detections = detector(corpus / image)
        match_count += wild.count_matches(detections, entries)
        box_count += len(detections) + len(entries)
    assert 2 * match_count / box_count >= 0.9


@pytest.mark.parametrize(
    ("name", "fault"), [("rtmdet_nano.onnx", "input_size"), ("yolo_fastest_voc.tflite", "anchors")]
)
def test_assumed_values_are_corrected(corpus, person_images, name, fault):
    diagnosis = bw.doctor(corpus / "wild" / name, person_images, most_pictures=12)
    assert [finding.fault for finding in diagnosis.findings] == [fault]
    assert wild.compute_f1(corpus, name, spec=diagnosis.spec) >= 0.9


def test_correct_published_priors_are_kept(corpus, person_images):
    model = corpus / "wild/ultraface_slim_raw.onnx"
    diagnosis = bw.doctor(model, person_images, most_pictures=12)
    assert not diagnosis.findings and diagnosis.spec.origins["anchors"] == "probed"
    assert diagnosis.spec.levels == bw.describe(model).levels
