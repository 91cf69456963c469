"""Generates Darknet models with random weights, and runs them in OpenCV's reader."""

import re
import struct

import numpy as np

ANCHORS = "anchors = 5,7, 9,12,  14,10, 20,26, 33,24, 44,50\nnum=6\n"


def format_section(kind, **options):
    return "\n".join([f"[{kind}]", *(f"{key}={value}" for key, value in options.items()), "", ""])


def format_convolution(filters, size=3, activation="leaky", **options):
    options = {"stride": 1, "pad": 1, "batch_normalize": 1, **options}
    return format_section(
        "convolutional", filters=filters, size=size, activation=activation, **options
    )


def format_head(mask, activation="linear", classes=3, **options):
    filters = (mask.count(",") + 1) * (5 + classes)
    convolution = format_convolution(filters, 1, activation, batch_normalize=0)
    return convolution + format_section("yolo", mask=mask, classes=classes, **options) + ANCHORS


def generate_cfg(block="", head_options=None, **net_options):
    """A two-level network. `block` takes and returns 16 channels at stride 8."""
    head_options = head_options or {}
    return "".join(
        [
            format_section("net", **{"width": 96, "height": 64, "channels": 3, **net_options}),
            format_convolution(8, stride=2),
            format_convolution(16, stride=2),
            format_section("maxpool", size=2, stride=2),
            block,
            format_convolution(16, 1),
            format_convolution(16, stride=2),
            format_head("3,4,5", **head_options),
            format_section("route", layers=-3),
            format_section("upsample", stride=2),
            format_section("route", layers="-1, -6"),
            format_head("1,2,3", **head_options),
        ]
    )


def list_convolution_shapes(cfg):
    """Yield (filters, input channels per group, size, has batch norm), without Boxwright."""
    _, net, *sections = re.split(r"^\[", re.sub(r"#.*| |\r", "", cfg), flags=re.M)
    channel_count, channel_counts = int(re.search(r"channels=(\d)", net)[1]), []
    for section in sections:
        kind, options = section.split("]")[0], dict(re.findall(r"(\w+)=(.*)", section))
        groups = int(options.get("groups", 1))
        if kind == "convolutional":
            filters, size = int(options["filters"]), int(options["size"])
            if "share_index" not in options:
                yield filters, channel_count // groups, size, options.get("batch_normalize") == "1"
            channel_count = filters
        elif kind == "route":
            indices = map(int, options["layers"].split(","))
            channel_count = sum(channel_counts[index] for index in indices) // groups
        elif kind == "scale_channels":
            channel_count = channel_counts[int(options["from"])]
        elif kind.startswith("reorg"):
            channel_count *= int(options["stride"]) ** 2
        channel_counts.append(channel_count)


def write_model(directory, cfg=None, stem="model", seed=0, version=(0, 2, 5), gain=1.3):
    """Return the paths of the .cfg and the .weights."""
    cfg, random = cfg or generate_cfg(), np.random.default_rng(seed)
    cfg_path, weights_path = directory / f"{stem}.cfg", directory / f"{stem}.weights"
    cfg_path.write_text(cfg)
    with weights_path.open("wb") as stream:
        stream.write(struct.pack("<3iq" if version >= (0, 2) else "<3ii", *version, 64_000))
        for filters, channel_count, size, has_batch_norm in list_convolution_shapes(cfg):
            arrays = [random.normal(0, 0.2, filters)]
            if has_batch_norm:
                scales, variances = random.uniform(0.8, 1.2, (2, filters))
                arrays += [scales, random.normal(0, 0.2, filters), variances]
            length = channel_count * size * size
            arrays.append(random.standard_normal(filters * length, "f4") * gain / length**0.5)
            stream.writelines(array.astype("<f4").tobytes() for array in arrays)
    return cfg_path, weights_path


def create_image(width=96, height=64):
    blocks = np.random.default_rng(1).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return blocks.repeat(4, 0).repeat(4, 1)


def run_opencv(cfg_path, weights_path, rgb):
    """Return rows of normalized center and size, objectness, and class scores above 0.2."""
    import cv2

    network = cv2.dnn.readNetFromDarknet(str(cfg_path), str(weights_path))
    network.setInput(cv2.dnn.blobFromImage(rgb, 1 / 255))
    return np.concatenate(network.forward(network.getUnconnectedOutLayersNames()))
