"""mAP in each form that a model can take, and the speed of eval and of INT8 beside Ultralytics.

    python benchmarks/accuracy.py MODELS VIDEO [--only forms,noise,val,int8]

MODELS is the model directory of the corpus, with coco64 and coco50 beside it.
"""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from peers import (
    FRAME_SIZE,
    MODEL_NAMES,
    Workspace,
    force_peer_float32,
    load_peer_model,
    run_benchmarks,
)
from streams import encode_clip, print_frame_rates, run_stream, run_ultralytics
from timing import print_timings, time_interleaved

# isort: split
import numpy as np
import yaml

import boxwright as bw
from boxwright.core.labels import COCO
from boxwright.evaluation.class_mapping import map_class_ids
from boxwright.evaluation.datasets.reader import read_dataset
from boxwright.evaluation.evaluate import detect_dataset
from boxwright.evaluation.metrics import CocoEvaluator

ULTRALYTICS_VAL_OPTIONS = {"iou": 0.7, "multi_label": True}
DATASET_BY_MODEL = {
    **dict.fromkeys((*MODEL_NAMES, "yolov5n", "yolox_nano", "nanodet", "picodet"), "coco64"),
    "yolov8n-seg": "coco50/instances_val2017.json",
    "yolov8n-pose": "coco50/person_keypoints_val2017.json",
}


def load_with_8_bit_outputs(directory: Path) -> bw.Detector:
    """Run a split's body, and quantize each output over its calibrated range, as an NPU does."""
    import onnxruntime

    session = onnxruntime.InferenceSession(directory / "body.onnx")
    input_spec = bw.describe(directory).input
    gain, bias = input_spec.compute_gain_and_bias()
    images = np.load(directory / "calibration.npy")[:16] * gain + bias
    inputs = images.transpose(0, 3, 1, 2).astype(np.float32)[:, None]
    runs = [session.run(None, {input_spec.name: values}) for values in inputs]
    ranges = [
        (min(np.min(values), 0), max(np.max(values), 0)) for values in zip(*runs, strict=True)
    ]

    def simulate_npu(tensor: np.ndarray) -> list[np.ndarray]:
        quantized = []
        for values, (low, high) in zip(
            session.run(None, {input_spec.name: tensor}), ranges, strict=True
        ):
            zero_point = round(-low / (scale := (high - low) / 255))
            quantized.append(
                (((values / scale).round() + zero_point).clip(0, 255) - zero_point) * scale
            )
        return quantized

    return bw.load(directory, engine=simulate_npu, conf=0.001)


def _find_model(workspace: Workspace, name: str) -> Path:
    return (
        next(workspace.model_directory.glob(f"{name}*.onnx"))
        if "-" in name
        else workspace.find_model(name)
    )


def measure_noise(workspace: Workspace) -> None:
    """Print the effect of frame shaping on box mAP, and its bootstrap standard deviation."""

    def compute_map(images: list, results: list, rows: np.ndarray) -> float:
        evaluator = CocoEvaluator(())
        for image_id, row in enumerate(rows, 1):
            size, detections = results[row]
            evaluator.add_image(image_id, size, images[row].get_pixel_labels(size), detections)
        return 100 * evaluator.compute_score("boxes").map

    for name, labels in DATASET_BY_MODEL.items():
        dataset, runs = read_dataset(workspace.model_directory.parent / labels), []
        for shape in ("model", "frame"):
            detector = bw.load(_find_model(workspace, name), conf=0.001, shape=shape)
            ids = map_class_ids(detector.spec, dataset)
            runs.append(
                [
                    (
                        size,
                        bw.Detections(
                            detections.xyxy, detections.scores, ids[detections.class_ids]
                        ),
                    )
                    for size, detections in detect_dataset(detector, dataset)
                ]
            )
        count = len(dataset.images)
        samples = [np.arange(count), *np.random.default_rng(0).integers(count, size=(20, count))]
        differences = [
            np.diff([compute_map(dataset.images, run, rows) for run in runs]) for rows in samples
        ]
        print(
            f"{name}: {differences[0][0]:+.1f}, deviation {np.std(differences[1:]):.1f}", flush=True
        )


def measure_forms(workspace: Workspace) -> None:
    def format_map(model: object, dataset: Path, **options: str) -> str:
        result = bw.evaluate(model, dataset, **options)
        scores = (result.boxes, result.masks, result.keypoints)
        return "/".join(f"{100 * score.map:.1f}" for score in scores if score)

    print("Model | as exported | frame-shaped | fused | split, 8-bit outputs | quantised")
    for name, labels in DATASET_BY_MODEL.items():
        path = _find_model(workspace, name)
        dataset = workspace.model_directory.parent / labels
        stem = workspace.temp_directory / name
        bw.fuse(path, fused := f"{stem}_fused.onnx", conf=0.001)
        bw.split(
            path, stem, target="hailo", calibration=workspace.model_directory.parent / "photos"
        )
        row = [
            format_map(path, dataset, shape="model"),
            format_map(path, dataset),
            format_map(fused, dataset),
        ]
        row.append(format_map(load_with_8_bit_outputs(stem), dataset))
        try:
            result = bw.quantize(path, dataset, f"{stem}_int8.onnx")
            row.append(f"{format_map(result.path, dataset)} ({result})")
        except bw.Error as error:
            row.append(str(error))
        print(name, *row, sep=" | ", flush=True)


def _copy_peer_dataset(workspace: Workspace) -> Path:
    """Ultralytics writes a cache into the dataset, so it gets a copy."""
    directory = shutil.copytree(
        workspace.model_directory.parent / "coco64",
        workspace.temp_directory / "coco64",
        dirs_exist_ok=True,
    )
    settings = {"path": str(directory), "train": "images", "val": "images", "names": list(COCO)}
    (directory / "data.yaml").write_text(yaml.safe_dump(settings))
    return directory / "data.yaml"


def _run_peer_val(export: Path, dataset: Path) -> float:
    from ultralytics import YOLO

    options = {"plots": False, "verbose": False, "project": dataset.parent / "runs"}
    with force_peer_float32():
        return YOLO(export, task="detect").val(data=dataset, **options).box.map


def time_val(workspace: Workspace) -> None:
    dataset = _copy_peer_dataset(workspace)
    for name in MODEL_NAMES[:2]:
        path = workspace.find_model(name)
        functions = {
            "boxwright": lambda path=path: bw.evaluate(path, dataset, **ULTRALYTICS_VAL_OPTIONS).map
        }
        for runtime, export in workspace.create_peer_files(path).items():
            functions[runtime] = functools.partial(_run_peer_val, export, dataset)
        maps = {title: round(float(function()), 3) for title, function in functions.items()}
        assert np.ptp([*maps.values()]) < 0.02, maps  # Its own evaluator is not COCO's.
        print_timings(f"{name}, {maps}", time_interleaved(functions, 5, 1))


def time_int8(workspace: Workspace) -> None:
    path = workspace.find_model(MODEL_NAMES[0])
    dataset = _copy_peer_dataset(workspace)
    video = encode_clip(workspace, FRAME_SIZE)
    print(result := bw.quantize(path, dataset, workspace.temp_directory / "int8.onnx"))
    float_export = workspace.create_peer_files(path)["OpenVINO"]
    int8 = workspace.model_directory / f"{MODEL_NAMES[0]}_int8_openvino_model"
    for model in (path, result.path, int8):
        print(f"{model.name}: mAP {100 * bw.evaluate(model, dataset).map:.1f}")
    functions = {"boxwright": functools.partial(run_stream, bw.load(result.path), video)}
    for title, export, float32 in (
        ("float32", float_export, True),
        ("its own precision", float_export, False),
        ("its INT8 export", int8, False),
    ):
        model = load_peer_model(export, workspace.frame, float32)
        functions[title] = functools.partial(run_ultralytics, model, video)
    print_frame_rates(f"{MODEL_NAMES[0]} in INT8", functions)


if __name__ == "__main__":
    benchmarks = {
        "forms": measure_forms,
        "noise": measure_noise,
        "val": time_val,
        "int8": time_int8,
    }
    run_benchmarks(benchmarks, __doc__)
