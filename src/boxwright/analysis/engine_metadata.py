"""Reads the Spec of a TensorRT engine from its header. An engine has no graph to analyze."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from boxwright.core.errors import Error
from boxwright.core.head import BoxForm, Head, Keypoints, Level, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.labels import parse_metadata_labels
from boxwright.core.selection import Selection
from boxwright.core.spec import Spec
from boxwright.formats.tensorrt_engine import read_engine_header

_TASKS = ("detect", "segment", "pose", "obb")
_PROTOTYPE_COUNT = 32
_EMBEDDED_NMS_IOU = 0.7  # The exporter's default for nms=True.


def read_engine_spec(path: Path) -> Spec:
    header = read_engine_header(path)
    if isinstance(spec := header.own_fields.get("spec"), dict):
        return Spec.from_dict(spec)
    remedy = (
        "Pass a complete Spec with --spec. boxwright inspect MODEL.onnx --json prints that of the "
        "ONNX model that the engine was built from."
    )
    if not header.metadata:
        raise Error(f"{path} has no header that describes its inputs and outputs. {remedy}")
    if (task := header.metadata.get("task")) not in _TASKS:
        raise Error(f"{path} has the task {task!r}; expected one of {', '.join(_TASKS)}. {remedy}")
    try:
        return create_ultralytics_spec(header.metadata)
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise Error(f"The header of {path} is incomplete ({cause!r}). {remedy}") from cause


def create_ultralytics_spec(metadata: dict[str, Any]) -> Spec:
    """An output whose shape contradicts these conventions is rejected at the first frame."""
    labels = parse_metadata_labels(repr(metadata["names"]))
    task, arguments = metadata["task"], metadata.get("args") or {}
    is_detr = "rtdetr" in f"{metadata.get('head')} {metadata.get('description')}".lower()
    selection = Selection()
    if is_detr or metadata.get("end2end"):
        selection = Selection("top_k", multi_label=not is_detr)
    elif arguments.get("nms"):
        selection = Selection(iou=_EMBEDDED_NMS_IOU)
    is_selected = selection != Selection()

    keypoints = Keypoints(*metadata["kpt_shape"]) if task == "pose" else None
    extra_name, extra_width = {
        "segment": ("mask_weights", _PROTOTYPE_COUNT),
        "pose": ("keypoints", keypoints.count * keypoints.columns if keypoints else 0),
        "obb": ("angle", 1),
    }.get(task, ("", 0))
    extra_start = 6 if is_selected else 4 + len(labels)
    box = View("output0", "rows" if is_selected else "columns", extra_start + extra_width)
    views = LevelViews(
        box,
        replace(box, start=4, activated=True),
        class_id=replace(box, start=5) if is_selected else None,
    )
    if extra_name:
        extra = replace(box, start=extra_start, activated=task == "pose")
        views = replace(views, **{extra_name: extra})
    form: BoxForm = "corners" if is_selected and not is_detr and task != "obb" else "centre_size"
    prototypes = View("output1", "planes", _PROTOTYPE_COUNT) if task == "segment" else None
    height, width = map(int, metadata["imgsz"])
    input_spec = InputSpec(
        "images",
        (width, height),
        "grey" if metadata.get("channels") == 1 else "rgb",
        fit="stretch" if is_detr else "centre",
        batch=None if arguments.get("dynamic") else int(metadata.get("batch", 1)),
        resizable=bool(arguments.get("dynamic")),
    )
    spec = Spec(
        input_spec,
        len(labels),
        (Level(int(metadata["stride"])),),  # A dynamic input's sides are multiples of it.
        outputs=Head((views,), form, is_detr, False, is_selected, prototypes=prototypes),
        selection=selection,
        labels=labels,
        family="Ultralytics engine",
        keypoints=keypoints,
    )
    return spec.with_origin("read", "size", "labels", "layout")
