"""Times masks, keypoints, rotated boxes and tiling beside Ultralytics and SAHI.

    python benchmarks/tasks.py MODELS IMAGE [--only tasks,tiles]

MODELS is a directory of 640x640 ONNX exports of yolov8n, yolov8n-seg, -pose and -obb.
"""

from __future__ import annotations

import functools

from peers import (
    FRAME_SIZE,
    PEER_OPTIONS,
    Workspace,
    force_peer_float32,
    load_peer_model,
    run_benchmarks,
)
from timing import assert_same_detections, print_timings, time_interleaved

# isort: split
import cv2
import numpy as np

import boxwright as bw

TASKS = {"seg": "segment", "pose": "pose", "obb": "obb"}


def assert_same_task_results(detections: bw.Detections, result) -> None:
    if result.obb is not None:
        distances = np.abs(detections.xywhr[:, None, :2] - result.obb.xywhr.numpy()[:, :2]).max(2)
        assert distances.min(0).max() < 2 and distances.min(1).max() < 2
        return
    assert_same_detections(detections, result.boxes.data.numpy())
    if result.keypoints is not None:
        assert np.allclose(detections.keypoints, result.keypoints.data.numpy(), atol=2)
    if result.masks is not None:
        assert np.allclose(detections.masks.areas, result.masks.data.numpy().sum((1, 2)), rtol=0.05)


def time_task(workspace: Workspace, suffix: str) -> None:
    import onnxruntime
    import torch

    (path,), frame = workspace.model_directory.glob(f"yolov8n-{suffix}*.onnx"), workspace.frame
    peer = load_peer_model(
        workspace.create_peer_files(path)["OpenVINO"], frame, True, TASKS[suffix]
    )
    decoder, detector = bw.Decoder(path), bw.load(path)
    tensor = decoder.prepare(frame)
    outputs = onnxruntime.InferenceSession(path).run(None, {"images": tensor})
    detections = decoder(outputs, FRAME_SIZE)
    # Ultralytics only estimates rotated overlaps, so those boxes are compared before NMS.
    iou = 1.0 if suffix == "obb" else 0.45
    expected = peer(frame, retina_masks=True, **PEER_OPTIONS | {"iou": iou})[0]
    assert_same_task_results(bw.Decoder(path, iou=iou)(outputs, FRAME_SIZE), expected)
    peer(frame, retina_masks=True, **PEER_OPTIONS)
    tensors = [torch.from_numpy(item.copy()) for item in outputs]
    input_tensor = torch.from_numpy(tensor)
    boxes = tensors[0][:, :4].clone()

    def postprocess_peer():
        tensors[0][:, :4] = boxes  # Ultralytics overwrites them.
        return peer.predictor.postprocess(
            tensors if tensors[1:] else tensors[0], input_tensor, [frame]
        )

    def rasterize_masks(detections: bw.Detections):
        return [detections.masks.crop(index) for index in range(len(detections))]

    if suffix == "seg":
        functions = {
            "boxwright": lambda: rasterize_masks(decoder(outputs, FRAME_SIZE)),
            "Ultralytics": postprocess_peer,
        }
        print_timings(
            "seg post-processing, both to the frame's pixels", time_interleaved(functions)
        )
        peer(frame, retina_masks=False, **PEER_OPTIONS)
        print_timings(
            "  ours to the frame's pixels, theirs to the network's", time_interleaved(functions)
        )
    functions = {"boxwright": lambda: decoder(outputs, FRAME_SIZE), "Ultralytics": postprocess_peer}
    print_timings(
        f"{suffix} post-processing, {len(detections)} objects, each by default",
        time_interleaved(functions),
    )
    functions = {
        "boxwright": lambda: detector(frame),
        "Ultralytics": lambda: peer(frame, **PEER_OPTIONS),
    }
    print_timings(f"{suffix} whole call", time_interleaved(functions))


def time_tasks(workspace: Workspace) -> None:
    for suffix in TASKS:
        if any(workspace.model_directory.glob(f"yolov8n-{suffix}*.onnx")):
            time_task(workspace, suffix)
        else:
            print(
                f"{suffix}: not timed, as {workspace.model_directory} has no yolov8n-{suffix}*.onnx"
            )


def time_tiles(workspace: Workspace) -> None:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    path = workspace.find_model("yolov8n")
    frame = cv2.resize(np.tile(workspace.frame, (3, 3, 1)), (3840, 2160))
    rgb, detector = frame[..., ::-1].copy(), bw.load(path, tile=640, tile_overlap=0.2)
    files = workspace.create_peer_files(path)

    def create_sahi_call(file, float32: bool):
        model = load_peer_model(file, frame, float32)
        peer = AutoDetectionModel.from_pretrained(
            "ultralytics", model=model, confidence_threshold=0.25
        )
        call = functools.partial(get_sliced_prediction, rgb, peer, 640, 640, verbose=0)
        with force_peer_float32(float32):  # Its first call compiles the model again.
            call()
        return call

    functions = {f"SAHI on {name}": create_sahi_call(file, True) for name, file in files.items()}
    functions["boxwright"], detections = lambda: detector(frame), detector(frame)
    peer_predictions = functions["SAHI on OpenVINO"]().object_prediction_list
    confident_boxes = np.array(
        [item.bbox.to_xyxy() for item in peer_predictions if item.score.value > 0.7]
    )
    centers = (confident_boxes[:, None, :2] + confident_boxes[:, None, 2:]) / 2
    assert (
        ((detections.xyxy[:, :2] < centers) & (centers < detections.xyxy[:, 2:]))
        .all(2)
        .any(1)
        .all()
    )
    print_timings(
        f"4K in tiles, {len(detections)} boxes against {len(peer_predictions)}",
        time_interleaved(functions, 3, 1),
    )
    native = functools.partial(bw.load(path, tile=640, precision="native"), frame)
    functions = {
        "boxwright": native,
        "SAHI on OpenVINO": create_sahi_call(files["OpenVINO"], False),
    }
    print_timings("  both in the CPU's own precision", time_interleaved(functions, 3, 1))


if __name__ == "__main__":
    run_benchmarks({"tasks": time_tasks, "tiles": time_tiles}, __doc__)
