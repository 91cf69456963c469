"""The LiteRT backend. The interpreter is real; no test has an Edge TPU."""

import shutil
import subprocess

import numpy as np
import pytest

import boxwright as bw
from boxwright import demo
from boxwright.backends import litert
from boxwright.core.protocols import SerializedModel, SessionOptions
from tests.support.tflite import ModelWriter, write_ssd

# A delegate that loads, and claims no operator. The layout is that of TfLiteDelegate.
IDLE_DELEGATE = """
#include <stddef.h>
static int prepare(void* context, void* delegate) { return 0; }
static void* fields[16] = {NULL, (void*)prepare};
void* tflite_plugin_create_delegate(char** keys, char** values, size_t count, void* report) {
    return fields;
}
void tflite_plugin_destroy_delegate(void* delegate) {}
"""


def write_compiled_yolo(path, shape, attachments=None):
    writer = ModelWriter()
    image = writer.add_input((1, 64, 96, 3), "int8", (1 / 255, -128))
    output = writer.add_tensor(shape, "int8", (0.004, -128))
    writer.add_operator("edgetpu-custom-op", [image], [output])
    return writer.save(path, [output], attachments)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_each_binding_quantizes_its_own_input(dtype, tmp_path):
    writer, shape, quantization = ModelWriter(), (1, 4, 4, 3), (0.5, -100)
    output = writer.add_tensor((48,), "int8", quantization)
    writer.add_operator("RESHAPE", [writer.add_input(shape, "int8", quantization), [48]], [output])
    for tensor in writer.graph.tensors:
        tensor.name = ""
    content = writer.save(tmp_path / "model.tflite", [output]).read_bytes()
    session = litert.LiteRtBackend().create_session(SerializedModel(content), SessionOptions())
    assert session.quantization == {"output_0": quantization}
    buffers = [np.zeros(shape, dtype) for _ in range(2)]
    bindings = [session.bind({"input_0": buffer}, True) for buffer in buffers]
    buffers[0][...], buffers[1][...] = 10, 200
    actual = [binding()["output_0"][0] for binding in bindings]
    assert actual == ([-118, 72] if dtype == "uint8" else [-80, 127])


def test_a_compiled_ssd_is_read_from_its_postprocessing_operator(tmp_path):
    compiled = bw.describe(write_ssd(tmp_path / "a.tflite", is_compiled=True, labels="abc"))
    original = bw.describe(write_ssd(tmp_path / "b.tflite"))
    assert (compiled.selection, compiled.labels) == (original.selection, ("a", "b", "c"))
    assert [item.shape for item in compiled.output_tensors] == [(1, 12), (1, 12, 4), (1,), (1, 12)]


@pytest.mark.parametrize(("shape", "row"), [((1, 6, 126), []), ((1, 378, 7), [1.0])])
def test_a_compiled_yolo_is_read_from_its_output(shape, row, tmp_path):
    attachments = {"metadata.json": '{"task": "detect", "names": {"0": "cat", "1": "dog"}}'}
    decoder = bw.Decoder(write_compiled_yolo(tmp_path / "model.tflite", shape, attachments))
    output = np.zeros(shape, np.float32)
    (output[0] if row else output[0].T)[5] = [0.5, 0.5, 0.25, 0.5, *row, 0.1, 0.9]
    detections = decoder(output, (96, 64))
    np.testing.assert_allclose(detections.xyxy, [[36, 16, 60, 48]])
    assert decoder.spec.labels[detections.class_ids[0]] == "dog"


def test_a_compiled_model_with_unknown_outputs_asks_for_a_spec(tmp_path):
    with pytest.raises(bw.Error, match=r"\[1, 100, 16\].*--spec"):
        bw.describe(write_compiled_yolo(tmp_path / "model.tflite", (1, 100, 16)))


@pytest.mark.parametrize(
    ("is_compiled", "options", "message"),
    [
        (True, {"device": "edgetpu:1"}, "cannot load the delegate .*missing"),
        (True, {}, "cannot load the delegate .*missing"),
        (True, {"device": "cpu"}, "cannot read TFLite for the Edge TPU on the device cpu"),
        (False, {"device": "edgetpu"}, "not compiled for the Edge TPU"),
        (False, {"device": "delegate"}, litert.DELEGATE_VARIABLE),
        (False, {"device": "cuda", "engine": "litert"}, "litert cannot read TFLite"),
    ],
)
def test_no_device_falls_back_to_the_cpu(is_compiled, options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(litert, "EDGE_TPU_LIBRARY", str(tmp_path / "missing.so"))
    monkeypatch.delenv(litert.DELEGATE_VARIABLE, raising=False)
    with pytest.raises(bw.Error, match=message):
        bw.load(write_ssd(tmp_path / "ssd.tflite", is_compiled=is_compiled), **options)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_delegate_that_accepts_no_operator_is_refused(tmp_path, monkeypatch):
    library = tmp_path / "delegate.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=IDLE_DELEGATE, text=True, check=True)
    monkeypatch.setenv(litert.DELEGATE_VARIABLE, f"{library};key=value")
    with pytest.raises(bw.Error, match="accepts no operator"):
        bw.load(write_ssd(tmp_path / "ssd.tflite"), device="delegate")


def test_an_onnx_model_is_refused():
    with pytest.raises(bw.Error, match="litert cannot read ONNX"):
        bw.load(demo.MODEL, engine="litert")
