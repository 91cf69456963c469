"""Damaged files, oversized inputs and write failures, under memory and time limits."""

import io
import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import onnx
import openvino
import pytest
from PIL import Image
from typer.testing import CliRunner

import boxwright as bw
from boxwright.cli.main import app
from tests.support import reference
from tests.support.models import SyntheticModel
from tests.support.videos import write_clip

resource = pytest.importorskip("resource")
MODEL = SyntheticModel("v8", "columns")
IMAGE = MODEL.create_bgr_image()
COMMANDS = {
    "inspect": [],
    "detect": ["good.png", "--out", "out/found.jsonl"],
    "fuse": ["-o", "out/fused.onnx"],
    "split": ["-o", "out", "--target", "hailo"],
}
# RLIMIT_DATA, unlike RLIMIT_AS, leaves out the address space that each thread only reserves.
MEMORY_LIMITED_MAIN = (
    "import resource; resource.setrlimit(resource.RLIMIT_DATA, (8 << 30,) * 2); "
    "from boxwright.cli.main import main; main()"
)
TIMEOUT_SECONDS = 300  # Only to end a hung process.


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save(tmp_path)
    Image.fromarray(IMAGE[..., ::-1]).save("good.png")
    Path("out").mkdir()
    for name in ("found.jsonl", "fused.onnx", "fused.xml", "seen.mp4", "body.onnx", "split.json"):
        Path("out", name).write_text("earlier")


def snapshot_outputs():
    return {path: path.is_file() and path.read_bytes() for path in Path("out").rglob("*")}


def run_failing_command(*arguments):
    """Assert that the command fails without changing the outputs, and return its message."""
    before, result = snapshot_outputs(), CliRunner().invoke(app, arguments)
    assert isinstance(result.exception, bw.Error | SystemExit), result.exception
    assert result.exit_code == 1 and snapshot_outputs() == before
    return f"{result.output} {result.exception}"


def start_process(*arguments, stdout=subprocess.PIPE):
    command = [sys.executable, "-c", MEMORY_LIMITED_MAIN, *arguments]
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process, code=0):
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == code and "Traceback" not in stderr, stderr
    assert "Exception ignored" not in stderr
    return stderr if code else stdout


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_correct_detections(model):
    reference.assert_same_detections(bw.load(model)(IMAGE), MODEL.compute_expected(IMAGE))


def write_edited_model(edit, path="bad.onnx"):
    model = onnx.load("model.onnx")
    edit(model.graph)
    Path(path).write_bytes(model.SerializeToString())
    return path


def create_input_edit(*shape):
    port = onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape)
    return lambda graph: graph.input[0].CopyFrom(port)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph: setattr(graph.initializer[0], "raw_data", b"1234"), "but contains 1 values"),
        (lambda graph: graph.initializer[0].dims.append(1 << 40), "1099511627776], but contains"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 99), "unknown type 99"),
        (
            lambda graph: setattr(graph.input[0].type.tensor_type, "elem_type", 99),
            "unknown type 99",
        ),
        (lambda graph: graph.node.pop(3), "nothing makes the tensor"),
        (lambda graph: graph.node[0].input.__setitem__(0, graph.node[2].output[0]), "does not run"),
        (create_input_edit(1, 3, 96, 100_000), "1 to 8192"),
        (create_input_edit(1_000_000, 3, 96, 128), "170 megapixels in total"),
    ],
)
def test_damaged_or_oversized_model(edit, message):
    for command, options in COMMANDS.items():
        assert message in run_failing_command(command, write_edited_model(edit), *options)


def test_tensor_name_with_invalid_utf8():
    Path("bad.onnx").write_bytes(Path("model.onnx").read_bytes().replace(b"images", b"ima\xffes"))
    assert "bad.onnx is" in run_failing_command("inspect", "bad.onnx")


def test_node_without_inputs_is_rejected_before_the_runtime():
    model = write_edited_model(lambda graph: graph.node[0].ClearField("input"))
    assert "lacks an input" in wait_for_exit(start_process("inspect", model), 1)


@pytest.mark.parametrize("name", ["model.xml", "model.bin"])
def test_truncated_ir(name):
    openvino.save_model(openvino.Core().read_model("model.onnx"), "model.xml")
    os.truncate(name, 100)
    assert "cut short" in run_failing_command("fuse", "model.xml", "-o", "out/fused.xml")


@pytest.mark.parametrize("location", ["../weights", "{here}/weights", "link", "directory/weights"])
def test_weights_outside_the_model_directory(location, tmp_path):
    def externalize_weights(graph):
        Path("weights").write_bytes(graph.initializer[0].raw_data)
        onnx.external_data_helper.set_external_data(
            graph.initializer[0], location.format(here=tmp_path)
        )
        graph.initializer[0].ClearField("raw_data")

    Path("inner").mkdir()
    Path("inner/link").symlink_to("../weights")
    Path("inner/directory").symlink_to("..")
    model = write_edited_model(externalize_weights, "inner/model.onnx")
    for command, options in COMMANDS.items():
        assert "not a file in its directory" in run_failing_command(command, model, *options)


def test_symlinked_weights_in_hugging_face_cache():
    for directory in ("blobs", "snapshot"):
        Path(directory).mkdir()
    onnx.save(onnx.load("model.onnx"), "blobs/m.onnx", save_as_external_data=True, location="w")
    for name in ("m.onnx", "w"):
        Path("snapshot", name).symlink_to(Path("..", Path("blobs", name).rename(f"blobs/0{name}")))
    assert_correct_detections("snapshot/m.onnx")
    os.truncate("blobs/0w", 100)
    assert "Keep that file, whole" in run_failing_command("inspect", "snapshot/m.onnx")


def test_model_over_two_gigabytes():
    os.truncate("model.onnx", 2_100_000_000)  # A sparse file uses no disk space.
    assert "past the limit of 2 GB" in run_failing_command(
        "split", "model.onnx", *COMMANDS["split"]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_out_of_memory():
    sizes = ["--frame-size", "4096x4096", "--batch", "256"]
    assert "not enough memory" in wait_for_exit(
        start_process("fuse", "model.onnx", "-o", "f.onnx", *sizes), 1
    )


def create_png_with_header_size(width, height):
    content = bytearray(Path("good.png").read_bytes())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: create_png_with_header_size(70_000, 1), "65,535 pixels a side"),
        (lambda: create_png_with_header_size(60_000, 60_000), "is too large"),
        (lambda: Path("good.png").read_bytes()[:-900], "truncated"),
    ],
)
def test_damaged_or_oversized_image(content, message):
    name = "a.png"
    Path(name).write_bytes(content())
    assert message in run_failing_command("detect", "model.onnx", name, "--out", "out/found.jsonl")
    assert message in run_failing_command("fuse", "model.onnx", *COMMANDS["fuse"], "--check", name)
    assert message in run_failing_command(
        "split", "model.onnx", *COMMANDS["split"], "--calibration", name
    )


def test_tiff_with_invalid_second_page():
    stream, page = io.BytesIO(), Image.fromarray(IMAGE)
    page.save(stream, "TIFF", save_all=True, append_images=[page])
    width_tag = struct.pack("<HHII", 256, 4, 1, page.width)
    before, _, after = stream.getvalue().rpartition(width_tag)
    Path("a.tif").write_bytes(before + b"\xff" + width_tag[1:] + after)
    assert "Cannot read a.tif" in run_failing_command("detect", "model.onnx", "a.tif")


def test_oversized_video():
    Path("a.y4m").write_bytes(b"YUV4MPEG2 W15000 H15000 F25:1 C420\nFRAME\n")
    assert "170 megapixels" in run_failing_command(
        "detect", "model.onnx", "a.y4m", "--out", "out/found.jsonl"
    )


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.gif"])
def test_video_truncation_that_ffmpeg_does_not_report(name):
    images = [MODEL.create_bgr_image(seed=seed) for seed in range(6)]
    if name == "a.gif":
        first, *others = map(Image.fromarray, images)
        first.save(name, save_all=True, append_images=others)
    else:
        write_clip(name, images)
    command = ["detect", "model.onnx", name, "--out", "a.jsonl"]
    assert CliRunner().invoke(app, command).exit_code == 0
    complete_lines = Path("a.jsonl").read_text().splitlines()
    with av.open(name) as container:
        fourth_packet_offset = [packet.pos for packet in container.demux(video=0) if packet.size][3]
    os.truncate(name, fourth_packet_offset - 8)
    assert "cut short" in run_failing_command(*command)
    assert Path("a.jsonl").read_text().splitlines()[:2] == complete_lines[:2]


def test_video_without_duration_is_not_reported_as_truncated():
    write_clip("a.mkv", [IMAGE] * 2, live="1")
    assert CliRunner().invoke(app, ["detect", "model.onnx", "a.mkv"]).exit_code == 0


@pytest.mark.parametrize(
    "line",
    [
        "detect model.onnx good.png --out out/found.jsonl",
        "detect model.onnx a.mkv --draw out/seen.mp4",
        "fuse model.onnx -o out/fused.onnx",
        "fuse model.onnx -o out/fused.xml",
        "fuse model.onnx --triton out/models",
    ],
)
def test_full_disk(line):
    write_clip("a.mkv", [IMAGE] * 2)
    with limit_file_size(100):
        message = run_failing_command(*line.split())
    assert "cannot write" in message.lower()


def test_full_disk_at_last_output_file():
    Path("photos").mkdir()
    for index in range(9):
        shutil.copy("good.png", f"photos/{index}.png")
    with limit_file_size(8 * IMAGE.size):
        message = run_failing_command(
            "split", "model.onnx", *COMMANDS["split"], "--calibration", "photos"
        )
    assert "Cannot write out/calibration.npy" in message


def test_output_path_is_a_directory():
    Path("out/tail.onnx").mkdir()
    assert "it is a directory" in run_failing_command("split", "model.onnx", *COMMANDS["split"])


def test_file_name_too_long():
    name = "x" * 300
    assert "Cannot read" in run_failing_command("inspect", name)
    assert "Cannot write" in run_failing_command("fuse", "model.onnx", "--triton", name)
    assert "Cannot write" in run_failing_command(
        "split", "model.onnx", "--target", "rknn", "-o", name
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_on_stdout():
    with Path("/dev/full").open("w") as full:
        assert "No space left" in wait_for_exit(
            start_process("inspect", "model.onnx", stdout=full), 1
        )


def test_unwritable_model_cache(monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", "good.png/cache")
    assert_correct_detections("model.onnx")
    monkeypatch.setenv("BOXWRIGHT_CACHE", "cache")
    with limit_file_size(0):
        assert_correct_detections("model.onnx")
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_unwritable_full_or_damaged_kernel_cache(monkeypatch):
    from boxwright.kernels.jit import cpu_kernel

    def count_cache_hits():
        kernel = cpu_kernel(_double_value)
        assert (kernel(2), kernel(0.25)) == (4, 0.5)
        return sum(kernel.stats.cache_hits.values())

    monkeypatch.setenv("BOXWRIGHT_CACHE", "good.png/cache")
    assert count_cache_hits() == 0
    monkeypatch.setenv("BOXWRIGHT_CACHE", "cache")
    with limit_file_size(0):
        assert count_cache_hits() == 0
    assert [count_cache_hits(), count_cache_hits()] == [0, 2]
    for entry in filter(Path.is_file, Path("cache").rglob("*")):
        os.truncate(entry, 50)
    assert [count_cache_hits(), count_cache_hits()] == [0, 2]


def _double_value(value):
    return value * 2


def test_two_processes_share_a_cold_cache(monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", "cache")

    def start_detect(name):
        return start_process("detect", "model.onnx", "good.png", "--out", name)

    for process in [start_detect("a.jsonl"), start_detect("b.jsonl")]:
        wait_for_exit(process)
    entries = {path: path.stat().st_ino for path in Path("cache").rglob("*")}
    wait_for_exit(start_detect("c.jsonl"))
    assert entries == {path: path.stat().st_ino for path in Path("cache").rglob("*")}
    for name in ("a.jsonl", "b.jsonl", "c.jsonl"):
        rows = json.loads(Path(name).read_text())["detections"]
        columns = ([row[key] for row in rows] for key in ("box", "score", "class_id"))
        reference.assert_same_detections(
            bw.Detections(*map(np.array, columns)), MODEL.compute_expected(IMAGE)
        )


def test_manifest_name_is_case_insensitive():
    directory = bw.split("model.onnx", "npu", target="hailo")
    assert_correct_detections((directory / "split.json").rename(directory / "split.JSON"))
    assert_correct_detections(directory)


def test_truncated_body_is_named_in_the_error(tmp_path):
    body = bw.split("model.onnx", tmp_path / "npu", target="hailo") / "body.onnx"
    body.write_bytes(body.read_bytes()[:-900])
    with pytest.raises(bw.Error, match=r"body\.onnx is not an ONNX model, or is cut short"):
        bw.load(body.parent)
