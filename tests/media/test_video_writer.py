"""A live video is playable without its trailer, and after a failed write."""

import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

import boxwright as bw
from boxwright.media.video_writer import VideoWriter
from tests.support.result_files import (
    count_decoded_frames,
    limit_file_size,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
VIDEO_SUFFIXES = [".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts"]


def create_noise_frame(seed):
    return bw.Frame(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8), "rgb")


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_live_video_plays_without_its_trailer(tmp_path, suffix):
    writer = VideoWriter(path := tmp_path / f"drawn{suffix}", Fraction(25), "", is_live=True)
    for index in range(40):
        writer.write(create_noise_frame(index), index / 25)
    with av.open(io.BytesIO(path.read_bytes())) as container:
        assert sum(1 for _ in container.decode(video=0)) >= 32
    writer.close()
    assert count_decoded_frames(path) == 40


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_live_video_plays_after_the_disk_fills(tmp_path, suffix):
    writer = VideoWriter(path := tmp_path / f"drawn{suffix}", Fraction(25), "", is_live=True)
    with limit_file_size(60_000), pytest.raises(OSError, match="too large"):
        for index in range(1000):
            writer.write(create_noise_frame(index), index / 25)
    writer.close()
    assert count_decoded_frames(path) >= writer.frame_count - 8 > 0
