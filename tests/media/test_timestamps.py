"""Frame times do not decrease when a stream's timestamps restart."""

import numpy as np
import pytest

from tests.support.media_files import (
    FRAME_COUNT,
    encode_video,
    read_source,
)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "a.avi", "a.vob"])
@pytest.mark.parametrize("first_tick", [0, 5000])
def test_time_continues_after_a_timestamp_restart(tmp_path, name, first_tick):
    path, codec = tmp_path / name, "mpeg2video" if name == "a.vob" else "libx264"
    parts = [
        encode_video(path, None, codec, range(tick, tick + FRAME_COUNT), rate=25).read_bytes()
        for tick in (first_tick * (name != "a.avi"), 0, 0)
    ]
    path.write_bytes(b"".join(parts))
    _, times, error = read_source(path)
    assert error is None
    np.testing.assert_allclose(times, np.arange(3 * FRAME_COUNT) / 25, atol=1e-6)
