"""A live job's outputs stay valid after a signal, a restart or a full disk."""

import functools
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import boxwright as bw
from boxwright import demo
from boxwright.reporting.results import FrameResult
from boxwright.reporting.writers import ResultFile
from tests.support.result_files import (
    ALL_FORMATS,
    DEMO_BOX_COUNT,
    DETECT_COMMAND,
    FILE_FORMATS,
    count_boxes,
    count_decoded_frames,
    limit_file_size,
    read_tree,
    run_detect,
)
from tests.support.videos import write_clip

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
SOURCE = "rtsp://127.0.0.1/live"
TIMEOUT_SECONDS = 120


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class CameraHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        image = demo.IMAGE.read_bytes()
        header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(image)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(OSError):
            while True:
                self.wfile.write(header + image + b"\r\n")
                time.sleep(0.04)


@contextmanager
def serve_http(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def create_result(index, box_count=3):
    boxes = np.random.default_rng(index).uniform(0, 99, (box_count, 4)).astype(np.float32)
    scores, class_ids = np.full(box_count, 0.5, np.float32), np.zeros(box_count, np.int32)
    detections = bw.Detections(boxes, scores, class_ids, ("a",))
    return FrameResult(SOURCE, index, index / 25, (100, 100), detections, True, is_live=True)


def open_live_output(name):
    return ResultFile(Path(name), [SOURCE], False, False).open(("a",))


@pytest.mark.parametrize(
    ("signal_names", "exit_code"), [("SIGKILL", -9), ("SIGHUP SIGTERM SIGINT SIGTERM", 130)]
)
def test_signals_keep_records_and_video(signal_names, exit_code):
    path = Path("out.jsonl")
    with serve_http(CameraHandler) as url:
        command = [*DETECT_COMMAND, url, "--out", path, "--draw", "drawn.mp4"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: path.exists() and path.read_text().count("\n") >= 20)
                for name in signal_names.split():
                    process.send_signal(getattr(signal, name))
                assert process.wait(TIMEOUT_SECONDS) == exit_code
            finally:
                process.kill()
    record_count = len(path.read_text().splitlines())
    assert count_boxes(path) == DEMO_BOX_COUNT * record_count
    # A kill loses the open fragment: 0.25 s at 25 frames per second, and the frame in progress.
    assert record_count - count_decoded_frames("drawn.mp4") <= (0 if exit_code > 0 else 9)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.json", "labels"])
def test_each_record_is_readable_once_written(name):
    expected_count = 0
    with open_live_output(name) as write:
        for index in range(100):
            write(create_result(index, index % 4))
            assert count_boxes(name) == (expected_count := expected_count + index % 4)


def test_parquet_has_snapshots_and_a_recovery_file_until_it_is_closed():
    with open_live_output("out.parquet") as write:
        for index in range(2):
            write(create_result(index))
            assert count_boxes("out.recovery.jsonl") == 3 * (index + 1)
            wait_until(lambda index=index: count_boxes("out.parquet") == 3 * (index + 1))
        write(create_result(2))
    assert count_boxes("out.parquet") == 9 and list(read_tree()) == [Path("out.parquet")]


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_full_disk_keeps_every_complete_record(name):
    written_count = 0
    with (
        limit_file_size(20_000),
        pytest.raises(bw.Error, match="Cannot write"),
        open_live_output(name) as write,
    ):
        for index in range(10_000):
            write(create_result(index))
            written_count += 1
    assert count_boxes(name) == 3 * written_count > 0


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_restart_keeps_the_previous_recording(name):
    for frame_count in (5, 2):
        with suppress(KeyboardInterrupt), open_live_output(name) as write:
            for index in range(frame_count):
                write(create_result(index))
            raise KeyboardInterrupt
    counts = {path.name: count_boxes(path) for path in Path().iterdir()}
    is_rotated = name in ("out.json", "out.parquet")
    assert counts == ({name: 6, name.replace(".", ".1."): 15} if is_rotated else {name: 21})


def test_a_truncated_last_line_is_not_joined_to_the_next_record():
    for _ in range(2):
        with open_live_output("out.jsonl") as write:
            write(create_result(0))
        text = Path("out.jsonl").read_text()
        Path("out.jsonl").write_text(text + text[:50])
    assert [json.loads(line)["frame"] for line in text.splitlines()] == [0, 0]


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_complete_rerun_on_the_url_of_a_file_replaces_its_results(name, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    write_clip(directory / "a.mkv", [np.asarray(Image.open(demo.IMAGE))] * 2)
    with serve_http(functools.partial(SimpleHTTPRequestHandler, directory=directory)) as url:
        assert run_detect(f"{url}/a.mkv", "--out", name) == 0
        expected = read_tree()
        assert run_detect(f"{url}/a.mkv", "--out", name) == 0
    assert read_tree() == expected and count_boxes(name) == 2 * DEMO_BOX_COUNT


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_a_recording_keeps_the_file_mode(name):
    Path(name).touch(0o600)
    with open_live_output(name) as write:
        write(create_result(0))
        assert {path.stat().st_mode & 0o777 for path in Path().iterdir()} == {0o600}
