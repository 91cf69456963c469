"""Device names, as the docs and the runtimes write them."""

import pytest

import boxwright as bw
from boxwright.core.device import parse_device


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CPU", ("cpu", "cpu", "cpu", None)),
        ("cuda:1", ("cuda:1", "cuda", "cuda", 1)),
        ("TensorrtExecutionProvider", ("tensorrt", "cuda", "tensorrt", None)),
        ("GPU.0", ("gpu.0", "gpu", "gpu", 0)),
        ("CoreMLExecutionProvider", ("coreml", "coreml", "coreml", None)),
    ],
)
def test_a_name_is_parsed_and_round_trips(text, expected):
    device = parse_device(text)
    assert device == expected == parse_device(device)


@pytest.mark.parametrize("text", ["", "cuda:", "cuda:-1", "cuda:one", "gpu.1.2", ":0"])
def test_a_malformed_name_is_refused(text):
    with pytest.raises(bw.Error, match="no device"):
        parse_device(text)
