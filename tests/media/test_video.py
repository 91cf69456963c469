"""Decoded frames match what a player displays: aspect ratio, rotation, color and edit lists."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from boxwright.media.video_writer import VideoWriter
from tests.support.color_blocks import (
    BLOCKS,
    IMAGE,
    WIDE_RANGE_BLOCKS,
    WIDE_RANGE_IMAGE,
    get_block_colors,
    get_preprocessed_colors,
)
from tests.support.media_files import (
    FRAME_COUNT,
    FRAME_RATE,
    encode_video,
    read_single_frame,
    read_source,
)
from tests.support.videos import set_display_matrix, write_clip


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize("ratio", [Fraction(2), Fraction(2, 3)])
def test_non_square_pixels_are_resampled(tmp_path, name, ratio):
    stored_pixels = BLOCKS.repeat(32, 0).repeat(int(32 / ratio), 1)
    path = encode_video(tmp_path / name, [stored_pixels] * 3, sample_aspect_ratio=ratio)
    frames, _, _ = read_source(path)
    np.testing.assert_allclose(get_block_colors(frames[-1]), BLOCKS, atol=8)
    writer = VideoWriter(tmp_path / "drawn.mp4", Fraction(10), "", False)
    writer.write(frames[0], 0)
    writer.close()
    assert read_single_frame(tmp_path / "drawn.mp4").size == (96, 64)


def test_aspect_ratio_applies_before_rotation(tmp_path):
    stored_pixels = np.ascontiguousarray(np.rot90(IMAGE)[:, ::2])
    path = encode_video(tmp_path / "a.mp4", [stored_pixels], sample_aspect_ratio=Fraction(2))
    set_display_matrix(path, 0, 1, -1, 0)
    np.testing.assert_allclose(get_block_colors(read_single_frame(path)), BLOCKS, atol=8)


def test_aspect_ratio_changes_within_a_broadcast(tmp_path):
    parts = [
        encode_video(tmp_path / "a.ts", [IMAGE] * 15, sample_aspect_ratio=ratio).read_bytes()
        for ratio in (Fraction(1), Fraction(4, 3))
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert [frame.width for frame in read_source(tmp_path / "a.ts")[0]] == [96] * 15 + [128] * 15


@pytest.mark.parametrize(
    ("stored_pixels", "matrix"),
    [
        (np.rot90(WIDE_RANGE_IMAGE), (0, 1, -1, 0)),
        (np.rot90(WIDE_RANGE_IMAGE, 2), (-1, 0, 0, -1)),
        (np.rot90(WIDE_RANGE_IMAGE, -1), (0, -1, 1, 0)),
        (WIDE_RANGE_IMAGE[:, ::-1], (-1, 0, 0, 1)),
    ],
)
def test_display_matrix_is_applied(tmp_path, stored_pixels, matrix):
    path = write_clip(tmp_path / "a.mp4", [stored_pixels])
    set_display_matrix(path, *matrix)
    frame = read_single_frame(path)
    assert frame.format == "i420"
    np.testing.assert_allclose(get_preprocessed_colors(frame), WIDE_RANGE_BLOCKS, atol=4)


@pytest.mark.parametrize("color_tags", [(1, 1), (1, 2), (6, 1), (6, 2)])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le"])
def test_color_matrix_and_range_follow_the_tags(tmp_path, pixel_format, color_tags):
    frame = read_single_frame(
        write_clip(tmp_path / "a.mp4", [WIDE_RANGE_IMAGE], pixel_format, color_tags=color_tags)
    )
    np.testing.assert_allclose(get_preprocessed_colors(frame), WIDE_RANGE_BLOCKS, atol=4)


@pytest.mark.parametrize(("start", "count"), [(0, 13), (14, 12), (25, 15)])
def test_edit_list_gives_the_trimmed_frames(tmp_path, caplog, start, count):
    path = encode_video(tmp_path / "a.mp4")
    expected = read_source(path)[0][start : start + count]
    content = bytearray(path.read_bytes())
    offset = content.rindex(b"elst") + 12
    duration, media_time = struct.unpack_from(">II", content, offset)
    (time_scale,) = struct.unpack_from(">I", content, content.rindex(b"mdhd") + 16)
    edit = duration * count // FRAME_COUNT, media_time + start * time_scale // FRAME_RATE
    struct.pack_into(">II", content, offset, *edit)
    path.write_bytes(content)
    frames, times, error = read_source(path)
    assert error is None and times[0] == 0 and not caplog.text
    for frame, expected_frame in zip(frames, expected, strict=True):
        np.testing.assert_array_equal(frame.to_numpy()[0], expected_frame.to_numpy()[0])
