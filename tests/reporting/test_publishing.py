"""No output replaces a user's file, or results that the run did not reproduce."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc.model_config_pb2 import ModelConfig

import boxwright as bw
from boxwright import demo
from boxwright.cli.outputs import write_spec_file
from boxwright.cli.terminal import Progress
from boxwright.reporting.results import FrameResult, OutputNames
from tests.support.result_files import (
    ALL_FORMATS,
    DEMO_BOX_COUNT,
    DETECT_COMMAND,
    FILE_FORMATS,
    count_boxes,
    count_decoded_frames,
    limit_file_size,
    read_tree,
    run_command,
    run_detect,
)
from tests.support.videos import write_clip

IMAGE = np.asarray(Image.open(demo.IMAGE))
GROUND_TRUTH = "0 0.500000 0.500000 0.100000 0.100000\n"
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture(autouse=True)
def create_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for name in "abc":
        shutil.copy(demo.IMAGE, f"images/{name}.jpg")


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def list_labels():
    return sorted(path.name for path in Path("labels").rglob("*.txt"))


def assert_rejected(*arguments, command="detect", message="not Boxwright's"):
    expected = read_tree()
    with pytest.raises(bw.Error, match=message):
        run_command(command, *arguments)
    assert read_tree() == expected


def inject_memory_error(monkeypatch, frame_count):
    """Raise MemoryError in the job once it has handled `frame_count` frames."""

    def update_or_raise(_progress, _file_count, handled_frame_count):
        if handled_frame_count == frame_count:
            raise MemoryError

    monkeypatch.setattr(Progress, "update", update_or_raise)


@pytest.fixture
def loopback_address():
    """Yield the host:port of a socket that is bound, and accepts no connections."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("name", "content", "arguments"),
    [
        ("labels/b.txt", GROUND_TRUTH, ["images", "--out", "labels"]),
        ("labels/b.txt", "", ["images", "--out", "labels"]),
        ("labels/b.txt", GROUND_TRUTH, ["images/b.jpg", "--out", "labels/b.txt"]),
        ("labels/clip_000001.txt", GROUND_TRUTH, ["clip.mp4", "--out", "labels"]),
        (
            "labels/a.json",
            '{"images": [], "annotations": []}',
            ["images", "--out", "labels/a.json"],
        ),
        ("labels/a.jsonl", '{"image": "a.jpg"}\n', ["images", "--out", "labels/a.jsonl"]),
        ("labels/a.csv", "file,x,y\n", ["images", "--out", "labels/a.csv"]),
    ],
)
def test_ground_truth_is_replaced_only_with_overwrite(name, content, arguments):
    write_clip("clip.mp4", [IMAGE] * 2)
    Path("labels").mkdir()
    Path(name).write_text(content)
    assert_rejected(*arguments)
    assert run_detect(*arguments, "--overwrite") == 0 and Path(name).read_text() != content
    assert run_detect(*arguments, "--conf", 0.6) == 0


def test_another_tools_parquet_is_not_replaced():
    pq.write_table(pa.table({"file": ["a.jpg"]}), "out.parquet")
    assert_rejected("images", "--out", "out.parquet")


def test_corrected_labels_are_not_replaced():
    for name in ("labels", "out.json"):
        run_detect("images", "--out", name)
    Path("labels/b.txt").write_text(GROUND_TRUTH)
    Path("out.json").write_text(json.dumps(json.loads(Path("out.json").read_text())))
    for name in ("labels", "out.json"):
        assert_rejected("images", "--out", name)


@pytest.mark.parametrize("name", ALL_FORMATS)
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_an_incomplete_rerun_keeps_both_results(name, fault):
    arguments = ["images/a.jpg", "images/b.jpg", "images/c.jpg", "--out", name]
    run_detect(*arguments)
    Path("images/b.jpg").unlink() if fault == "missing" else Path("images/b.jpg").write_text("x")
    expected = read_tree()
    assert run_detect(*arguments) == 1
    assert expected.items() <= read_tree().items()
    (partial_path,) = Path().glob("*.partial*")
    assert count_boxes(partial_path) == 2 * DEMO_BOX_COUNT


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_source_that_always_fails_does_not_block_a_rerun(name):
    Path("images/b.jpg").write_text("x")
    run_detect("images", "absent.jpg", "--out", name)
    shutil.copy(demo.IMAGE, "images/d.jpg")
    assert run_detect("images", "absent.jpg", "--out", name) == 1
    assert count_boxes(name) == 3 * DEMO_BOX_COUNT and not list(Path().glob("*.partial*"))


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_an_exception_keeps_the_written_results(name, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        inject_memory_error(patch, 2)
        run_detect("images", "--out", name)
    assert count_boxes(name) == 2 * DEMO_BOX_COUNT
    # A rerun that fails earlier replaces neither the output nor the journal.
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        inject_memory_error(patch, 1)
        run_detect("images", "--out", name, "--conf", 0.9)
    assert count_boxes(name) == 2 * DEMO_BOX_COUNT
    assert run_detect("images", "--out", name, "--resume") == 0
    assert count_boxes(name) == 3 * DEMO_BOX_COUNT and not list(Path().rglob("*journal*"))


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_a_job_resumes_after_a_full_disk(name):
    write_clip("clip.mp4", [IMAGE] * 8)
    run_detect("images/a.jpg")  # Fills the cache.
    with limit_file_size(3000), pytest.raises(bw.Error, match="Cannot write"):
        run_detect("clip.mp4", "--out", name)
    assert run_detect("clip.mp4", "--out", name, "--resume") == 0
    assert count_boxes(name) == 8 * DEMO_BOX_COUNT


def test_every_frame_has_its_own_name():
    names = "clip.mp4 clip_000001.jpg clip.mp4_000000.png a.jpg A.png a.jpg.png s.tif s_000001.png"
    sources = [*map(Path, names.split()), Path("caf\u00e9.jpg"), Path("cafe\u0301.jpg")]
    output_names = OutputNames(sources)
    stems = [
        output_names.get_frame_stem(
            FrameResult(source, index, 0, (1, 1), None, source.suffix == ".mp4")
        )
        for source in sources
        for index in range(3)
    ]
    assert len({stem.lower().replace("e\u0301", "\u00e9") for stem in stems}) == len(stems)
    assert {"clip_000001", "s", "s_000001"} <= set(output_names.stems.values())


def test_separate_runs_share_a_directory_unless_names_collide():
    for name in "ab":
        run_detect(f"images/{name}.jpg", "--out", "labels")
    assert list_labels() == ["a.txt", "b.txt"]
    shutil.copy(demo.IMAGE, "a.png")
    assert_rejected("a.png", "--out", "labels", message="holds the labels of")


def test_a_rerun_leaves_no_stale_labels():
    write_clip("images/clip.mp4", [IMAGE] * 4)
    run_detect("images", "--out", "labels")
    Path("labels/classes.txt").write_text("a\n")
    Path("images/b.jpg").unlink()
    run_detect("images", "--out", "labels", "--every", 2)
    expected = ["a.txt", "c.txt", "classes.txt", "clip_000000.txt", "clip_000002.txt"]
    assert list_labels() == expected and Path("labels/.boxwright.stale/b.txt.bak").exists()
    run_detect("images/a.jpg", "--out", "labels", "--every", 2)
    assert list_labels() == expected
    run_detect("images/a.jpg", "--out", "labels", "--conf", 0.9)
    assert list_labels() == ["a.txt", "classes.txt"]


@pytest.mark.parametrize("suffix", "jpg png bmp webp tif mp4 mov mkv webm avi ts".split())
def test_draw_replaces_only_its_own_files(suffix):
    is_image = f".{suffix}" in Image.registered_extensions()
    source = "images/a.jpg" if is_image else write_clip("clip.mp4", [IMAGE] * 2)
    shutil.copy(source, name := f"drawn.{suffix}")
    assert_rejected(source, "--draw", name)
    assert run_detect(source, "--draw", name, "--overwrite") == 0
    assert run_detect(source, "--draw", name) == 0
    assert Image.open(name).convert("RGB") if is_image else count_decoded_frames(name) == 2


def test_a_rerun_leaves_no_stale_pages():
    for page_count in (3, 2):
        first_page, *other_pages = [Image.fromarray(IMAGE)] * page_count
        first_page.save("scan.tif", save_all=True, append_images=other_pages)
        run_detect("scan.tif", "--draw", "drawn")
    assert list_names("drawn") == ["scan.tif", "scan_000001.tif"]


def test_an_interrupted_drawing_does_not_replace_a_longer_one(monkeypatch):
    run_detect(write_clip("clip.mp4", [IMAGE] * 4), "--draw", "drawn.mp4")
    inject_memory_error(monkeypatch, 2)
    with pytest.raises(MemoryError):
        run_detect("clip.mp4", "--draw", "drawn.mp4")
    assert [*map(count_decoded_frames, ("drawn.mp4", "drawn.partial.mp4"))] == [4, 2]


def test_drawn_video_keeps_an_odd_last_row_and_column():
    image = np.zeros((33, 49, 3), np.uint8)
    image[-1], image[:, -1] = 255, 255
    run_detect(write_clip("clip.mkv", [image], "yuv444p"), "--conf", 0.999, "--draw", "drawn.mp4")
    with av.open("drawn.mp4") as container:
        drawn = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert np.abs(drawn[:33, :49].astype(int) - image).max() < 60


@requires_posix
@pytest.mark.parametrize(
    ("option", "name"),
    [*(("--out", name) for name in [*FILE_FORMATS, "out.txt"]), ("--draw", "drawn.png")],
)
def test_a_rerun_keeps_the_mode_and_a_symbolic_link(option, name):
    Path(name).symlink_to(target := Path("images", name))
    run_detect("images/a.jpg", option, name)
    target.chmod(0o600)
    content = target.read_bytes()
    run_detect("images/a.jpg", option, name, "--max-det", 1)
    assert Path(name).is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert target.read_bytes() != content


@requires_posix
def test_a_named_pipe_is_written_to():
    os.mkfifo("out.jsonl")
    with os.fdopen(os.open("out.jsonl", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        run_detect("images", "--out", "out.jsonl")
        assert len(pipe.readlines()) == 3 and Path("out.jsonl").is_fifo()


@requires_posix
@pytest.mark.parametrize("redirection", ["", ">&- 2>&-"])
def test_closed_standard_streams_lose_no_results(redirection):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *DETECT_COMMAND]
    process = subprocess.run(
        [*command, "images", "--out", "out.json"],
        stdout=write_end,
        stderr=write_end,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    )
    os.close(write_end)
    assert process.returncode == 0 and count_boxes("out.json") == 3 * DEMO_BOX_COUNT


@pytest.mark.parametrize(
    "command_line",
    [
        "detect images --draw",
        "detect images --out",
        "profile images --timeline",
        "doctor images -o",
        "eval images --plot",
        "fuse -o",
        "fuse --triton",
        "quantize images -o",
        "split --target hailo -o",
    ],
)
def test_an_output_url_is_rejected_without_being_printed(command_line, loopback_address):
    with pytest.raises(bw.Error, match="is a URL") as error:
        run_command(*command_line.split(), f"rtsp://admin:top.secret@{loopback_address}")
    assert "secret" not in str(error.value) and list_names(".") == ["images"]


def test_an_output_url_is_rejected_in_python(loopback_address):
    url = f"s3://admin:top.secret@{loopback_address}"
    for write in (
        lambda: bw.describe(demo.MODEL).save(url),
        lambda: bw.fuse(demo.MODEL, url),
        lambda: bw.fuse(demo.MODEL, triton=url),
        lambda: bw.split(demo.MODEL, url, target="rknn"),
    ):
        with pytest.raises(bw.Error, match=r"is a URL \(s3://\.\.\.\)"):
            write()
    assert list_names(".") == ["images"]


@pytest.mark.parametrize("command_line", ["doctor -o", "profile --out", "profile --timeline"])
def test_a_report_does_not_replace_other_json(command_line):
    Path("truth.json").write_text('{"images": [], "annotations": []}')
    command, option = command_line.split()
    assert_rejected("images", option, "truth.json", command=command)


def test_an_edited_spec_is_backed_up():
    spec, path = bw.describe(demo.MODEL), Path("spec.json")
    for _ in range(2):
        write_spec_file(path, spec)
    path.write_text(edited_text := path.read_text().replace("scratch", "scuff"))
    write_spec_file(path, spec)
    assert [backup.read_text() for backup in Path().glob("*.bak")] == [edited_text]


@pytest.mark.parametrize("has_merge_base", [True, False])
def test_fusing_again_merges_edits_to_the_triton_config(has_merge_base):
    def fuse_and_parse(**options):
        bw.fuse(demo.MODEL, triton="models", **options)
        return text_format.Parse(path.read_text(), ModelConfig())

    path = Path("models/marks/config.pbtxt")
    fuse_and_parse(frame_size=(96, 64))
    text = path.read_text() if has_merge_base else path.read_text().partition("\n")[2]
    if has_merge_base:
        text = text.replace("batching { }", "batching {\n  max_queue_delay_microseconds: 50\n}")
    path.write_text(f"{text}# Tuned.\ninstance_group [\n  {{ count: 4 }}\n]\n")
    config = fuse_and_parse(frame_size=(128, 96), labels=list("abcdefghi"))
    assert [port.dims for port in config.input] == [[96, 128, 3]]
    assert json.loads(config.parameters["labels"].string_value) == list("abcdefghi")
    assert [group.count for group in config.instance_group] == [4]
    assert config.dynamic_batching.max_queue_delay_microseconds == 50 * has_merge_base
    assert "# Tuned." in path.read_text()
    path.write_text(path.read_text().replace("max_batch_size: 8", "max_batch_size: 32"))
    assert_rejected("--triton", "models", "--batch", 2, command="fuse", message="max_batch_size")


def test_splitting_again_keeps_edits_and_removes_a_stale_script():
    script = bw.split(demo.MODEL, "npu", target="rknn") / "compile_rknn.py"
    script.write_text(edited_text := script.read_text().replace("rk3588", "rk3566"))
    bw.split(demo.MODEL, "npu", target="rknn")
    assert script.read_text() == edited_text and not list(Path("npu").glob("*.bak"))
    bw.split(demo.MODEL, "npu", unsupported="Concat")
    assert [backup.read_text() for backup in Path("npu").glob("*.bak")] == [edited_text]
    assert not script.exists()
