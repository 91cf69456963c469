"""The symbolic letterbox, run in a graph, matches the host's `compute_letterbox`."""

from fractions import Fraction

import numpy as np
import pytest

from boxwright.core.geometry import compute_letterbox
from boxwright.fusion.letterbox import build_letterbox_transform
from boxwright.graph.builder import GraphBuilder
from tests.support.fused_graphs import create_runner

# Extreme aspect ratios, common video sizes, and sizes that scale to exactly half a pixel.
EDGE_SIZES = [(1, 1), (1, 8192), (8192, 1), (1280, 720), (3840, 2160), (1280, 721), (840, 1536)]


def create_transform_runner(model_size, fit, size_multiple):
    """Return a function from a frame size to the transform's four fields, as int64 [4, 2]."""
    builder = GraphBuilder("letterbox", 13)
    sides = tuple(builder.add_input(name, np.int64, [1]) for name in ("width", "height"))
    transform = build_letterbox_transform(sides, model_size, fit, size_multiple)
    numbers = builder.add_int64_vector([number for field in transform for number in field])
    builder.add_output("transform", numbers.reshape(4, 2), [4, 2])
    runner = create_runner(builder.build_model().SerializeToString())
    return lambda width, height: runner(width=np.int64([width]), height=np.int64([height]))[
        "transform"
    ]


def has_rounding_tie(frame_size, model_size):
    scale = min(map(Fraction, model_size, frame_size))
    return any((side * scale).denominator == 2 for side in frame_size)


@pytest.mark.parametrize("size_multiple", [None, 32])
@pytest.mark.parametrize("model_size", [(640, 640), (416, 416), (320, 240), (800, 1333)])
@pytest.mark.parametrize("fit", ["centre", "top_left", "stretch", "unpadded"])
def test_symbolic_transform_matches_the_host(fit, model_size, size_multiple):
    run_transform = create_transform_runner(model_size, fit, size_multiple)
    random_sizes = (2 ** np.random.default_rng(0).uniform(0, 13, (1000, 2))).astype(int).tolist()
    for frame_size in [*EDGE_SIZES, *map(tuple, random_sizes)]:
        actual = run_transform(*frame_size)
        expected = np.array(compute_letterbox(frame_size, model_size, fit, size_multiple))
        if fit in ("centre", "top_left") and (actual[1] != expected[1]).any():
            # The host multiplies by a rounded scale, so it may round an exact half the other way.
            assert has_rounding_tie(frame_size, model_size), frame_size
            assert abs(actual[1] - expected[1]).sum() == 1, frame_size
        else:
            assert actual.tolist() == expected.tolist(), frame_size
