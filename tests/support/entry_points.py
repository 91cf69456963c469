"""Checks a model against its expected detections through several entry points."""

import boxwright as bw
from tests.support import reference
from tests.support.models import run_onnx_model


def assert_load_and_decoder_match(synthetic, directory, conf=0.25, **options):
    """Checks `load`, and a Decoder on the uncut model's outputs. Returns the inferred Spec."""
    path, image = synthetic.save(directory), synthetic.create_bgr_image()
    expected = synthetic.compute_expected(image, conf=conf)
    assert len(expected[0]) > 1
    reference.assert_same_detections(bw.load(path, conf=conf, **options)(image), expected)
    outputs = run_onnx_model(path, synthetic.create_reference_input(image)[0])
    reference.assert_same_detections(
        bw.Decoder(path, conf=conf, **options)(outputs, synthetic.size), expected
    )
    return bw.describe(path, **options)


def assert_all_entry_points_match(path, image, expected, **options):
    """Checks load, a callable engine, Decoder, fuse and split."""
    assert len(expected[0]) > 1
    decoder, directory = bw.Decoder(path, **options), path.parent
    outputs = run_onnx_model(path, decoder.prepare(image))
    reference.assert_same_detections(decoder(outputs, image.shape[1::-1]), expected)
    detectors = [
        bw.load(path, shape="model", **options),
        bw.load(path, engine=lambda tensor: run_onnx_model(path, tensor), **options),
        bw.load(bw.fuse(path, directory / "fused.onnx", shape="model", **options)),
        bw.load(bw.split(path, directory / "npu", target="hailo"), **options),
    ]
    for detector in detectors:
        reference.assert_same_detections(detector(image), expected)


def enlarge_image(image, x_scale, y_scale):
    """Repeats pixels, so that every resampling method returns the original."""
    return image.repeat(y_scale, 0).repeat(x_scale, 1)


def scale_boxes(detections, x_scale, y_scale):
    return detections[0] * [x_scale, y_scale, x_scale, y_scale], *detections[1:]
