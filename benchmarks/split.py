"""Times the host's work after an NPU, on one thread: from uint8 channels-last maps to boxes.

    python benchmarks/split.py MODELS IMAGE

The peer dequantises, transposes and runs tail.onnx in ONNX Runtime, then NMS in OpenCV where the
model needs it. MODELS is the directory that cpu.py takes.
"""

from __future__ import annotations

import functools

from peers import FRAME_SIZE, Workspace, run_benchmarks
from timing import assert_same_detections, print_timings, time_interleaved

# isort: split
import cv2
import numpy as np
import onnxruntime

import boxwright as bw


def postprocess_with_tail(tail, outputs, quantization, conf: float) -> np.ndarray:
    feeds = {}
    for name, values in outputs.items():
        scale, zero_point = np.float32(quantization[name])
        feeds[name] = (
            values.transpose(2, 0, 1)[None].astype(np.float32, order="C") - zero_point
        ) * scale
    rows = tail.run(None, feeds)[0][0]
    if rows.shape[1] == 6:
        rows = rows[rows[:, 4] > conf]
    else:
        scores = rows[4:].max(0)
        rows, scores = rows[:, scores > conf].T, scores[scores > conf]
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
        classes = rows[:, 4:].argmax(1)
        keep = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, conf, 0.45)[:300]
        rows = np.column_stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:], scores, classes])[keep]
    rows[:, :4] = ((rows[:, :4] - (0, 140, 0, 140)) * 3).clip(0, FRAME_SIZE * 2)
    return rows


def time_host(workspace: Workspace) -> None:
    cv2.setNumThreads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name in ("yolo26n", "yolov8n"):
        directory = bw.split(
            workspace.find_model(name), workspace.temp_directory / name, target="hailo"
        )
        body, tail = (
            onnxruntime.InferenceSession(directory / f"{stem}.onnx", options)
            for stem in ("body", "tail")
        )
        maps = body.run(None, {"images": bw.Decoder(directory).prepare(workspace.frame)})
        outputs, quantization = {}, {}
        for port, values in zip(body.get_outputs(), maps, strict=True):
            scale = float(np.ptp(values)) / 255
            quantization[port.name] = (scale, round(-float(values.min()) / scale))
            quantized = (values[0] / scale + quantization[port.name][1]).round().clip(0, 255)
            outputs[port.name] = quantized.transpose(1, 2, 0).astype(np.uint8, order="C")
        for conf in (0.25, 0.001):
            decoder = bw.Decoder(directory, layout="nhwc", quantization=quantization, conf=conf)
            decode = functools.partial(decoder, outputs, FRAME_SIZE)
            peer = functools.partial(postprocess_with_tail, tail, outputs, quantization, conf)
            assert_same_detections(decode(), peer(), 1e-3, conf)
            print_timings(
                f"{name} at {conf}",
                time_interleaved({"boxwright": decode, "NumPy + ONNX Runtime": peer}, 30, 10),
            )


if __name__ == "__main__":
    run_benchmarks({"host": time_host}, __doc__)
