"""The models and the frame that benchmarks share, and Ultralytics' exports of the same weights."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from timing import describe_processor

# isort: split
import cv2
import numpy as np
import onnx
import openvino
import yaml

from boxwright.formats.registry import load_graph
from boxwright.graph.base import Port, Subgraph
from boxwright.graph.onnx_graph import embed_weights
from boxwright.graph.structure import find_head_maps
from boxwright.loading.model import Model

MODEL_NAMES = ("yolov8n", "yolo11n", "yolo26n")
FRAME_SIZE, RECTANGULAR_SIZE = (1920, 1080), (640, 384)
PEER_OPTIONS = {"conf": 0.25, "iou": 0.45, "verbose": False}


class Workspace:
    def __init__(self, model_directory: Path, source_path: Path, temp_directory: Path) -> None:
        self.model_directory, self.temp_directory = model_directory, temp_directory
        is_image = cv2.haveImageReader(str(source_path))
        first_frame = (
            cv2.imread(str(source_path))
            if is_image
            else cv2.VideoCapture(str(source_path)).read()[1]
        )
        self.source, self.frame = source_path, cv2.resize(first_frame, FRAME_SIZE)

    def find_model(self, name: str) -> Path:
        detection_models = (
            path for path in self.model_directory.glob(f"{name}*.onnx") if "-" not in path.name
        )
        return min(
            (path for path in detection_models if "int8" not in path.name),
            key=lambda path: len(path.name),
        )

    def create_peer_files(self, path: Path) -> dict[str, Path]:
        """Return the ONNX file, and the same model in Ultralytics' OpenVINO export format."""
        directory = self.temp_directory / f"{path.stem}_openvino_model"
        openvino.save_model(openvino.Core().read_model(path), directory / "model.xml", False)
        metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        (directory / "metadata.yaml").write_text(yaml.safe_dump(metadata))
        return {"ONNX Runtime": path, "OpenVINO": directory}

    def export_peer_model(self, name: str, size: tuple[int, int], nms: bool = False) -> Path:
        """Build Ultralytics' export of these weights: their body, followed by its tail."""
        import onnxslim
        from ultralytics import YOLO

        source = Model(self.find_model(name))
        options = {"nms": True, "conf": 0.25, "iou": 0.45} if nms else {}
        options = {"nms": False} if source.spec.selection.method == "top_k" else options
        opset = source.graph.model.opset_import[0].version
        with contextlib.chdir(self.temp_directory):
            template = YOLO(f"{name}.yaml").export(
                format="onnx", imgsz=size[::-1], opset=opset, **options
            )
            template = load_graph(Path(template))
        subgraph = source.get_body(True).subgraph
        input_port = Port("images", (1, 3, *size[::-1]), "float32")
        body = source.graph.extract_model(
            Subgraph([input_port], subgraph.outputs, rewrites=subgraph.rewrites)
        )
        body = embed_weights(body, source.graph.external_weights)

        # Its last convolutions are named cv2.LEVEL for boxes and cv3.LEVEL for scores.
        head_maps = iter(
            sorted(
                find_head_maps(template),
                key=lambda tensor: re.findall(r"cv(\d)\.(\d)", tensor)[0][::-1],
            )
        )
        body_tensor_names, ports = {}, []
        for level, views in zip(source.spec.levels, source.spec.cut.views, strict=True):
            for view in (views.box, views.scores):
                ports.append(
                    Port(
                        next(head_maps),
                        (1, view.columns, *level.get_grid_size(size)[::-1]),
                        "float32",
                    )
                )
                body_tensor_names[f"tail{ports[-1].name}"] = view.tensor
        tail = template.extract_model(Subgraph(ports, ["output0"]))
        tail = onnx.compose.add_prefix(tail, "tail", rename_outputs=False)
        for node in tail.graph.node:
            node.input[:] = [body_tensor_names.get(tensor, tensor) for tensor in node.input]
        body.graph.node.extend(tail.graph.node)
        body.graph.initializer.extend(tail.graph.initializer)
        del body.graph.output[:]
        body.graph.output.extend(template.model.graph.output)
        onnx.helper.set_model_props(body, {**source.graph.metadata, "imgsz": str(list(size[::-1]))})
        path = self.temp_directory / f"{name}_{size[1]}_{nms}.onnx"
        onnx.save(onnxslim.slim(body), path)
        return path


@contextlib.contextmanager
def force_peer_float32(float32: bool = True):
    """Ultralytics lets OpenVINO choose the precision, so patch OpenVINO to use float32."""
    original = openvino.Core.compile_model

    def compile_model(core, network, device_name, config):
        return original(core, network, device_name, {**config, "INFERENCE_PRECISION_HINT": "f32"})

    openvino.Core.compile_model = compile_model if float32 else original
    try:
        yield
    finally:
        openvino.Core.compile_model = original


def load_peer_model(path: Path, frame: np.ndarray, float32: bool, task: str = "detect"):
    from ultralytics import YOLO

    model = YOLO(path, task=task)
    with force_peer_float32(float32):
        model(frame, **PEER_OPTIONS)
    return model


def create_peer_call(path: Path, frame: np.ndarray, float32: bool):
    model = load_peer_model(path, frame, float32)
    return lambda: model(frame, **PEER_OPTIONS)[0].boxes.data.numpy()


def run_benchmarks(benchmarks: Mapping[str, Callable[[Workspace], None]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--only", default=",".join(benchmarks))
    options = parser.parse_args()
    os.environ["YOLO_VERBOSE"] = "false"
    print(describe_processor())
    with tempfile.TemporaryDirectory() as temp_directory:
        workspace = Workspace(options.models.resolve(), options.source, Path(temp_directory))
        for name in options.only.split(","):
            benchmarks[name](workspace)
