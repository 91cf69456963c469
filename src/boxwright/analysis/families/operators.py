"""Models that end in one operator that decodes and selects boxes, and states its settings."""

from __future__ import annotations

import json
from dataclasses import replace

from boxwright.analysis.families.family import Family, create_normalization
from boxwright.analysis.hints import Hints
from boxwright.analysis.probe_result import ProbeResult
from boxwright.backends.probe import Tensors
from boxwright.core.head import Head, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.selection import Selection
from boxwright.core.spec import Spec
from boxwright.formats.tflite import postprocess_spec
from boxwright.graph.base import POSTPROCESS_KEY

_INPUT_DEFAULTS = {**create_normalization(127.5, 127.5), "fit": "stretch"}
_TFLITE_SSD = Family(postprocess_spec.FAMILY_NAME, input_defaults=_INPUT_DEFAULTS)
_DETECTION_OUTPUT = Family("SSD, with DetectionOutput", input_defaults=_INPUT_DEFAULTS)


def match_tflite_postprocess(probe_result: ProbeResult, hints: Hints) -> Spec | None:
    """Cuts before the NMS, so that options can change its settings and static targets apply."""
    graph = probe_result.graph
    if POSTPROCESS_KEY not in graph.metadata:
        return None
    description = json.loads(graph.metadata[POSTPROCESS_KEY])
    class_count, (boxes, scores, columns) = description["class_count"], description["candidates"]
    views = LevelViews(
        View(boxes, "rows", 4), View(scores, "rows", columns, columns - class_count, True)
    )
    return postprocess_spec.create_spec(
        _TFLITE_SSD.create_input_spec(probe_result),
        class_count,
        Selection(**description["selection"]),
        description["outputs"],
        Head((views,), "corners_yx", normalised=True, gridded=False),
    )


def match_detection_output(probe_result: ProbeResult, outputs: Tensors) -> Spec | None:
    """Matches Caffe's rows of (frame index, class id, score, corners), in [1, 1, N, 7]."""
    graph = probe_result.graph
    tensor_names = {name: name for name in outputs} | {
        node.inputs[0]: node.outputs[0]
        for node in graph.nodes
        if node.op == "Cast" and node.outputs[0] in outputs
    }
    nodes = [
        node
        for node in graph.nodes
        if node.op == "DetectionOutput" and node.outputs[0] in tensor_names
    ]
    if len(nodes) != 1:
        return None
    attributes, box = nodes[0].attributes, View(tensor_names[nodes[0].outputs[0]], "rows", 7, 3)
    views = LevelViews(
        box,
        replace(box, start=2, activated=True),
        class_id=replace(box, start=1),
        frame_index=replace(box, start=0),
    )
    row_count = outputs[box.tensor].shape[-2] // (probe_result.input_spec.batch or 1)
    selection = Selection(
        conf=round(attributes.get("confidence_threshold", 0), 6),
        iou=round(attributes["nms_threshold"], 6),
        max_det=row_count,
    )
    # BGR is the convention of Open Model Zoo, whose files take 0 to 255, and of Caffe's priors.
    input_spec = _DETECTION_OUTPUT.create_input_spec(probe_result)
    if input_spec.divisor == 1 or "center_size" in str(attributes.get("code_type")).lower():
        input_spec = create_model_zoo_input(_DETECTION_OUTPUT, probe_result)
    spec = Spec(
        input_spec,
        None,
        outputs=Head((views,), "corners", normalised=True, gridded=False, selected=True),
        selection=postprocess_spec.raise_conf_to_default(selection),
        family=_DETECTION_OUTPUT.name,
    )
    return spec.with_origin("read", "layout", "selection")


def create_model_zoo_input(family: Family, probe_result: ProbeResult) -> InputSpec:
    """Open Model Zoo's NCHW models take BGR, natively or through a reversal in the graph."""
    input_spec, preprocessing = family.create_input_spec(probe_result), probe_result.preprocessing
    is_probed = preprocessing and preprocessing.channels
    if input_spec.channels == "rgb" and input_spec.layout == "nchw" and not is_probed:
        return input_spec.reverse_channels()
    return input_spec
