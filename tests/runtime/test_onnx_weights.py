"""External weights round-trip through files, the model cache and both runtimes."""

import numpy as np
import onnx
import pytest

from boxwright.backends.probe import REFERENCE_RUNNERS
from boxwright.backends.registry import create_session
from boxwright.formats.registry import load_graph
from boxwright.loading.model_cache import read_model_entry, write_model_entry
from boxwright.runtime.onnx_weights import get_file_parts
from tests.support.models import OnnxBuilder, run_onnx_model


@pytest.fixture(params=range(3))
def model(request):
    """Odd channel counts give unaligned offsets, and varint lengths of one to three bytes."""
    builder, rng = OnnxBuilder(), np.random.default_rng(request.param)
    tensor, input_channels = "images", 3
    for output_channels in (41, *rng.integers(1, 90, 4)):
        weights = rng.normal(size=(output_channels, input_channels, 3, 3)) / input_channels
        tensor, input_channels = (
            builder.Conv(tensor, weights, rng.normal(size=output_channels), pads=[1] * 4),
            output_channels,
        )
    model = builder.build_onnx_model([1, 3, 5, 7], [tensor])
    if request.param:  # Old exporters also list initializers as inputs.
        create_port = onnx.helper.make_tensor_value_info
        model.graph.input.extend(
            create_port(initializer.name, 1, initializer.dims)
            for initializer in model.graph.initializer
        )
    return model


@pytest.fixture
def serialized(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    serialized = load_graph(tmp_path / "model.onnx").serialize()
    assert serialized.external_weights and len(serialized.content) < model.ByteSize()
    write_model_entry(tmp_path / "entry", serialized, None)
    return read_model_entry(tmp_path / "entry")[0]


def test_file_parts_form_a_valid_model(model, serialized):
    written = onnx.load_from_string(b"".join(get_file_parts(serialized)))
    onnx.checker.check_model(written)
    assert list(written.graph.initializer) == list(model.graph.initializer)
    assert list(written.graph.node) == list(model.graph.node)


@pytest.mark.parametrize("backend_name", REFERENCE_RUNNERS)
def test_each_backend_matches_the_original_model(model, serialized, backend_name):
    feeds = {"images": np.random.default_rng(0).random((1, 3, 5, 7), np.float32)}
    (expected,) = run_onnx_model(model, feeds["images"])
    for outputs in (
        REFERENCE_RUNNERS[backend_name](serialized)(feeds),
        create_session(backend_name, serialized).bind(feeds, True)(),
    ):
        np.testing.assert_allclose(outputs[model.graph.output[0].name], expected, 1e-3, 1e-3)


def test_invalid_utf8_doc_string_is_tolerated(model, tmp_path):
    model.doc_string = model.graph.doc_string = model.graph.name = "Modèle"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace("è".encode(), b"\xe8\xe8"))
    written = onnx.load_from_string(
        b"".join(get_file_parts(load_graph(tmp_path / "m.onnx").serialize()))
    )
    assert list(written.graph.node) == list(model.graph.node)
