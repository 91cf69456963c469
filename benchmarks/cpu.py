"""Times the CPU path beside Ultralytics and the NMS libraries, on 1080p frames.

    python benchmarks/cpu.py MODELS IMAGE [--only detector,letterbox,finish,nms,start]

MODELS is a directory of 640x640 ONNX exports whose names start with yolov8n, yolo11n, yolo26n and
yolox_nano. Needs ultralytics, onnxruntime, lsnms and powerboxes.
"""

from __future__ import annotations

import compileall
import functools
import os
import statistics
import sys
from pathlib import Path

from peers import (
    FRAME_SIZE,
    MODEL_NAMES,
    PEER_OPTIONS,
    RECTANGULAR_SIZE,
    Workspace,
    create_peer_call,
    run_benchmarks,
)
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
import openvino

import boxwright as bw


def time_detector(workspace: Workspace) -> None:
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for name in MODEL_NAMES:
        path, frame = workspace.find_model(name), workspace.frame
        for title, export, shape in (
            ("640x640", path, "model"),
            ("384x640", workspace.export_peer_model(name, RECTANGULAR_SIZE), "frame"),
        ):
            files = workspace.create_peer_files(export)
            functions = {
                label: create_peer_call(file, frame, True) for label, file in files.items()
            }
            for peer in functions.values():
                assert_same_detections(bw.load(path, shape=shape)(frame), peer())
            functions["boxwright"] = functools.partial(bw.load(path), frame)
            if has_bf16:
                functions["bf16"] = create_peer_call(files["OpenVINO"], frame, False)
                functions["native"] = functools.partial(bw.load(path, precision="native"), frame)
            times = time_interleaved(functions)
            native, bf16 = times.pop("native", 0), times.pop("bf16", 0)
            print_timings(f"{name}, against its export at {title}, float32", times)
            if has_bf16:
                print_timings("  both in bfloat16", {"boxwright": native, "OpenVINO": bf16})
                print_timings(
                    "  float32 against bfloat16",
                    {"boxwright": times["boxwright"], "OpenVINO": bf16},
                )


def time_letterbox(workspace: Workspace) -> None:
    from ultralytics import YOLO

    model = YOLO(workspace.find_model("yolov8n"), task="detect")
    model(workspace.frame, **PEER_OPTIONS)
    decoder = bw.Decoder(workspace.find_model("yolov8n"))
    out = np.empty((1, 3, 640, 640), np.float32)
    for size in (FRAME_SIZE, (1280, 720), (1000, 750), (3840, 2160), (320, 240)):
        frame = cv2.resize(workspace.frame, size)
        functions = {
            "boxwright": functools.partial(decoder.prepare, frame, out),
            "Ultralytics": functools.partial(model.predictor.preprocess, [frame]),
        }
        assert (
            np.abs(functions["boxwright"]() - functions["Ultralytics"]().numpy()).max() < 1.01 / 255
        )
        print_timings(
            f"letterbox {size[0]}x{size[1]} to 640x640", time_interleaved(functions, 30, 10)
        )


def postprocess_yolox(
    rows: np.ndarray, grid: np.ndarray, strides: np.ndarray, conf: float
) -> np.ndarray:
    scores = rows[:, 4:5] * rows[:, 5:]
    classes = scores.argmax(1)
    scores = scores[np.arange(len(rows)), classes]
    cells = np.flatnonzero(scores > conf)
    sizes = np.exp(rows[cells, 2:4]) * strides[cells]
    boxes = np.hstack([(rows[cells, :2] + grid[cells]) * strides[cells] - sizes / 2, sizes])
    keep = cv2.dnn.NMSBoxesBatched(boxes, scores[cells], classes[cells], conf, 0.45)[:300]
    boxes[:, 2:] += boxes[:, :2]
    boxes = (boxes * (FRAME_SIZE[0] / 416)).clip(0, FRAME_SIZE * 2)
    return np.column_stack([boxes, scores[cells], classes[cells]])[keep]


def time_finish(workspace: Workspace) -> None:
    import onnxruntime
    import torch
    import torchvision  # noqa: F401 - Ultralytics uses its faster NMS only once it is imported.
    from ultralytics.utils import nms, ops

    def postprocess_ultralytics(output, conf):
        # Ultralytics overwrites the boxes in its input, so restore them for the next call.
        boxes = output[:, :4].clone()
        (rows,) = nms.non_max_suppression(output, conf, 0.45)
        output[:, :4] = boxes
        rows[:, :4] = ops.scale_boxes((640, 640), rows[:, :4], FRAME_SIZE[::-1])
        return rows.numpy()

    cells = np.array(
        [(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)], "f4"
    )
    for name in ("yolov8n", "yolo11n", "yolox_nano"):
        path = workspace.find_model(name)
        tensor = bw.Decoder(path).prepare(workspace.frame)
        (output,) = onnxruntime.InferenceSession(path).run(None, {"images": tensor})
        for conf in (0.25, 0.001):
            label = "Ultralytics"
            peer = functools.partial(postprocess_ultralytics, torch.tensor(output), conf)
            if name == "yolox_nano":
                label = "NumPy + OpenCV"
                peer = functools.partial(
                    postprocess_yolox, output[0], cells[:, :2], cells[:, 2:], conf
                )
            decode = functools.partial(bw.Decoder(path, conf=conf), output, FRAME_SIZE)
            assert_same_detections(decode(), peer(), 1e-4, conf)
            print_timings(
                f"{name} decode + NMS at {conf}",
                time_interleaved({"boxwright": decode, label: peer}, 30, 20),
            )


def time_nms(_: Workspace) -> None:
    import lsnms
    import powerboxes
    import torch
    import torchvision

    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.nms import run_nms

    rng, partial = np.random.default_rng(0), functools.partial
    for distribution in ("clustered", "scattered"):
        for count in (100, 1000, 5000, 30000):
            object_count = count // 20 if distribution == "clustered" else count
            side = 1920 if distribution == "clustered" else 60 * count**0.5
            shapes = np.hstack(
                [rng.uniform(50, side, (object_count, 2)), rng.uniform(20, 120, (object_count, 2))]
            )
            xywh = np.resize(shapes, (count, 4))
            xywh = (xywh + rng.normal(0, 0.05, (count, 4)) * xywh[:, [2, 3, 2, 3]]).round(1)
            boxes = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).astype(np.float32)
            scores = ((rng.permutation(count) + 1) / (count + 1)).astype(np.float32)
            boxes_float64, scores_float64 = boxes.astype(float), scores.astype(float)
            functions = {
                "boxwright": partial(run_nms, boxes, scores, 0.45),
                "OpenCV": partial(cv2.dnn.NMSBoxes, xywh, scores, 0, 0.45),
                "torchvision": partial(
                    torchvision.ops.nms, torch.tensor(boxes), torch.tensor(scores), 0.45
                ),
                "lsnms": partial(lsnms.nms, boxes_float64, scores_float64, 0.45),
                "powerboxes": partial(powerboxes.nms, boxes, scores_float64, 0.45, 0),
                "powerboxes R-tree": partial(powerboxes.rtree_nms, boxes, scores_float64, 0.45, 0),
            }
            keep = [set(np.asarray(function()).tolist()) for function in functions.values()]
            # An IoU close to 0.45 may round differently.
            assert all(len(indices ^ keep[0]) <= count // 1000 for indices in keep)
            print_timings(
                f"NMS, {count} {distribution}",
                time_interleaved(functions, 3 if count > 5000 else 15, 1 if count > 5000 else 5),
            )


def time_start(workspace: Workspace) -> None:
    compileall.compile_dir(Path(bw.__file__).parent, quiet=1)  # As pip did for the peer.
    image_path = str(workspace.temp_directory / "frame.jpg")
    cv2.imwrite(image_path, workspace.frame)
    for name in MODEL_NAMES:
        path = workspace.find_model(name)
        programs = {"boxwright": f"import boxwright; boxwright.load({str(path)!r})({image_path!r})"}
        for label, file in workspace.create_peer_files(path).items():
            programs[label] = (
                f"import ultralytics; ultralytics.YOLO({str(file)!r}, 'detect')({image_path!r})"
            )
        environment = {
            **os.environ,
            "BOXWRIGHT_CACHE": str(workspace.temp_directory / f"cache_{name}"),
        }
        cold_seconds, _ = run_process(programs["boxwright"], environment)
        print(f"{name}, cold start: {format_duration(cold_seconds)}")
        runs = [
            {label: run_process(code, environment) for label, code in programs.items()}
            for _ in range(5)
        ]
        print_timings(
            f"{name}, start to first result",
            {label: statistics.median(run[label][0] for run in runs) for label in programs},
        )
        print(
            "  peak memory:",
            ", ".join(f"{label} {runs[-1][label][1]:.0f} MB" for label in programs),
        )


if __name__ == "__main__":
    benchmarks = (time_detector, time_letterbox, time_finish, time_nms, time_start)
    run_benchmarks(
        {benchmark.__name__.removeprefix("time_"): benchmark for benchmark in benchmarks}, __doc__
    )
