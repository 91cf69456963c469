"""Runs each documented command and Python block that needs no special hardware.

The demo model and its image are saved under each file name that the documentation uses.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import pytest
from PIL import Image

import boxwright as bw
from boxwright import demo
from tests.support import cascades
from tests.support.command_checks import CLIP_FRAME_COUNT, assert_command_output
from tests.support.commands import COMMAND, PLATE
from tests.support.datasets import write_datasets
from tests.support.models import run_onnx_model
from tests.support.videos import write_clip

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# `fuse --target tensorrt` to ONNX, and `inspect --device`, work without the device.
COMMAND_NEEDS_HARDWARE = re.compile(
    r"camera|://|--ray (?!local)|cuda|\.engine\b|(?<!--target )tensorrt"
    r"|^(?!inspect ).*--device[ =](?!cpu)"
)
PROGRAM_NEEDS_HARDWARE = re.compile(
    r'camera|://|cuda|tensorrt|\.engine"|gpu_frame|"gpu"|"GPU"|Frame\.shared|my_(chip|npu)'
)


def read_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    return [re.sub(r"\\\n\s*", "", block) for block in blocks]


def list_commands(page):
    lines = [line for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    matches = (re.search(r"(?:^|&&)\s*boxwright ((?!.*MODEL).*)", line) for line in lines)
    return [match[1] for match in matches if match and not COMMAND_NEEDS_HARDWARE.search(match[1])]


def list_programs(page):
    blocks = read_code_blocks(page, "python")
    return [block for block in blocks if not PROGRAM_NEEDS_HARDWARE.search(block)]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("docs")):
        for name in ("model", "other", "yolo26m"):
            shutil.copy(demo.MODEL, f"{name}.onnx")
        for name in ("model", "yolox"):
            openvino.save_model(openvino.Core().read_model(demo.MODEL), f"{name}.xml", False)
        shutil.copytree(write_datasets(directory / "dataset") / "images", "photos")
        shutil.copytree("photos", "archive/photos")
        for name in ("photo", "a", "b"):
            Image.fromarray(PLATE).save(f"{name}.jpg")
        write_clip("clip.mp4", [PLATE] * CLIP_FRAME_COUNT)
        Path("names.txt").write_text("\n".join(bw.describe(demo.MODEL).labels))
        Path("haarcascade_frontalface_default.xml").write_text(cascades.generate_cascade_xml())
    return directory


@pytest.fixture
def working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True))


def write_npu_dump():
    pixels = bw.Decoder("out").pixels("photo.jpg").transpose(0, 3, 1, 2).astype("f4")
    outputs = run_onnx_model("out/body.onnx", pixels / bw.describe("out").input.divisor)
    np.savez("dump.npz", *(output[0].transpose(1, 2, 0) for output in outputs))
    Path("scales.json").write_text("{}")


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page", [*filter(list_commands, PAGES)], ids=lambda page: page.name)
def test_commands_produce_the_documented_output(page):
    for line in list_commands(page):
        arguments = shlex.split(line, comments=True)
        if "--dump" in arguments:
            write_npu_dump()
        process = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
        assert_command_output(arguments, process)


@pytest.mark.parametrize(
    ("line", "needs_hardware"),
    [
        ("detect model.onnx clip.mp4 --device tensorrt --precision float16", True),
        ("detect fused.engine clip.mp4", True),
        ("fuse model.onnx -o fused.engine --target tensorrt", True),
        ("selftest --device gpu", True),
        ("fuse model.onnx -o fused.onnx --target tensorrt", False),
        ("detect model.onnx clip.mp4 --engine onnxruntime --device cpu", False),
        ("inspect fused.xml --device gpu", False),
        ("selftest", False),
    ],
)
def test_gpu_commands_are_skipped(line, needs_hardware):
    assert bool(COMMAND_NEEDS_HARDWARE.search(line)) == needs_hardware


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page", [*filter(list_programs, PAGES)], ids=lambda page: page.name)
def test_programs_run(page):
    plane = np.zeros((540, 960), np.uint8)
    scope = {
        "bw": bw,
        "numpy": np,
        "session": onnxruntime.InferenceSession("model.onnx"),
        "frame": Image.fromarray(PLATE).resize((1920, 1080)),
        "outputs": {"map": plane},
        "rgba": np.zeros((540, 960, 4), np.uint8),
        "nv12": np.zeros((810, 960), np.uint8),
        "y": plane,
        "u": plane[::2, ::2],
        "v": plane[::2, ::2],
        "buffer": bytes(2048 * 1632),
    }
    for program in list_programs(page):
        exec(program.replace('"person"', '"crack"').replace('"car"', '"dent"'), scope)
        assert all(len(scope[name]) for name in ("found", "detections") if name in scope), program


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
