"""Times a Darknet model against OpenCV 4's DNN: python benchmarks/darknet.py MODEL.cfg photo.jpg"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from timing import (
    assert_same_detections,
    describe_processor,
    print_timings,
    run_process,
    time_interleaved,
)

import boxwright as bw


def create_opencv_detector(cfg_path, input_size):
    network = cv2.dnn.readNetFromDarknet(str(cfg_path), str(cfg_path.with_suffix(".weights")))
    output_names = network.getUnconnectedOutLayersNames()

    def detect(frame):
        network.setInput(cv2.dnn.blobFromImage(frame, 1 / 255, input_size, swapRB=True))
        rows = np.concatenate(network.forward(output_names))
        rows = rows[rows[:, 4] > 0.25]
        scale = frame.shape[1::-1] * 2
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * scale
        scores, class_ids = rows[:, 5:].max(1), rows[:, 5:].argmax(1)
        indices = list(cv2.dnn.NMSBoxesBatched(boxes, scores, class_ids, 0.25, 0.45))
        boxes[:, 2:] += boxes[:, :2]
        return np.column_stack([boxes.clip(0, scale), scores, class_ids])[indices]

    return detect


def main():
    cfg_path, image_path = map(Path, sys.argv[1:])
    print(describe_processor())
    frame, detector = cv2.resize(cv2.imread(image_path), (1920, 1080)), bw.load(cfg_path)
    detect_with_opencv = create_opencv_detector(cfg_path, detector.spec.input.size)
    assert_same_detections(detector(frame), detect_with_opencv(frame))
    functions = {"boxwright": lambda: detector(frame), "OpenCV": lambda: detect_with_opencv(frame)}
    print_timings(cfg_path.stem, time_interleaved(functions))
    with tempfile.TemporaryDirectory() as cache:
        code = (
            f"import os; os.environ['BOXWRIGHT_CACHE'] = {cache!r}; import boxwright as bw; "
            f"bw.load({str(cfg_path)!r})({str(image_path)!r})"
        )
        for title in ("Cold", "Warm"):
            print("{} start: {:.1f} s, {:.0f} MB".format(title, *run_process(code)))


if __name__ == "__main__":
    main()
