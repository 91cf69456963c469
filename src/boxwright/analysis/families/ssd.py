"""SSD-style heads, whose tail decodes their priors, and models that return a detection list."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from boxwright.analysis.box_lists import are_corners, are_fractions, infer_list_head
from boxwright.analysis.families.family import IMAGENET, UNPADDED, Family, create_normalization
from boxwright.analysis.families.operators import (
    create_model_zoo_input,
    match_detection_output,
)
from boxwright.analysis.hints import Hints
from boxwright.analysis.probe_result import ProbeResult
from boxwright.analysis.selection import read_selection
from boxwright.analysis.tail import Tail
from boxwright.backends.probe import Tensors
from boxwright.core.head import Head, LevelViews, View
from boxwright.core.selection import Selection
from boxwright.core.spec import Spec
from boxwright.graph import structure
from boxwright.graph.ir_graph import IrGraph

_SSD = Family("SSD", input_defaults={**create_normalization(127, 128), "fit": "stretch"})


def match_ssd(probe_result: ProbeResult, outputs: Tensors, hints: Hints) -> Spec | None:
    """Matches normalized corners per prior, and a softmax with the background in column 0."""
    tables = {name: value[0] for name, value in outputs.items() if value.ndim == 3}
    box_names = [
        key for key, rows in tables.items() if rows.shape[1] == 4 and are_corners(rows, 0.999)
    ]
    if len(tables) != 2 or len(outputs) != 2 or len(box_names) != 1:
        return None
    corners, (name, values) = tables.pop(box_names[0]), tables.popitem()
    if len(corners) != len(values) or values.shape[1] < 2 or not 0 < np.median(corners) < 1:
        return None
    scores = View(name, "rows", values.shape[1], 1, are_fractions(values))
    if scores.activated and not np.allclose(values.sum(1), 1, atol=0.05):
        return None
    if not scores.activated:  # On noise, a trained softmax peaks at the background.
        noise_scores = (
            Tail(probe_result, [name])(probe_result.feature_maps)[name][0]
            if probe_result.feature_maps
            else values
        )
        if (noise_scores.argmax(1) == 0).mean() < 0.9:
            return None
    background = None if scores.activated else replace(scores, start=0)
    views = LevelViews(View(box_names[0], "rows", 4), scores, background=background)
    head = Head((views,), "corners", normalised=True, gridded=False)
    spec = Spec(
        _SSD.create_input_spec(probe_result), values.shape[1] - 1, outputs=head, family=_SSD.name
    )
    return replace(spec, origins=_SSD.get_origins(probe_result)).with_origin("probed", "layout")


def _is_model_zoo_list(probe_result: ProbeResult, head: Head, outputs: Tensors) -> bool:
    """Whether an IR that takes 0 to 255 returns [N, 5] pixel boxes. mmdeploy's are [1, N, 5]."""
    input_spec = probe_result.input_spec
    return (
        isinstance(probe_result.graph, IrGraph)
        and outputs[head.views[0].box.tensor].shape[1:] == (5,)
        and input_spec.divisor == 1
        and not (head.normalised or input_spec.side_inputs)
    )


def match_detection_list(probe_result: ProbeResult, outputs: Tensors, hints: Hints) -> Spec | None:
    graph = probe_result.graph
    if spec := match_detection_output(probe_result, outputs):
        return spec
    selection = read_selection(graph, graph.nodes)
    if selection is None and graph.has_nested_nms():
        selection = Selection()
    head = infer_list_head(outputs, probe_result.input_spec)
    if selection is None or head is None:
        return None
    stem = structure.find_first_convolution(graph)
    has_resize = stem and any(
        node.op == "Resize" for node in graph.find_upstream_nodes(stem.inputs[:1])
    )
    family = Family("a list of boxes")
    if head.normalised:
        family = replace(_SSD, name="SSD, with its own NMS")
    elif probe_result.input_spec.side_inputs:
        family = replace(family, input_defaults={**IMAGENET, "fit": "stretch"})
    elif has_resize and probe_result.input_spec.resizable:
        family = replace(family, input_defaults=UNPADDED)
    input_spec = family.create_input_spec(probe_result)
    if _is_model_zoo_list(probe_result, head, outputs):
        family = Family("Open Model Zoo's boxes and labels", input_defaults={"fit": "stretch"})
        input_spec = create_model_zoo_input(family, probe_result)
    spec = Spec(
        input_spec,
        None,
        outputs=head,
        selection=selection,
        family=family.name,
    )
    return spec.with_origin("assumed", "layout").with_origin("read", "selection")
