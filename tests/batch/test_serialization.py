"""Serialized events are lossless, and keep the journal's format."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import boxwright as bw
from boxwright.batch.serialization import deserialize_event, serialize_event
from boxwright.core.masks import MaskPatch, Masks
from boxwright.reporting.results import FrameResult
from boxwright.reporting.writers import ResultFile
from tests.support.batch_jobs import LINUX_ONLY, OUTPUT_NAMES, read_files

LABELS = ("a", "b")


@LINUX_ONLY
@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("field", ["masks", "keypoints", "xywhr"])
def test_a_deserialized_result_writes_the_same_files(output_name, count, field):
    rng, source = np.random.default_rng(0), Path(os.fsdecode(b"caf\xe9.mp4"))

    def create_array(*shape):
        return rng.normal(0, 30, shape).astype(np.float32)

    boxes = [(3, 2, 40, 31), (0, 0, 64, 48), (5, 5, 5, 9)][:count]
    patches = [MaskPatch(create_array(9, 9), box, (0.3, 0.1), (0.2, 0.2)) for box in boxes]
    values = {
        "masks": Masks(patches, (64, 48)),
        "keypoints": create_array(count, 4, 3),
        "xywhr": create_array(count, 5),
    }
    class_ids = np.arange(count, dtype=np.int32)
    detections = bw.Detections(
        create_array(count, 4), create_array(count), class_ids, LABELS, **{field: values[field]}
    )
    original = FrameResult(source, 7, 1 / 3, (64, 48), detections, True)
    restored = deserialize_event(serialize_event(original, 0), [source], LABELS)
    for directory, result in {"original": original, "restored": restored}.items():
        with ResultFile(Path(directory, output_name), [source], False, True).open(LABELS) as write:
            write(result)
    assert read_files(Path("original")) == read_files(Path("restored")) != {}


def test_records_of_format_version_1_round_trip():
    records = [
        b'{"file": 1, "error": null, "names": ["xyxy", "scores", "class_ids"], "arrays": '
        b'[["<f4", [1, 4]], ["<f4", [1]], ["<i4", [1]]], "frame": 7, "time": 0.25, '
        b'"size": [64, 48], "from_video": true, "length": 30}\n'
        + struct.pack("<5fi", 1, 2, 3, 4, 0.5, 1),
        b'{"file": 1, "error": null}\n',
        b'{"file": 1, "error": "b.mp4 is corrupt."}\n',
    ]
    files = [Path("a.jpg"), Path("b.mp4")]
    result, end, failure = events = [deserialize_event(record, files, LABELS) for record in records]
    assert (result.source, result.frame_index, result.time) == (files[1], 7, 0.25)
    assert (result.frame_size, result.is_video, result.frame_count) == ((64, 48), True, 30)
    assert result.detections.xyxy.tolist() == [[1, 2, 3, 4]]
    assert list(result.detections.labels) == ["b"]
    assert end.error is None and str(failure.error) == "b.mp4 is corrupt."
    assert [serialize_event(event, 1) for event in events] == records
