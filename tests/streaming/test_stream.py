"""bw.stream: result order, dropped frames, errors and cancellation."""

import itertools
import time

import numpy as np
import pytest

import boxwright as bw
from boxwright.inference.pipelines.host import HostSlot
from tests.support import reference
from tests.support.models import SyntheticModel
from tests.support.streams import (
    create_gray_image,
    create_level_detector,
    get_detected_level,
    list_boxwright_threads,
)
from tests.support.videos import write_clip


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_results_equal_the_reference(tmp_path, engine):
    model = SyntheticModel("v8", "columns")
    images = [model.create_bgr_image(seed=seed) for seed in range(12)]
    results = list(bw.stream(bw.load(model.save(tmp_path), engine=engine), images, streams=2))
    assert [result.index for result in results] == list(range(12))
    for result, image in zip(results, images, strict=True):
        reference.assert_same_detections(result.detections, model.compute_expected(image))


def test_files_lose_no_frame_and_none_is_starved(tmp_path):
    clips = [
        write_clip(
            tmp_path / f"{clip_index}.mp4",
            [create_gray_image(clip_index * 20 + 3 * index) for index in range(30)],
        )
        for clip_index in range(8)
    ]
    results = list(bw.stream(create_level_detector(0.002), clips, every=2))
    for clip_index, clip in enumerate(clips):
        clip_results = [result for result in results if result.source == str(clip)]
        timestamps = [(result.index, round(result.time, 3)) for result in clip_results]
        assert timestamps == [(index, index / 10) for index in range(0, 30, 2)]
        levels = [get_detected_level(result) for result in clip_results]
        np.testing.assert_allclose(levels, clip_index * 20 + np.arange(0, 90, 6), atol=2)
    assert len({result.source for result in results[:60]}) == 8


def test_an_iterable_is_identified_by_its_index_in_sources(tmp_path):
    clip = write_clip(tmp_path / "a.mp4", [create_gray_image(0)])
    sources = [iter([create_gray_image(10)]), clip, iter([create_gray_image(20)])]
    results = {result.source: result for result in bw.stream(create_level_detector(), sources)}
    assert results.keys() == {0, str(clip), 2}
    assert [get_detected_level(results[index]) for index in (0, 2)] == [10, 20]


def test_frames_are_copied_from_a_reused_buffer():
    def generate_frames():
        buffer = create_gray_image(0)
        for level in range(40):
            buffer[...] = level
            yield buffer

    results = list(bw.stream(create_level_detector(0.002), generate_frames()))
    assert [get_detected_level(result) for result in results] == list(range(40))
    assert [result.frame.to_numpy()[0][0, 0, 0] for result in results] == list(range(40))


def test_a_slow_detector_takes_the_newest_frame_and_counts_drops():
    produced_levels = []

    def generate_frames():
        for level in range(45):
            time.sleep(1 / 30)
            produced_levels.append(level)
            yield create_gray_image(level)

    results, lags = [], []
    for result in bw.stream(create_level_detector(0.1), generate_frames(), live=True):
        results.append(result)
        lags.append(len(produced_levels) - result.index)
    assert all(get_detected_level(result) == result.index for result in results)
    assert max(lags) < 15  # Without drops, it would reach 30.
    assert results[-1].dropped == 45 - len(results) > 15


def test_read_ahead_is_bounded_and_leaving_the_loop_stops_the_threads():
    counter = itertools.count()
    for _ in bw.stream(create_level_detector(), (create_gray_image(0) for _ in counter)):
        time.sleep(0.2)
        break
    assert not list_boxwright_threads() and next(counter) < 16


@pytest.mark.parametrize("stage", ["source", "preprocess", "infer", "postprocess"])
def test_an_error_in_any_stage_reaches_the_caller(monkeypatch, stage):
    def generate_frames():
        yield create_gray_image(1)
        raise KeyError("source")

    def raise_error(*_):
        raise KeyError(stage)

    detector = create_level_detector()
    if stage != "source":
        monkeypatch.setattr(HostSlot, stage, raise_error)
    with pytest.raises(KeyError, match=stage):
        list(bw.stream(detector, generate_frames()))
