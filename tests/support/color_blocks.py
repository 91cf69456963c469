"""96x64 test images of 2x3 uniform blocks, and functions that sample each block's color."""

import numpy as np

import boxwright as bw
from boxwright.inference.color_convert import convert_to_rgb
from tests.support import specs

# Below the tone curve's knee, where HDR must reproduce the SDR original.
BLOCKS = np.random.default_rng(5).integers(40, 200, (2, 3, 3), np.uint8)
IMAGE = BLOCKS.repeat(32, 0).repeat(32, 1)
GRAY = np.ascontiguousarray(IMAGE[..., 0])
WIDE_RANGE_BLOCKS = np.random.default_rng(3).integers(30, 226, (2, 3, 3), np.uint8)
WIDE_RANGE_IMAGE = WIDE_RANGE_BLOCKS.repeat(32, 0).repeat(32, 1)


def get_block_colors(frame):
    assert frame.size == (96, 64)
    return convert_to_rgb(frame, frame.size)[16::32, 16::32].astype(int)


def get_preprocessed_colors(frame):
    """Return the color at the center of each block, from the network's input tensor."""
    spec = specs.create_row_spec(size=(96, 64), divisor=1.0, layout="nhwc")
    return bw.Decoder(spec).prepare(frame)[0, 16::32, 16::32]
