"""Times fused models on the CPU at 1080p, beside detector(frame) and Ultralytics' nms=True export.

    python benchmarks/fused.py MODELS IMAGE [--only openvino,onnxruntime]

MODELS is the directory that cpu.py takes.
"""

from __future__ import annotations

import functools
from pathlib import Path

from peers import FRAME_SIZE, MODEL_NAMES, Workspace, run_benchmarks
from timing import assert_same_detections, print_timings, time_interleaved

# isort: split
import cv2
import numpy as np
import onnxruntime
import openvino

import boxwright as bw
from boxwright.reporting.fused_usage import count_output_bytes


def create_runner(path: Path, runtime: str):
    """Run the file directly on `runtime`, without Boxwright."""
    if runtime == "onnxruntime":
        session = onnxruntime.InferenceSession(path)
        return lambda tensor: session.run(None, {session.get_inputs()[0].name: tensor})
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()
    return lambda tensor: request.infer(tensor, share_inputs=True).to_tuple()


def to_rows(outputs) -> np.ndarray:
    count, boxes, scores, class_ids = outputs[:4]
    return np.column_stack([boxes[0], scores[0], class_ids[0]])[: count.item()]


def run_nms_export(run, frame: np.ndarray) -> np.ndarray:
    from ultralytics.data.augment import LetterBox

    letterboxed = LetterBox((640, 640))(image=frame)
    planes = np.ascontiguousarray(letterboxed[..., ::-1].transpose(2, 0, 1))
    rows = run(planes[None] / np.float32(255))[0][0]
    rows = rows[rows[:, 4] > 0.25]
    scale, top = frame.shape[1] / 640, (640 - 640 * len(frame) / frame.shape[1]) / 2
    rows[:, :4] = ((rows[:, :4] - (0, top, 0, top)) * scale).clip(0, frame.shape[1::-1] * 2)
    return rows


def time_runtime(runtime: str, workspace: Workspace) -> None:
    cases = [(name, FRAME_SIZE) for name in MODEL_NAMES] + [(MODEL_NAMES[0], (1280, 720))]
    for name, size in cases:
        path, frame = workspace.find_model(name), cv2.resize(workspace.frame, size)
        detector, functions = bw.load(path, engine=runtime), {}
        for label, target in (("boxwright", runtime), ("static", f"{runtime}-gpu")):
            file = bw.fuse(
                path, workspace.temp_directory / f"{label}.onnx", frame_size=size, target=target
            )
            functions[label] = functools.partial(create_runner(file, runtime), frame[None])
            assert_same_detections(detector(frame), to_rows(functions[label]()), 0.02)
        peer = functools.partial(
            run_nms_export,
            create_runner(workspace.export_peer_model(name, (640, 640), True), runtime),
            frame,
        )
        assert_same_detections(bw.load(path, shape="model")(frame), peer())
        times = time_interleaved(
            {**functions, "detector": functools.partial(detector, frame), "Ultralytics": peer}
        )
        fused = times["boxwright"]
        print_timings(
            f"{name} at {size[1]}p on {runtime}",
            {key: times[key] for key in ("boxwright", "Ultralytics")},
        )
        print(
            f"  {fused / times['detector'] - 1:+.0%} on detector(frame); the static form adds "
            f"{(times['static'] - fused) * 1e3:.1f} ms; outputs take "
            f"{count_output_bytes(bw.describe(file)):,} bytes, "
            f"from {count_output_bytes(bw.describe(path)):,}"
        )


if __name__ == "__main__":
    run_benchmarks(
        {name: functools.partial(time_runtime, name) for name in ("openvino", "onnxruntime")},
        __doc__,
    )
