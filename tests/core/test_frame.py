"""A pickled or copied Frame holds its pixels, and never an address."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import boxwright as bw

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    ("select_view", "format"),
    [
        (lambda array: array, "rgb"),
        (lambda array: array[9:2:-1, 3:11, ::-1].transpose(1, 0, 2), "bgr"),
        (lambda array: array[..., 0], "grey"),
        (lambda array: array[..., :2], "yuyv"),
        (lambda array: array.reshape(12, 48), "nv12"),
        (lambda array: array.reshape(12, 48), "i420"),
    ],
)
def test_duplicate_owns_its_pixels(backend, duplicate, select_view, format):
    array, colors = PIXELS.copy(), {"matrix": "bt709", "range": "full"}
    expected = bw.Frame(select_view(PIXELS), format, **colors)
    restored = duplicate(bw.Frame(backend.put(select_view(array)), format, **colors))
    array[...] = 0
    for name in ("format", "size", "matrix", "range"):
        assert getattr(restored, name) == getattr(expected, name)
    for plane, expected_plane in zip(restored.to_numpy(), expected.to_numpy(), strict=True):
        np.testing.assert_array_equal(plane, expected_plane)


def test_another_process_reads_the_pixels():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).to_numpy()[0].sum())"
    payload = pickle.dumps(bw.Frame(PIXELS).crop_view(2, 4, (6, 5)))
    process = subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True)
    assert int(process.stdout) == PIXELS[4:9, 2:8].sum()


def test_shallow_copy_shares_the_pixels():
    assert np.shares_memory(copy.copy(bw.Frame(PIXELS)).to_numpy()[0], PIXELS)


def test_shared_handle_is_rejected():
    frame = bw.Frame.shared("opencl-buffer", 1, 1, format="rgb", size=(4, 4))
    assert copy.copy(frame).remote == frame.remote
    with pytest.raises(bw.Error, match="only in this process"):
        pickle.dumps(frame)
