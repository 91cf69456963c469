"""Each kind of TFLite operator, converted to ONNX and compared with LiteRT."""

import numpy as np
import pytest

from boxwright.backends.probe import Probe
from boxwright.formats.registry import load_graph
from tests.support.tflite import ModelWriter, get_convolution_options, run_litert

SHAPE = (1, 6, 7, 4)
X = object()  # Stands for the activation among an operator's inputs.
STRIDES = {"strideW": 2, "strideH": 2}
POOL = ("Pool2D", {**STRIDES, "filterWidth": 3, "filterHeight": 2})


def create_values(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


# Name, inputs, output shape and options.
CASES = [
    (
        "CONV_2D",
        [X, create_values(5, 3, 3, 4), create_values(5)],
        (1, 3, 4, 5),
        get_convolution_options(2, fusedActivationFunction=3),
    ),
    (
        "CONV_2D",
        [X, create_values(6, 3, 2, 2), create_values(6)],
        (1, 6, 7, 6),
        get_convolution_options(dilationHFactor=2),
    ),
    (
        "DEPTHWISE_CONV_2D",
        [X, create_values(1, 3, 3, 8), create_values(8)],
        (1, 3, 4, 8),
        ("DepthwiseConv2D", {**STRIDES, "depthMultiplier": 2, "fusedActivationFunction": 1}),
    ),
    (
        "TRANSPOSE_CONV",
        [[1, 12, 14, 2], create_values(2, 3, 3, 4), X],
        (1, 12, 14, 2),
        ("TransposeConv", STRIDES),
    ),
    *((name, [X], (1, 3, 4, 4), POOL) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")),
    *(
        (name, [X, size], (1, *size, 4), (table, dict.fromkeys(flags, True)))
        for name, table in [
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        ]
        for size in ([12, 14], [10, 11])
        for flags in ([], ["alignCorners"], ["halfPixelCenters"])
    ),
    ("DEPTH_TO_SPACE", [X], (1, 12, 14, 1), ("DepthToSpace", {"blockSize": 2})),
    ("PAD", [X, [[0, 0], [1, 0], [0, 2], [0, 3]]], (1, 7, 9, 7), None),
    ("MIRROR_PAD", [X, [[0, 0], [1, 0], [0, 2], [0, 0]]], (1, 7, 9, 4), ("MirrorPad", {})),
    *((name, [X], SHAPE, None) for name in ("HARD_SWISH", "LOGISTIC", "RELU6", "SQUARE")),
    *(
        (name, [X, create_values(7, 4)], SHAPE, None)
        for name in ("SUB", "PRELU", "MAXIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
    ),
    *(("GELU", [X], SHAPE, ("Gelu", {"approximate": flag})) for flag in (False, True)),
    ("LEAKY_RELU", [X], SHAPE, ("LeakyRelu", {"alpha": 0.2})),
    ("SOFTMAX", [X], SHAPE, ("Softmax", {"beta": 2.0})),
    ("L2_NORMALIZATION", [X], SHAPE, ("L2Norm", {})),
    ("MEAN", [X, [1, 2]], (1, 1, 1, 4), ("Reducer", {"keepDims": True})),
    ("SUM", [X, [-1]], (1, 6, 7), ("Reducer", {})),
    ("FULLY_CONNECTED", [X, create_values(3, 4), create_values(3)], (42, 3), None),
    ("BATCH_MATMUL", [X, X], (1, 6, 7, 7), ("BatchMatMul", {"adjY": True})),
    ("TRANSPOSE", [X, [0, 3, 1, 2]], (1, 4, 6, 7), None),
    ("TRANSPOSE", [X, [0, 2, 1, 3]], (1, 7, 6, 4), None),
    ("CONCATENATION", [X, X], (1, 6, 7, 8), ("Concatenation", {"axis": -1})),
    ("PACK", [X, X], (1, 2, 6, 7, 4), ("Pack", {"valuesCount": 2, "axis": 1})),
    ("SLICE", [X, [0, 1, 2, 1], [1, -1, 3, 2]], (1, 5, 3, 2), None),
    ("REVERSE_V2", [X, [3]], SHAPE, None),
    ("GATHER", [X, [2, 0]], (1, 6, 7, 2), ("Gather", {"axis": 3})),
    ("TILE", [X, [1, 2, 1, 1]], (1, 12, 7, 4), None),
    (
        "STRIDED_SLICE",
        [X, [0, 1, 0, 0], [0, 0, 0, 0], [1, 2, 2, -1]],
        (1, 3, 4, 4),
        ("StridedSlice", {"beginMask": 0b1101, "endMask": 0b1111}),
    ),
    (
        "STRIDED_SLICE",
        [X, [0, -1], [0, 0], [1, 1]],
        (1, 6, 7),
        ("StridedSlice", {"ellipsisMask": 0b01, "shrinkAxisMask": 0b10}),
    ),
]


def assert_matches_litert(path):
    graph, tensor = load_graph(path), create_values(*SHAPE).astype(np.float32)
    actual = Probe(graph.serialize())({graph.inputs[0].name: tensor})
    for port, expected in zip(graph.outputs, run_litert(path, tensor), strict=True):
        assert actual[port.name].shape == expected.shape
        np.testing.assert_allclose(actual[port.name], expected, 1e-4, 1e-4)


@pytest.mark.parametrize("is_nchw", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_operator_matches_litert(case, is_nchw, tmp_path):
    writer, (name, inputs, shape, options) = ModelWriter(), case
    source = writer.add_input(SHAPE)
    if is_nchw:  # The converter keeps a pooling operator's output in NCHW.
        pool = dict.fromkeys(("strideW", "strideH", "filterWidth", "filterHeight"), 1)
        source = writer.add_operator("MAX_POOL_2D", [source], SHAPE, ("Pool2D", pool))
    operands = [source if item is X else item for item in inputs]
    output = writer.add_operator(name, operands, shape, options)
    assert_matches_litert(writer.save(tmp_path / "model.tflite", [output]))


def test_a_batched_dilated_convolution_with_float16_weights_matches_litert(tmp_path):
    writer, weights = ModelWriter(), create_values(2, 3, 3, 4)
    operands = [writer.add_input(SHAPE), [2, 2], [[2, 2], [2, 3]]]
    batched = writer.add_operator("SPACE_TO_BATCH_ND", operands, (4, 5, 6, 4))
    stored = writer.add_tensor(weights.shape, "float16", data=weights)
    operands = [batched, writer.add_operator("DEQUANTIZE", [stored], weights.shape), np.ones(2)]
    batched = writer.add_operator(
        "CONV_2D", operands, (4, 3, 4, 2), get_convolution_options(padding=1)
    )
    operands = [batched, [2, 2], [[0, 0], [0, 1]]]
    output = writer.add_operator("BATCH_TO_SPACE_ND", operands, (1, 6, 7, 2))
    assert_matches_litert(writer.save(tmp_path / "model.tflite", [output]))


def test_nms_matches_litert(tmp_path):
    writer, corners = ModelWriter(), create_values(168, 2)
    scores = writer.add_operator("RESHAPE", [writer.add_input(SHAPE), [168]], (168,))
    outputs = [writer.add_tensor((30,), "int32"), writer.add_tensor((), "int32")]
    operands = [np.hstack([corners, corners + 3]), scores, np.array(30), 0.4, 0.5]
    writer.add_operator("NON_MAX_SUPPRESSION_V4", operands, outputs)
    assert_matches_litert(writer.save(tmp_path / "model.tflite", outputs))


@pytest.mark.parametrize(
    ("dtype", "input_quantization", "input_dtype"),
    [
        ("uint8", (1 / 128, 128), "uint8"),
        ("int8", (1 / 255, -128), "uint8"),
        ("int8", (0.0186, -14), "float32"),
    ],
)
def test_an_integer_model_keeps_the_relu_in_its_range(
    dtype, input_quantization, input_dtype, tmp_path
):
    writer, rng, offset = ModelWriter(), np.random.default_rng(0), 128 * (dtype == "uint8")
    tensor, scale = writer.add_input(SHAPE, dtype, input_quantization), input_quantization[0]
    for quantization in ((6 / 255, offset - 128), (0.2, offset)):
        weights = rng.integers(-100, 100, (4, 1, 1, 4)) + offset
        operands = [
            tensor,
            writer.add_tensor(weights.shape, dtype, (0.02, offset), weights),
            writer.add_tensor((4,), "int32", (scale * 0.02, 0), [-900, 0, 900, 90]),
        ]
        outputs, scale = [writer.add_tensor(SHAPE, dtype, quantization)], quantization[0]
        tensor = writer.add_operator("CONV_2D", operands, outputs, get_convolution_options())
    path = writer.save(tmp_path / "model.tflite", [tensor])
    pixels, graph = rng.integers(0, 256, SHAPE), load_graph(path)
    integers = (pixels - 128 + offset).astype(dtype)
    reals = (integers.astype(int) - input_quantization[1]) * input_quantization[0]
    assert graph.inputs[0].dtype == input_dtype
    feed = (pixels if input_dtype == "uint8" else reals).astype(input_dtype)
    (actual,) = Probe(graph.serialize())({graph.inputs[0].name: feed}).values()
    expected = (run_litert(path, integers)[0].astype(int) - offset) * 0.2
    np.testing.assert_allclose(actual, expected, atol=0.2)
