"""Times each feature, through the API and the CLI, on inputs that nothing was tuned to.

    python benchmarks/everything.py MODELS IMAGE [--only frames,files,classes,...]

MODELS is the model directory of the corpus. Each line compares Boxwright with a peer, or with a
lower bound, for which a ratio under 1 is expected. A "10x" line is the cost of ten times the input.
The last benchmarks run the other scripts here. Of those, classic needs OpenCV 4, and archives Ray.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from peers import FRAME_SIZE, MODEL_NAMES, PEER_OPTIONS, Workspace, load_peer_model, run_benchmarks
from timing import (
    assert_same_detections,
    format_duration,
    print_timings,
    run_process,
    time_interleaved,
)

# isort: split
import cv2
import numpy as np
import onnx

import boxwright as bw
from boxwright import demo

SIZES = {"thumbnail": (96, 128), "portrait": (1080, 1920), "8K": (7680, 4320)}
SCRIPTS = ("cpu", "fused", "split", "tasks", "streams", "accuracy", "classic", "archives")
# Constants in the tails of YOLOv8 exports.
_CLASS_DEPENDENT_SHAPES = ([64, 80], [1, 144, -1], [1, 80, -1])


def format_cli_program(*arguments: object) -> str:
    return (
        "import sys\nfrom boxwright.cli.main import main\n"
        f"sys.argv[1:] = {[*map(str, arguments)]}\n"
        "try: main()\nexcept SystemExit as end: assert not end.code"
    )


def format_peer_program(model: Path, source: Path, **options: object) -> str:
    options = {**PEER_OPTIONS, "stream": True, "project": str(source.parent / "runs"), **options}
    model_code = f"ultralytics.YOLO({str(model)!r}, 'detect')"
    return f"import ultralytics\nfor _ in {model_code}({str(source)!r}, **{options}): pass"


def time_processes(
    title: str, programs: Mapping[str, str], rounds: int = 2, is_cold: bool = False
) -> tuple[float, float]:
    """Return Boxwright's seconds and megabytes. `is_cold` clears cached models, not kernels."""
    runs = []
    for _ in range(rounds + (not is_cold)):
        if is_cold:
            shutil.rmtree(Path(os.environ["BOXWRIGHT_CACHE"], "models"), ignore_errors=True)
        runs.append({name: run_process(code) for name, code in programs.items()})
    times = {name: statistics.median(run[name][0] for run in runs[-rounds:]) for name in programs}
    memory = " against ".join(f"{runs[-1][name][1]:.0f}" for name in programs)
    print_timings(f"{title} ({memory} MB)", times)
    return times["boxwright"], runs[-1]["boxwright"][1]


def print_growth(title: str, small: tuple[float, ...], large: tuple[float, ...]) -> None:
    growth = zip(np.divide(large, small), ("time", "memory"), strict=False)
    print(f"10x {title}:", ", ".join(f"{ratio:.1f}x the {metric}" for ratio, metric in growth))


def time_frame(workspace: Workspace, title: str, path: Path, frame: np.ndarray, conf: float = 0.25):
    """Compare the API with Ultralytics on OpenVINO, and the CLI with it on ONNX Runtime."""
    peer = load_peer_model(workspace.create_peer_files(path)["OpenVINO"], frame, True)
    options = {"conf": conf}
    run_peer = functools.partial(peer, frame, **PEER_OPTIONS | options)
    expected = run_peer()[0].boxes.data.numpy()
    detections = bw.load(path, shape="model", conf=conf)(frame)
    assert_same_detections(detections, expected, 0.05, max(conf, 0.25), max(frame.shape) / 100 + 2)
    run_detector = functools.partial(bw.load(path, conf=conf), frame)
    print_timings(
        f"{title}, API",
        time_interleaved({"boxwright": run_detector, "Ultralytics": run_peer}, 5, 3),
    )
    cv2.imwrite(file := workspace.temp_directory / "frame.jpg", frame)
    programs = {
        "boxwright": format_cli_program(
            "detect", path, file, "--conf", conf, "--out", f"{file}.jsonl"
        ),
        "Ultralytics": format_peer_program(path, file, **options),
    }
    return time_processes(f"{title}, CLI", programs)


def time_frames(workspace: Workspace) -> None:
    path = workspace.find_model(MODEL_NAMES[0])
    costs = {
        title: time_frame(workspace, title, path, cv2.resize(workspace.frame, size))
        for title, size in {**SIZES, "a tenth of 8K": (2430, 1366)}.items()
    }
    print_growth("pixels", costs["a tenth of 8K"], costs["8K"])


def time_crowd(workspace: Workspace) -> None:
    crowd = cv2.resize(
        np.tile(workspace.frame, (5, 8, 1)), FRAME_SIZE, interpolation=cv2.INTER_AREA
    )
    time_frame(workspace, "A crowd at 0.001", workspace.find_model(MODEL_NAMES[0]), crowd, 0.001)


def time_files(workspace: Workspace) -> None:
    """Uses the small demo model, so that the overhead around the network dominates."""
    plate, costs = cv2.imread(str(demo.IMAGE)), []
    for count in (1_000, 10_000):
        (directory := workspace.temp_directory / f"files_{count}").mkdir()
        for index in range(count):
            size = (160 + index % 97, 90 + index % 61)
            cv2.imwrite(directory / f"{index}.jpg", cv2.resize(plate, size))
        lower_bound = (
            "import cv2, glob, numpy, openvino\n"
            f"run = openvino.compile_model({str(demo.MODEL)!r}, 'CPU', "
            "{'INFERENCE_PRECISION_HINT': 'f32'})\n"
            "tensor = numpy.zeros(run.input().shape, 'f4')\n"
            f"for file in glob.glob('{directory}/*'): cv2.imread(file), run(tensor)"
        )
        programs = {
            "boxwright": format_cli_program(
                "detect", demo.MODEL, directory, "--out", f"{directory}.csv"
            ),
            "reading and the bare network": lower_bound,
        }
        costs.append(time_processes(f"{count:,} files, CLI", programs, 1, is_cold=count > 1_000))
    print_growth("files", *costs)


def create_model_with_classes(workspace: Workspace, count: int) -> Path:
    """Extend YOLOv8n to `count` classes. The added ones never have the top score."""
    from boxwright.formats.registry import load_graph
    from boxwright.graph.structure import find_head_maps

    source = workspace.find_model(MODEL_NAMES[0])
    model, head_maps = onnx.load(source), find_head_maps(load_graph(source))
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    head_nodes = [node for node in model.graph.node if node.output[0] in head_maps]
    for name in (
        name for node in head_nodes for name in node.input[1:] if initializers[name].dims[0] == 80
    ):
        values = onnx.numpy_helper.to_array(initializers[name])
        extra_values = np.resize(values, (count - 80, *values.shape[1:])) - 3 * (values.ndim == 1)
        initializers[name].CopyFrom(
            onnx.numpy_helper.from_array(np.concatenate([values, extra_values]), name)
        )
    constants = [
        attribute.t
        for node in model.graph.node
        if node.op_type == "Constant"
        for attribute in node.attribute
    ]
    for tensor in (
        candidate
        for candidate in (*initializers.values(), *constants)
        if candidate.data_type == onnx.TensorProto.INT64
    ):
        if (sizes := onnx.numpy_helper.to_array(tensor).tolist()) in _CLASS_DEPENDENT_SHAPES:
            sizes[1] += count - 80
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(sizes), tensor.name))
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = count + 4
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    names = str({index: f"kind {index}" for index in range(count)})
    onnx.helper.set_model_props(model, metadata | {"names": names})
    onnx.save(model, path := workspace.temp_directory / f"classes_{count}.onnx")
    return path


def time_classes(workspace: Workspace) -> None:
    costs = [
        time_frame(
            workspace,
            f"{count:,} classes",
            create_model_with_classes(workspace, count),
            workspace.frame,
        )
        for count in (120, 1_200)
    ]
    print_growth("classes", *costs)


def time_exports(workspace: Workspace) -> None:
    """With a cold cache. The lower bound loads, saves, compiles and runs the model once."""
    from ultralytics import YOLO

    with contextlib.chdir(workspace.temp_directory):
        large = Path(YOLO("yolov8x.yaml").export(format="onnx")).resolve()
    cv2.imwrite(image_path := workspace.temp_directory / "frame.jpg", workspace.frame)
    for path in (workspace.find_model(MODEL_NAMES[0]), large):
        lower_bound = (
            f"import numpy, onnx, openvino\n"
            f"onnx.save(onnx.load({str(path)!r}), '{image_path}.onnx')\n"
            f"run = openvino.compile_model('{image_path}.onnx', 'CPU', "
            "{'INFERENCE_PRECISION_HINT': 'f32'})\nrun(numpy.zeros((1, 3, 640, 640), 'f4'))"
        )
        for name, *arguments in (
            ["inspect"],
            ["detect", image_path],
            ["fuse", "-o", workspace.temp_directory / "fused.onnx", "--frame-size", "1920x1080"],
            ["split", "-o", workspace.temp_directory / "split", "--target", "hailo"],
        ):
            title = f"{name}, {path.stat().st_size / 1e6:.0f} MB, CLI"
            programs = {
                "boxwright": format_cli_program(name, path, *arguments),
                "lower bound": lower_bound,
            }
            time_processes(title, programs, 3, is_cold=True)


def time_drawing(workspace: Workspace) -> None:
    path = workspace.find_model(MODEL_NAMES[0])
    peer = load_peer_model(path, workspace.frame, True)
    for title, size, conf in (
        ("1080p", FRAME_SIZE, 0.25),
        ("300 boxes", FRAME_SIZE, 0.001),
        ("8K", SIZES["8K"], 0.25),
    ):
        frame = cv2.resize(workspace.frame, size)
        detections = bw.load(path, shape="model", conf=conf)(frame)
        peer_result = peer(frame, **PEER_OPTIONS | {"conf": conf})[0]
        assert abs(len(detections) - len(peer_result)) <= len(detections) // 20
        functions = {
            "boxwright": functools.partial(bw.draw, frame, detections),
            "Ultralytics": peer_result.plot,
        }
        print_timings(
            f"Drawing, {title} ({len(detections)} boxes), API", time_interleaved(functions, 5, 2)
        )
    video = workspace.temp_directory / "pan.mp4"
    writer = cv2.VideoWriter(video, cv2.VideoWriter.fourcc(*"mp4v"), 30, FRAME_SIZE)
    for index in range(100):
        writer.write(np.roll(workspace.frame, 4 * index, 1))
    writer.release()
    programs = {
        "boxwright": format_cli_program(
            "detect", path, video, "--draw", workspace.temp_directory / "seen.mp4"
        ),
        "Ultralytics": format_peer_program(
            workspace.create_peer_files(path)["OpenVINO"], video, save=True
        ),
    }
    time_processes("Drawing and encoding 100 frames, CLI", programs, 1)


def time_checks(workspace: Workspace) -> None:
    """Each time is also printed as a multiple of one detector call."""
    path = workspace.find_model(MODEL_NAMES[0])
    dataset = workspace.model_directory.parent / "coco64"
    detect = functools.partial(bw.load(path), next(dataset.glob("images/*")))
    seconds_per_detection = time_interleaved({"detect": detect})["detect"]
    for name, *arguments in (
        ["eval", dataset],
        ["doctor", dataset],
        ["quantize", dataset, "-o", workspace.temp_directory / "int8.onnx"],
        ["profile", dataset / "images"],
    ):
        seconds, memory = run_process(format_cli_program(name, path, *arguments))
        print(
            f"{name}, CLI ({memory:.0f} MB): {format_duration(seconds)}, "
            f"{seconds / seconds_per_detection:.0f} detections"
        )


def run_script(name: str, workspace: Workspace) -> None:
    corpus = workspace.model_directory.parent
    video = max(corpus.glob("*/*.mp4"), key=lambda path: path.stat().st_size)
    arguments = {
        "streams": [workspace.model_directory, video],
        "accuracy": [workspace.model_directory, video, "--only", "val,int8"],
        "classic": [corpus],
        "archives": [workspace.find_model(MODEL_NAMES[0])],
    }.get(name, [workspace.model_directory, workspace.source])
    if name == "archives":
        arguments += [
            shutil.copyfile(video, workspace.temp_directory / f"{n}_{video.name}") for n in range(5)
        ]
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments], check=True)


if __name__ == "__main__":
    benchmarks = (
        time_frames,
        time_crowd,
        time_files,
        time_classes,
        time_exports,
        time_drawing,
        time_checks,
    )
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BOXWRIGHT_CACHE"] = cache
        run_process(format_cli_program("demo"))
        by_name = {benchmark.__name__.removeprefix("time_"): benchmark for benchmark in benchmarks}
        run_benchmarks(
            by_name | {name: functools.partial(run_script, name) for name in SCRIPTS}, __doc__
        )
