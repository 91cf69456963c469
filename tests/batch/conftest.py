import functools

import numpy as np
import pytest
from PIL import Image

from boxwright import demo
from tests.support.batch_jobs import read_files, run_job
from tests.support.videos import write_clip


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """Images of several sizes, a corrupt one, a TIFF of two pages, and two videos."""
    directory, image = tmp_path_factory.mktemp("archive"), Image.open(demo.IMAGE)
    for index in range(6):
        image.crop((0, 0, 960 - 90 * index, 540)).save(directory / f"{'ad'[index % 2]}{index}.jpg")
    (directory / "a1.jpg").write_text("not an image")
    image.save(directory / "e.tif", save_all=True, append_images=[image.rotate(180)])
    pixels = np.asarray(image.resize((480, 270)))
    write_clip(directory / "b.mp4", [np.roll(pixels, shift, 1) for shift in range(300)])
    write_clip(directory / "c.mp4", [np.roll(pixels, shift, 0) for shift in range(20)])
    return directory


@pytest.fixture(scope="session")
def get_expected_files(archive, tmp_path_factory):
    """A function that returns the files of an uninterrupted job in one process."""

    @functools.cache
    def run_reference_job(output_name, *options):
        directory = tmp_path_factory.mktemp("expected")
        assert run_job(archive, "--out", directory / output_name, *options) == 1  # For a1.jpg.
        return read_files(directory)

    return run_reference_job
