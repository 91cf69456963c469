"""Selecting the model among a directory's files."""

import pytest

from boxwright.formats.file_selection import list_model_candidates


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("m_float32.tflite m_float16.tflite m_full_integer_quant.tflite", "m_float32.tflite"),
        ("m_fp16.onnx m_int8.onnx", "m_fp16.onnx m_int8.onnx"),
        ("m.pt m.tflite m.onnx", "m.onnx"),
        ("fingerprint.pb keras_metadata.pb saved_model.pb", "saved_model.pb"),
        ("config.json inference.json inference.pdiparams", "inference.json"),
        (
            "pytorch_model.bin training_args.bin model.safetensors",
            "model.safetensors pytorch_model.bin",
        ),
    ],
)
def test_candidates_are_the_preferred_files(names, expected):
    assert list_model_candidates(names.split()) == expected.split()
