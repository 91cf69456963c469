"""Split directories, and the Decoder on NPU outputs."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import boxwright as bw
from tests.support import reference
from tests.support.fakes.npu import pack_nms_buffer, quantize_tensor
from tests.support.models import OnnxBuilder, SyntheticModel, run_onnx_model, strip_names

HEADS = [
    ("v8", "columns"),
    ("v26", "top_k"),
    ("yolox", "yolox_raw"),
    ("v5", "decoded_rows"),
    ("darknet", "maps_only"),
]
FRAME_SIZE = (256, 144)


class SplitCase:
    """A split model, and its body's outputs for one image."""

    def __init__(self, directory, synthetic, **options):
        self.synthetic, self.image = synthetic, synthetic.create_bgr_image(FRAME_SIZE)
        self.directory = bw.split(
            synthetic.save(directory), directory / "out", **{"target": "hailo", **options}
        )
        self.tensors = json.loads((self.directory / "split.json").read_text())["tensors"]
        outputs = run_onnx_model(
            self.directory / "body.onnx", synthetic.create_reference_input(self.image)[0]
        )
        self.feature_maps = {
            tensor["name"]: values for tensor, values in zip(self.tensors, outputs, strict=True)
        }
        self.expected = synthetic.compute_expected(self.image, conf=0.1)
        assert len(self.expected[0]) > 1

    def decode_outputs(self, outputs, **options):
        return bw.Decoder(self.directory, conf=0.1, **options)(outputs, FRAME_SIZE)

    def create_npu_outputs(self):
        """Return the outputs channels-last, unbatched, reversed and with an NPU's names."""
        nhwc_arrays = [
            np.ascontiguousarray(values[0].transpose(1, 2, 0))
            for values in self.feature_maps.values()
        ]
        return {f"conv{41 + index}": values for index, values in enumerate(nhwc_arrays[::-1])}


@pytest.fixture(scope="module", params=HEADS, ids=lambda head: head[0])
def case(request, tmp_path_factory):
    synthetic = SyntheticModel(*request.param, class_count=5, letterboxes=True)
    synthetic.model = strip_names(synthetic.model)
    options = {"fit": "centre"} if synthetic.kind == "darknet" else {}
    return SplitCase(tmp_path_factory.mktemp("split"), synthetic, **options)


def test_end_nodes_match_vendor_conventions(case):
    expected_ops = {
        "v8": ["Conv"] * 2,
        "v26": ["Conv"] * 2,
        "yolox": ["Conv", "Sigmoid", "Sigmoid"],
    }
    nodes = {node.name: node for node in onnx.load(case.directory / "body.onnx").graph.node}
    assert [nodes[tensor["node"]].op_type for tensor in case.tensors] == expected_ops.get(
        case.synthetic.kind, ["Conv"]
    ) * 3
    assert [tensor["activated"] for tensor in case.tensors] == [
        tensor["op"] == "Sigmoid" for tensor in case.tensors
    ]


def test_body_and_tail_match_the_original_model(case):
    for name in ("body.onnx", "tail.onnx"):
        onnx.checker.check_model(case.directory / name)
    outputs = onnxruntime.InferenceSession(case.directory / "tail.onnx").run(
        None, case.feature_maps
    )
    for actual, expected in zip(
        outputs,
        run_onnx_model(case.synthetic.model, case.synthetic.create_reference_input(case.image)[0]),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("tail", [False, True])
def test_outputs_by_name_order_or_shape(case, tail):
    by_node = {tensor["node"]: case.feature_maps[tensor["name"]] for tensor in case.tensors}
    for outputs in (
        case.feature_maps,
        by_node,
        list(case.feature_maps.values()),
        list(case.feature_maps.values())[::-1],
    ):
        reference.assert_same_detections(case.decode_outputs(outputs, tail=tail), case.expected)
    reference.assert_same_detections(
        case.decode_outputs(case.create_npu_outputs(), layout="nhwc", tail=tail), case.expected
    )
    with pytest.raises(bw.Error, match="pass layout='nhwc'"):
        case.decode_outputs(case.create_npu_outputs(), tail=tail)


def test_split_directory_runs_on_cpu(case):
    for engine in ("openvino", "onnxruntime"):
        reference.assert_same_detections(
            bw.load(case.directory, conf=0.1, engine=engine)(case.image), case.expected
        )


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_integer_outputs(case, dtype, layout):
    float_outputs = case.create_npu_outputs() if layout == "nhwc" else case.feature_maps
    pairs = {name: quantize_tensor(values, dtype) for name, values in float_outputs.items()}
    outputs, quantization = ({name: pair[part] for name, pair in pairs.items()} for part in (0, 1))
    dequantized = {
        name: ((outputs[name] - float(zero_point)) * scale).astype("f4")
        for name, (scale, zero_point) in quantization.items()
    }
    expected = case.decode_outputs(dequantized, layout=layout, tail=True)
    for tail in (False, True):
        detections = case.decode_outputs(
            outputs, layout=layout, quantization=quantization, tail=tail
        )
        assert not reference.find_unmatched(
            reference.to_rows(detections), reference.to_rows(expected), 1e-4, 0.99, 0.1
        )
    if np.dtype(dtype).itemsize == 2:
        reference.assert_same_detections(detections, case.expected, pixel_tolerance=0.2)
    with pytest.raises(bw.Error, match="quantization="):
        case.decode_outputs(outputs, layout=layout)


@pytest.mark.parametrize("tail", [False, True])
def test_chip_sigmoid_option(case, tail):
    logit_names = {
        tensor["name"]
        for tensor in case.tensors
        if tensor["role"] != "boxes" and not tensor["activated"]
    }
    outputs = {
        name: reference.sigmoid(values).astype("f4") if name in logit_names else values
        for name, values in case.feature_maps.items()
    }
    if case.synthetic.kind == "darknet" and not tail:
        with pytest.raises(bw.Error, match="no sigmoid of its box sizes"):
            case.decode_outputs(outputs, chip_sigmoid=True)
    else:
        reference.assert_same_detections(
            case.decode_outputs(outputs, chip_sigmoid=True, tail=tail), case.expected
        )


def test_ambiguous_shapes_require_mapping(tmp_path):
    case = SplitCase(tmp_path, SyntheticModel("v26", "top_k", class_count=4))
    with pytest.raises(bw.Error, match="conv45 and conv46 have one shape"):
        case.decode_outputs(case.create_npu_outputs(), layout="nhwc")
    mapping = dict(
        list(zip(case.create_npu_outputs(), list(case.feature_maps)[::-1], strict=True))[::2]
    )
    reference.assert_same_detections(
        case.decode_outputs(case.create_npu_outputs(), layout="nhwc", mapping=mapping),
        case.expected,
    )


def test_hailo_nms_output(case):
    by_class = [np.empty((0, 5), "f4") for _ in range(5)]
    by_class[1] = np.float32([[0.25, 0.625, 0.75, 0.75, 0.6]])
    by_class[4] = np.float32([[0.25, 0.0, 0.5, 0.5, 0.9], [0, 0, 1, 1, 0.05]])
    top = 0 if case.synthetic.kind == "yolox" else 12
    boxes = (np.float32([[0, 24, 64, 48], [80, 24, 96, 72]]) - [0, top, 0, top]) * 2
    for outputs in (
        by_class,
        [by_class],
        pack_nms_buffer(by_class),
        {"nms": pack_nms_buffer(by_class)},
    ):
        reference.assert_same_detections(
            case.decode_outputs(outputs), (boxes, np.array([0.9, 0.6]), np.array([4, 1]))
        )
    with pytest.raises(bw.Error, match="not Hailo's"):
        case.decode_outputs(np.full(255, 0.5, "f4"))


def test_compare_reports_mismatched_tensors(tmp_path):
    case = SplitCase(tmp_path, SyntheticModel("v26", "top_k", class_count=4))
    names, decoder = list(case.feature_maps), bw.Decoder(case.directory)
    assert not any(
        comparison.is_off for comparison in decoder.compare(case.feature_maps, case.image)
    )
    faults = {
        "sigmoid": {names[1]: reference.sigmoid(case.feature_maps[names[1]])},
        "scale": {names[2]: case.feature_maps[names[2]] * 2},
        "mapping": {names[0]: case.feature_maps[names[1]], names[1]: case.feature_maps[names[0]]},
        "colour order": {names[3]: case.feature_maps[names[3]][..., ::-1]},
    }
    for cause, faulty_outputs in faults.items():
        mismatches = [
            comparison
            for comparison in decoder.compare({**case.feature_maps, **faulty_outputs}, case.image)
            if comparison.is_off
        ]
        assert [comparison.name for comparison in mismatches] == list(
            faulty_outputs
        ) and cause in mismatches[0].cause


def test_wide_value_range_needs_16_bits(tmp_path):
    synthetic = SyntheticModel("v8", "columns")
    biases = [tensor for tensor in synthetic.model.graph.initializer if list(tensor.dims) == [3]]
    conv = next(
        node
        for node in reversed(synthetic.model.graph.node)
        if node.op_type == "Conv" and node.input[-1] in {tensor.name for tensor in biases}
    )
    bias = next(tensor for tensor in biases if tensor.name == conv.input[-1])
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([-300, -3, -3]), bias.name))
    manifest = bw.split(synthetic.save(tmp_path), tmp_path / "out", target="rknn") / "split.json"
    assert [tensor["bits"] for tensor in json.loads(manifest.read_text())["tensors"]] == [8] * 5 + [
        16
    ]


def test_earlier_cut_runs_the_tail(tmp_path):
    synthetic = SyntheticModel("v8", "columns")
    end_nodes = [node.output[0] for node in synthetic.model.graph.node if node.op_type == "Mul"][
        2:5
    ]
    case = SplitCase(tmp_path, synthetic, target=None, end_nodes=end_nodes)
    assert {tensor["role"] for tensor in case.tensors} == {"features"}
    reference.assert_same_detections(
        case.decode_outputs(case.create_npu_outputs(), layout="nhwc"), case.expected
    )
    reference.assert_same_detections(bw.load(case.directory, conf=0.1)(case.image), case.expected)
    for options, message in [
        ({"end_nodes": end_nodes[1:]}, "do not divide"),
        ({"end_nodes": "nowhere"}, "no node or tensor named nowhere"),
        ({"unsupported": "sigmoid"}, "cannot take this body"),
        ({}, "--target"),
    ]:
        with pytest.raises(bw.Error, match=message):
            bw.split(synthetic.save(tmp_path), tmp_path / "rejected", **options)
    assert not (tmp_path / "rejected").exists()


def test_unknown_head_returns_raw_outputs(tmp_path):
    builder, rng = OnnxBuilder(), np.random.default_rng(0)
    x = "images"
    for input_channels in (3, 7, 7):
        x = builder.Relu(
            builder.Conv(x, rng.normal(size=(7, input_channels, 3, 3)), strides=[2, 2])
        )
    model = builder.build_onnx_model(
        [1, 3, 64, 64],
        [builder.Flatten(builder.Conv(builder.Erf(x), rng.normal(size=(2, 7, 1, 1))))],
    )
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(bw.Error, match="--end-nodes Conv_node_7"):
        bw.split(tmp_path / "m.onnx", tmp_path / "out", target="hailo")
    directory = bw.split(tmp_path / "m.onnx", tmp_path / "out", unsupported="Erf")
    decoder = bw.Decoder(directory)
    tensor = decoder.prepare(rng.integers(0, 256, (64, 64, 3), np.uint8))
    assert onnx.load(directory / "body.onnx").graph.node[-1].op_type == "Relu"
    (actual,) = decoder(run_onnx_model(directory / "body.onnx", tensor), (64, 64)).values()
    np.testing.assert_allclose(actual, run_onnx_model(model, tensor)[0], atol=1e-4)
    with pytest.raises(bw.Error, match="gives no boxes"):
        bw.load(directory)


def test_calibration_frames_match_network_input(tmp_path):
    synthetic = SyntheticModel("yolox", "yolox_raw")
    Image.fromarray(synthetic.create_bgr_image(FRAME_SIZE)[..., ::-1]).save(tmp_path / "a.png")
    case = SplitCase(tmp_path, synthetic, calibration=tmp_path)
    expected = synthetic.create_reference_input(case.image)[0].transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(np.load(case.directory / "calibration.npy"), expected)
    np.testing.assert_array_equal(bw.Decoder(case.directory).pixels(case.image), expected)


def test_stale_compiled_model_is_rejected(tmp_path):
    case = SplitCase(tmp_path, SyntheticModel("v8", "columns"))
    (case.directory / "model.hef").touch()
    SplitCase(tmp_path, SyntheticModel("v8", "columns"))
    with pytest.raises(bw.Error, match="made for another body"):
        SplitCase(tmp_path, SyntheticModel("v8", "columns", class_count=2))
    with pytest.raises(bw.Error, match="overwritten"):
        bw.split(case.synthetic.save(tmp_path, "body.onnx"), tmp_path, target="hailo")


def test_stored_version_1_directory_loads():
    synthetic, directory = (
        SyntheticModel("v26", "top_k"),
        Path(__file__).parents[1] / "stored/split_v1",
    )
    image = synthetic.create_bgr_image(FRAME_SIZE)
    outputs = run_onnx_model(directory / "body.onnx", synthetic.create_reference_input(image)[0])
    for detections in (
        bw.load(directory, conf=0.1)(image),
        bw.Decoder(directory, conf=0.1, tail=True)(outputs, FRAME_SIZE),
    ):
        reference.assert_same_detections(detections, synthetic.compute_expected(image, conf=0.1))
