"""DETR and its successors, which predict one box per query and need no NMS."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from boxwright.analysis.box_lists import are_fractions, infer_list_head
from boxwright.analysis.families.family import IMAGENET, UNPADDED, Family
from boxwright.analysis.hints import Hints
from boxwright.analysis.probe_result import ProbeResult
from boxwright.backends.probe import Tensors
from boxwright.core.errors import Error
from boxwright.core.head import Head, LevelViews, View
from boxwright.core.selection import Selection
from boxwright.core.spec import Spec
from boxwright.graph import structure
from boxwright.graph.base import Graph

_MIN_PATCH_SIZE = 8  # A first kernel at least this wide is a patch embedding.
_LOW_LOGIT = -2.0


def _identify_family(probe_result: ProbeResult) -> tuple[Family, bool]:
    """Returns the family, and whether it has the original DETR's architecture."""
    graph = probe_result.graph
    ops, stem = {node.op for node in graph.nodes}, structure.find_first_convolution(graph)
    weights = graph.get_constant(stem.inputs[1]) if stem else None
    kernel_shape = stem.attributes.get("kernel_shape", [0]) if stem else [_MIN_PATCH_SIZE]
    width = (kernel_shape if weights is None else weights.shape)[-1]
    is_deformable = "GridSample" in ops
    if is_deformable and width >= _MIN_PATCH_SIZE:
        return Family("RF-DETR", input_defaults={**IMAGENET, "fit": "stretch"}), False
    if is_deformable and width <= 3:
        return Family("RT-DETR or D-FINE", input_defaults={"fit": "stretch"}), False
    fit = UNPADDED if probe_result.input_spec.resizable else {"fit": "stretch"}
    return Family("DETR", input_defaults={**IMAGENET, **fit}), not is_deformable


def match_detr(probe_result: ProbeResult, outputs: Tensors, hints: Hints) -> Spec | None:
    if not structure.has_decoder(probe_result.graph):
        return None
    family, is_original = _identify_family(probe_result)
    input_spec, head = (
        family.create_input_spec(probe_result),
        infer_list_head(outputs, probe_result.input_spec),
    )
    if head is not None:
        row_count = outputs[head.views[0].scores.tensor].size // (
            head.views[0].scores.columns * (input_spec.batch or 1)
        )
        class_count, selection = (
            _read_class_count(probe_result.graph),
            Selection("top_k", max_det=row_count or 300),
        )
    elif query_head := _infer_query_head(outputs, hints, is_original):
        head, class_count, is_softmax = query_head
        selection = Selection("top_k", multi_label=not is_softmax)
    else:
        return None
    spec = Spec(input_spec, class_count, outputs=head, selection=selection, family=family.name)
    return spec.with_origin("probed", "layout").with_origin(
        "assumed", *["scores"] * (not head.selected)
    )


def _read_class_count(graph: Graph) -> int | None:
    """An index from the top-k over queries and classes is divided by the class count."""
    last_top_k = [node for node in graph.nodes if node.op == "TopK"][-1:]
    index_tensors = graph.find_downstream_tensors(
        name for node in last_top_k for name in node.outputs[1:]
    )
    for node in graph.nodes:
        if node.op in ("Div", "Mod", "FloorMod") and node.inputs[0] in index_tensors:
            value = graph.get_constant(node.inputs[1])
            return int(value.item()) if value is not None and value.size == 1 else None
    return None


def _infer_query_head(
    outputs: Tensors, hints: Hints, is_original: bool
) -> tuple[Head, int, bool] | None:
    """Returns the head, its class count, and whether its scores are a softmax."""
    tables = {name: value for name, value in outputs.items() if value.ndim == 3}
    box_names = [name for name, value in tables.items() if value.shape[2] == 4]
    if len(box_names) > 1:
        hinted_names = [name for name in box_names if name in hints.box_tensors]
        box_names = (
            hinted_names or [name for name in box_names if are_fractions(tables[name])] or box_names
        )
    if len(box_names) > 1:
        raise Error(
            f"Cannot infer which of {' and '.join(box_names)} holds boxes. "
            "Name it with --box-tensors."
        )
    if box_names:
        box = View(box_names[0], "rows", 4)
        score_names = [
            key
            for key, tensor in tables.items()
            if key != box.tensor and tensor.shape[1] == tables[box.tensor].shape[1]
        ]
        # Exports may also return the decoder's states, which are wider than any usual class count.
        name = min(
            score_names, key=lambda key: ("logit" not in key, tables[key].shape[2]), default=None
        )
        if name is None:
            return None
        scores = View(name, "rows", tables[name].shape[2])
    elif (
        len(tables) == 1
        and are_fractions(table := next(iter(tables.values())))
        and table.shape[2] > 4
    ):
        box = View(next(iter(tables)), "rows", table.shape[2])
        scores = replace(box, start=4)
    else:
        return None
    values = tables[scores.tensor][0, :, scores.start :].astype(np.float32)
    scores, column_count = replace(scores, activated=are_fractions(values)), values.shape[1]
    is_softmax = column_count > 1 and _ends_with_background(values, scores.activated, is_original)
    background = (
        replace(scores, start=scores.columns - 1) if is_softmax and not scores.activated else None
    )
    head = Head(
        (LevelViews(box, scores, background=background),), "centre_size", True, gridded=False
    )
    return head, column_count - is_softmax, is_softmax


def _ends_with_background(values: np.ndarray, is_activated: bool, is_original: bool) -> bool:
    """On noise, a trained softmax peaks in its last column, and a sigmoid's logits are low."""
    if is_activated:
        return bool(np.allclose(values.sum(1), 1, atol=0.02))
    is_last_highest = (values.argmax(1) == values.shape[1] - 1).mean() > 0.9 and np.median(
        values[:, -1]
    ) > 0
    return bool(is_last_highest or (is_original and np.median(values) > _LOW_LOGIT))
