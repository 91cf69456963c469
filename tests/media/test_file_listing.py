"""Directories and globs expand to their media files, in natural order."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from boxwright.media.sources.file import list_media_files
from tests.support.media_files import (
    create_panning_images,
    encode_video,
    read_source,
)


def test_directories_and_globs(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in (
        "f10.jpg",
        "f9.JPEG",
        "v.MP4",
        "notes.txt",
        "._f9.jpg",
        "sub/deep.png",
        "a[1].png",
    ):
        (tmp_path / name).touch()

    def list_names(pattern):
        return [path.name for path in list_media_files(str(tmp_path / pattern))]

    assert list_names("") == ["a[1].png", "f9.JPEG", "f10.jpg", "v.MP4"]
    assert list_names("**/*.png") == ["a[1].png", "deep.png"]
    assert list_names("a[1].png") == ["a[1].png"]


def test_directory_reads_or_reports_each_media_file(tmp_path, caplog):
    images = create_panning_images(3)
    Image.fromarray(images[0]).save(tmp_path / "a.jpe")
    pillow_heif.from_pillow(Image.fromarray(images[0])).save(tmp_path / "b.HEIC", quality=95)
    encode_video(tmp_path / "c.vob", images, "mpeg2video")
    encode_video(tmp_path / "d.mjpg", images, "mjpeg", format="mjpeg", pix_fmt="yuvj420p")
    encode_video(tmp_path / "e.265", images, "libx265", format="hevc")
    for name in ("f.CR3", "g.txt"):
        (tmp_path / name).touch()
    results = [read_source(path) for path in list_media_files(str(tmp_path))]
    assert [(len(frames), error) for frames, _, error in results] == [
        (count, None) for count in (1, 1, 3, 3, 3)
    ]
    assert np.abs(results[1][0][0].to_numpy()[0].astype(int) - images[0]).mean() < 10
    assert "f.CR3" in caplog.text and ".txt" not in caplog.text


@pytest.mark.parametrize(
    "pattern",
    ["Trip [2024]/**/*", "Trip [2024]/day[12]/*.jpg", "*[2024]/*/*", "Trip*/day1/a [1]*"],
)
@pytest.mark.parametrize("is_absolute", [False, True])
def test_glob_with_literal_brackets(tmp_path, monkeypatch, pattern, is_absolute):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "Trip [2024]/day1/a [1].jpg").parent.mkdir(parents=True)
    path.touch()
    matches = list_media_files(str(tmp_path / pattern) if is_absolute else pattern)
    assert [match.absolute() for match in matches] == [path]
