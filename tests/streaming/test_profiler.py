"""The profiler identifies the slowest stage."""

import time

import pytest

from boxwright.inference.pipelines.host import HostSlot
from boxwright.media.sources.iterable import IterableSource
from boxwright.streaming.profiler import profile_stream
from tests.support.streams import create_gray_image, create_level_detector

SLOT_METHODS = {"prepare": "preprocess", "infer": "infer", "finish": "postprocess"}


@pytest.mark.parametrize("slow_stage", ["decode", "prepare", "infer", "finish", "consume"])
def test_a_delayed_stage_is_the_bottleneck(monkeypatch, slow_stage):
    def delay_stage(stage):
        time.sleep(0.02 if stage == slow_stage else 0.001)

    def add_delay(method, stage):
        return lambda *arguments: delay_stage(stage) or method(*arguments)

    detector = create_level_detector()
    for stage, name in SLOT_METHODS.items():
        monkeypatch.setattr(HostSlot, name, add_delay(getattr(HostSlot, name), stage))
    source = IterableSource((delay_stage("decode") or create_gray_image(0) for _ in range(99)), 0)
    report, _ = profile_stream(detector, [[source]], 30, lambda _: delay_stage("consume"))
    assert report["bottleneck"] == slow_stage and report["stages"][slow_stage]["p50_ms"] >= 20
