"""Runs `detect`, and reads its outputs with independent parsers."""

import csv
import json
import sys
from contextlib import contextmanager
from pathlib import Path

import av
import pyarrow.parquet as pq
import pytest

from boxwright import demo
from boxwright.cli.main import app

DETECT_COMMAND = [sys.executable, "-m", "boxwright", "detect", str(demo.MODEL)]
FILE_FORMATS = ["out.jsonl", "out.csv", "out.json", "out.parquet"]
ALL_FORMATS = [*FILE_FORMATS, "labels"]
DEMO_BOX_COUNT = len(json.loads(demo.IMAGE.with_suffix(".json").read_text()))


def run_command(command, *arguments):
    return app([command, str(demo.MODEL), *map(str, arguments)], standalone_mode=False)


def run_detect(*arguments):
    return run_command("detect", *arguments)


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def count_boxes(path):
    path = Path(path)
    if path.is_dir():
        return sum(len(file.read_text().splitlines()) for file in path.rglob("*.txt"))
    if path.suffix == ".parquet":
        return pq.read_table(path).num_rows
    text = path.read_text()
    if path.suffix == ".json":
        dataset = json.loads(text)
        image_ids = {image["id"] for image in dataset["images"]}
        assert all(box["image_id"] in image_ids for box in dataset["annotations"])
        return len(dataset["annotations"])
    if path.suffix == ".csv":
        return sum(float(row["score"]) > 0 for row in csv.DictReader(text.splitlines()))
    return sum(len(json.loads(line)["detections"]) for line in text.splitlines())


def count_decoded_frames(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


@contextmanager
def limit_file_size(byte_count):
    """Writes past `byte_count` fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
