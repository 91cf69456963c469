"""Compares Boxwright on TFLite models with plain LiteRT, OpenCV's resize and NumPy decoding.

It reports CPU time, which other processes do not inflate. Run it on one core:

taskset -c 0 python benchmarks/litert.py CORPUS
"""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from timing import format_duration

import boxwright as bw
from boxwright.runtime.cpu import get_core_count

MODELS = ("ssd_mobilenet_v1_quant", "yolov5n_int8", "yolov8n_int8")
CONF, IOU, ROUND_COUNT = 0.25, 0.45, 21


def decode_yolo(output: np.ndarray, size: int) -> np.ndarray:
    has_objectness = output.shape[0] > output.shape[1]
    rows = output[output[:, 4] > CONF] if has_objectness else output.T
    class_scores = rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:]
    scores, boxes = class_scores.max(1), rows[:, :4] * size
    boxes[:, :2] -= boxes[:, 2:] / 2
    is_kept = scores > CONF
    boxes, scores, class_ids = boxes[is_kept], scores[is_kept], class_scores[is_kept].argmax(1)
    return boxes[list(cv2.dnn.NMSBoxesBatched(boxes, scores, class_ids, CONF, IOU))]


def create_baseline(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    interpreter = Interpreter(str(path), num_threads=get_core_count())
    interpreter.allocate_tensors()
    (port,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
    size, is_yolo = int(port["shape"][1]), len(outputs) == 1

    def detect(image: np.ndarray) -> np.ndarray:
        if is_yolo:
            scale = size / max(image.shape)
            resized = cv2.resize(image, None, fx=scale, fy=scale)
            tensor = np.full((size, size, 3), 114, np.uint8)
            tensor[: resized.shape[0], : resized.shape[1]] = resized
        else:
            tensor = cv2.resize(image, (size, size))
        tensor = cv2.cvtColor(tensor, cv2.COLOR_BGR2RGB)[None]
        is_float = port["dtype"] == np.float32
        interpreter.set_tensor(port["index"], tensor / np.float32(255) if is_float else tensor)
        interpreter.invoke()
        values = [interpreter.get_tensor(output["index"])[0] for output in outputs]
        if not is_yolo:
            return values[0][values[2] > CONF] * np.tile(image.shape[:2], 2)
        step, zero_point = outputs[0]["quantization"]
        output = (values[0].astype(np.float32) - zero_point) * step if step else values[0]
        return decode_yolo(output, size) / scale

    return detect


def main(corpus: Path) -> None:
    image = cv2.resize(cv2.imread(str(corpus / "coco64/images/000000001268.jpg")), (1280, 720))
    for name in MODELS:
        path = corpus / "wild" / f"{name}.tflite"
        detectors = {"LiteRT and NumPy": create_baseline(path)}
        detectors |= {engine: bw.load(path, engine=engine) for engine in ("litert", "auto")}
        times: dict[str, list[float]] = {key: [] for key in detectors}
        for _, (key, detect) in itertools.product(range(ROUND_COUNT), detectors.items()):
            start = time.process_time()
            detect(image)
            times[key].append(time.process_time() - start)
        print(name, {key: format_duration(statistics.median(times[key])) for key in times})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
