"""Writes a convolution in TensorFlow's and Paddle's formats, without either package."""

import struct

import numpy as np

WEIGHTS = np.random.default_rng(0).normal(size=(4, 3, 1, 1)).astype(np.float32)  # OIHW
SIZE = 8


def encode_varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_message(*fields):
    """Each of `fields` is a protobuf field's number and its integer, string or bytes."""
    content = b""
    for number, value in fields:
        if isinstance(value, int):
            content += encode_varint(number << 3) + encode_varint(value)
        else:
            value = value.encode() if isinstance(value, str) else value
            content += encode_varint(number << 3 | 2) + encode_varint(len(value)) + value
    return content


def write_frozen_graph(directory, activation="Relu"):
    def encode_shape(shape):
        return encode_message(*((2, encode_message((1, size))) for size in shape))

    def encode_node(name, op, inputs=(), **attributes):
        entries = (
            (5, encode_message((1, key), (2, encode_message(value))))
            for key, value in attributes.items()
        )
        return 1, encode_message((1, name), (2, op), *((3, item) for item in inputs), *entries)

    weights, float_type = WEIGHTS.transpose(2, 3, 1, 0), (6, 1)
    tensor = encode_message((1, 1), (2, encode_shape(weights.shape)), (4, weights.tobytes()))
    shape, strides = encode_shape((1, SIZE, SIZE, 3)), encode_message(*[(3, 1)] * 4)
    content = encode_message(
        encode_node("image", "Placeholder", dtype=float_type, shape=(7, shape)),
        encode_node("weights", "Const", dtype=float_type, value=(8, tensor)),
        encode_node(
            "conv", "Conv2D", ["image", "weights"], strides=(1, strides), padding=(2, "VALID")
        ),
        encode_node("output", activation, ["conv"]),
    )
    (directory / "model.pb").write_bytes(content)
    return [directory / "model.pb"]


def write_paddle_model(directory, activation="relu"):
    def encode_tensor(shape):
        return encode_message((1, 5), *((2, size) for size in shape))

    def encode_variable(name, shape, is_persistable=False):
        dense_type = encode_message((1, 7), (3, encode_message((1, encode_tensor(shape)))))
        return 3, encode_message((1, name), (2, dense_type), (3, int(is_persistable)))

    def encode_operator(op, inputs, outputs, **attributes):
        fields = [
            (number, encode_message((1, parameter), (2, name)))
            for number, ports in ((1, inputs), (2, outputs))
            for parameter, name in ports.items()
        ]
        for name, value in attributes.items():
            if isinstance(value, list):
                typed_value = [(2, 3), *((6, item) for item in value)]
            else:
                typed_value = (
                    [(2, 2), (5, value)] if isinstance(value, str) else [(2, 0), (3, value)]
                )
            fields.append((4, encode_message((1, name), *typed_value)))
        return 4, encode_message((3, op), *fields)

    geometry = {"strides": [1, 1], "paddings": [0, 0], "dilations": [1, 1], "groups": 1}
    geometry |= {"padding_algorithm": "EXPLICIT", "data_format": "NCHW"}
    block = encode_message(
        *((1, 0), (2, -1)),
        *(
            (3, encode_message((1, name), (2, encode_message((1, code)))))
            for name, code in (("feed", 9), ("fetch", 10))
        ),
        encode_variable("image", (1, 3, SIZE, SIZE)),
        encode_variable("weights", WEIGHTS.shape, True),
        *(encode_variable(name, (1, 4, SIZE, SIZE)) for name in ("conv", "output")),
        encode_operator("feed", {"X": "feed"}, {"Out": "image"}, col=0),
        encode_operator(
            "conv2d", {"Input": "image", "Filter": "weights"}, {"Output": "conv"}, **geometry
        ),
        encode_operator(activation, {"X": "conv"}, {"Out": "output"}),
        encode_operator("fetch", {"X": "output"}, {"Out": "fetch"}, col=0),
    )
    description = encode_tensor(WEIGHTS.shape)
    header = struct.pack("<IQIi", 0, 0, 0, len(description))
    files = [directory / "model.pdmodel", directory / "model.pdiparams"]
    files[0].write_bytes(encode_message((1, block), (4, encode_message((1, 2_004_000)))))
    files[1].write_bytes(header + description + WEIGHTS.tobytes())
    return files
