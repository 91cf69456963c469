"""The command line, run in a subprocess."""

import csv
import json
import shutil
import signal
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from boxwright import demo
from tests.support.commands import COMMAND, PLATE, run_boxwright
from tests.support.demo_marks import assert_demo_marks
from tests.support.models import SyntheticModel, run_onnx_model
from tests.support.videos import write_clip


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo.IMAGE, "plate.jpg")


def run_detect(*arguments, code=0):
    return run_boxwright("detect", demo.MODEL, *arguments, code=code)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_video_to_jsonl_and_video(tmp_path):
    write_clip("clip.mp4", [PLATE, np.full_like(PLATE, 120), PLATE], timestamps_ms=[0, 100, 350])
    run_detect("clip.mp4", "--out", "found.jsonl", "--draw", "seen.mp4")
    first, blank, last = read_jsonl(tmp_path / "found.jsonl")
    assert blank == {
        "source": "clip.mp4",
        "frame": 1,
        "time": 0.1,
        "width": 960,
        "height": 540,
        "detections": [],
    }
    for line in (first, last):
        assert_demo_marks([(entry["label"], entry["box"]) for entry in line["detections"]])
    with av.open("seen.mp4") as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.35])
    difference = np.abs(frames[0].to_ndarray(format="rgb24").astype(int) - PLATE).max(2)
    left, top, _, bottom = map(round, first["detections"][0]["box"])
    assert difference[top:bottom, left].mean() > 30 > 6 > np.median(difference)


def test_csv_escapes_formulas(tmp_path):
    shutil.copy("plate.jpg", "=a,b.jpg")
    run_detect("=a,b.jpg", "--out", "found.CSV")
    rows = list(csv.DictReader((tmp_path / "found.CSV").read_text().splitlines()))
    assert {row["source"] for row in rows} == {"'=a,b.jpg"}
    assert_demo_marks(
        [(row["label"], [float(row[key]) for key in ("x1", "y1", "x2", "y2")]) for row in rows]
    )


def test_coco_json(tmp_path):
    shutil.copy("plate.jpg", "000042.jpg")
    run_detect("000042.jpg", "--out", "found.json")
    dataset = json.loads((tmp_path / "found.json").read_text())
    names = {category["id"]: category["name"] for category in dataset["categories"]}
    assert dataset["images"] == [{"id": 42, "file_name": "000042.jpg", "width": 960, "height": 540}]
    boxes = [(names[entry["category_id"]], entry["bbox"]) for entry in dataset["annotations"]]
    assert_demo_marks([(name, [x, y, x + w, y + h]) for name, (x, y, w, h) in boxes])


def test_yolo_text_and_drawings_never_collide(tmp_path):
    (tmp_path / "sub").mkdir()
    shutil.copy("plate.jpg", "sub/plate.jpg")
    Image.new("RGB", (64, 64), "grey").save("plate.png")
    run_detect("**/*", "--out", "labels", "--draw", "seen")
    assert (tmp_path / "labels/plate.png.txt").read_text() == ""
    names = json.loads(run_boxwright("inspect", demo.MODEL, "--json").stdout)["labels"]
    for name in ("labels/plate.jpg.txt", "labels/sub/plate.txt"):
        rows = np.loadtxt(name) * [1, 960, 540, 960, 540]
        assert_demo_marks(
            [
                (names[int(class_id)], [x - w / 2, y - h / 2, x + w / 2, y + h / 2])
                for class_id, x, y, w, h in rows
            ]
        )
    assert len([path for path in (tmp_path / "seen").rglob("*") if path.is_file()]) == 3


def test_invalid_files_are_reported_and_skipped(tmp_path):
    (tmp_path / "a.jpg").write_bytes(demo.IMAGE.read_bytes()[:5000])
    (tmp_path / "b.mp4").write_text("not a video")
    (tmp_path / "c.png").touch()
    process = run_detect(".", "absent.jpg", "--out", "found.jsonl", code=1)
    assert all(name in process.stderr for name in ("a.jpg", "b.mp4", "c.png", "absent.jpg"))
    assert [line["source"] for line in read_jsonl(tmp_path / "found.jsonl")] == ["plate.jpg"]
    run_detect("a.jpg", "--out", "found.jsonl", code=1)
    assert len(read_jsonl(tmp_path / "found.jsonl")) == 1


def test_results_are_written_if_drawing_fails(tmp_path):
    (tmp_path / "taken").touch()
    run_detect("plate.jpg", "--out", "found.jsonl", "--draw", "taken/seen.jpg", code=1)
    assert len(read_jsonl(tmp_path / "found.jsonl")[0]["detections"]) == 9


def test_inputs_are_never_overwritten(tmp_path):
    (tmp_path / "plate.txt").write_text("\n".join("abcdefghi"))
    for arguments in (
        ["--draw", "./plate.jpg"],
        ["--draw", "."],
        ["--labels", "plate.txt", "--out", "."],
    ):
        assert "would be overwritten" in run_detect("plate.jpg", *arguments, code=1).stderr
    assert (tmp_path / "plate.jpg").read_bytes() == demo.IMAGE.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_keeps_completed_results(tmp_path):
    write_clip("long.mp4", [PLATE[:64, :64]] * 3000)
    arguments = ["detect", str(demo.MODEL), "plate.jpg", "long.mp4", "--out", "found.json"]
    with subprocess.Popen(
        [sys.executable, "-u", *COMMAND[1:], *arguments], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    dataset = json.loads((tmp_path / "found.json").read_text())
    assert 1 <= len(dataset["images"]) < 3000 and len(dataset["annotations"]) >= 9


def test_options_reach_the_detector(tmp_path):
    run_detect(
        "plate.jpg",
        "--classes",
        "Rust,dent",
        "--classes",
        "0",
        "--engine",
        "onnxruntime",
        "--out",
        "a.jsonl",
    )
    (line,) = read_jsonl(tmp_path / "a.jsonl")
    assert {entry["label"] for entry in line["detections"]} == {"rust", "dent", "scratch"}


def test_inspect_explains_rows_of_logits(tmp_path):
    text = run_boxwright(
        "inspect", SyntheticModel("darknet", "flat_rows", 80).save(tmp_path)
    ).stdout
    known, assumed = text.split("\nAssumed\n")
    for fragment in (
        "[1, 756, 85]",
        "Column 4: objectness",
        "Columns 5 to 84",
        "logit",
        "exp(tw)",
        "116x90",
    ):
        assert fragment in known
    assert "anchors" in assumed and "COCO" in assumed


def test_fuse_then_inspect_and_detect(tmp_path):
    write_clip("clip.mp4", [PLATE])
    options = ["--frame-format", "NV12", "--frame-size", "960X540", "--target", "tensorrt"]
    process = run_boxwright(
        "fuse", demo.MODEL, "-o", "f.onnx", *options, "--check", "plate.jpg", "plate.jpg"
    )
    assert "uv: uint8 [1, 270, 480, 2]" in process.stdout and "2 images" in process.stderr
    assert (
        "No node would run on the host"
        in run_boxwright("inspect", "f.onnx", "--device", "tensorrt").stdout
    )
    run_boxwright("detect", "f.onnx", "clip.mp4", "plate.jpg", "--out", "found.jsonl")
    for line in read_jsonl(tmp_path / "found.jsonl"):
        assert_demo_marks([(entry["label"], entry["box"]) for entry in line["detections"]])


def test_split_then_detect_and_check_dump(tmp_path):
    process = run_boxwright(
        "split", demo.MODEL, "-o", "npu", "--target", "hailo", "--calibration", "."
    )
    assert process.stdout.count("(Sigmoid)") == 6 and "before decoding" in process.stderr
    assert "End nodes" in run_boxwright("inspect", "npu").stdout
    run_boxwright("detect", "npu", "plate.jpg", "--out", "found.jsonl")
    assert_demo_marks(
        [
            (entry["label"], entry["box"])
            for entry in read_jsonl(tmp_path / "found.jsonl")[0]["detections"]
        ]
    )
    outputs = run_onnx_model(
        "npu/body.onnx", np.load("npu/calibration.npy").transpose(0, 3, 1, 2).astype("f4")
    )
    outputs[3] *= 3
    np.savez("dump.npz", *(values[0].transpose(1, 2, 0) for values in outputs))
    arguments = ["npu", "plate.jpg", "--dump", "dump.npz", "--layout", "nhwc"]
    lines = run_boxwright("doctor", *arguments, code=1).stdout.splitlines()
    assert [line.startswith("OFF") for line in lines] == [index == 3 for index in range(9)]


def test_coco_category_ids_are_preserved(tmp_path):
    from boxwright import Detections
    from boxwright.core.labels import COCO_BY_ID
    from boxwright.reporting.results import FrameResult
    from boxwright.reporting.writers import ResultFile

    detections = Detections(
        np.float32([[0, 0, 9, 9]]), np.float32([0.9]), np.int32([18]), COCO_BY_ID
    )
    with ResultFile(tmp_path / "found.json", [demo.IMAGE], True, False).open(COCO_BY_ID) as write:
        write(FrameResult(demo.IMAGE, 0, 0, (10, 10), detections))
    written = json.loads((tmp_path / "found.json").read_text())
    assert written["annotations"][0]["category_id"] == 18
    assert {"id": 18, "name": "dog"} in written["categories"]


def test_profile_writes_json_and_timeline(tmp_path):
    write_clip("clip.mp4", [PLATE] * 20)
    process = run_boxwright(
        "profile",
        demo.MODEL,
        "clip.mp4",
        "--out",
        "p.json",
        "--timeline",
        "t.json",
        "--compare",
        "--draw",
        "seen.mp4",
    )
    profile = json.loads((tmp_path / "p.json").read_text())
    assert profile["frames"] == 12 and profile["verdict"] in process.stdout
    assert {row["engine"] for row in profile["compared"]} == {"openvino", "onnxruntime"}
    spans = [
        event
        for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]
    assert {"infer", "consume"} <= {span["name"] for span in spans} <= set(profile["stages"])
