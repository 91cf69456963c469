"""Detects faults from tensor values: wrong sigmoids, coarse INT8 scores and FP16 overflow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from boxwright.backends.probe import Probe, Tensors
from boxwright.core.head import Head, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec
from boxwright.diagnostics.findings import Finding
from boxwright.graph import structure
from boxwright.graph.base import CONVOLUTION_OPS, Graph, Port, Subgraph, get_peak_name

_FP16_MAX = 65504.0
_DOUBLE_SIGMOID_RANGE = (0.499, 0.732)  # The sigmoid of [0, 1].
_COARSE_SCORE_STEP = 0.1
_AMPLIFYING_OPS = CONVOLUTION_OPS | {
    "MatMul",
    "Gemm",
    "Mul",
    "Add",
    "Pow",
    "Exp",
    "BatchNormalization",
}


def run_uncut_model(
    graph: Graph, input_spec: InputSpec, tensors: Sequence[np.ndarray], peak_names: Sequence[str]
) -> list[Tensors]:
    """Returns, for each input, the model's outputs and the peak magnitudes of `peak_names`."""
    port = Port(input_spec.name, tensors[0].shape, input_spec.dtype)
    probe = Probe(
        graph.extract(
            Subgraph([port], [output.name for output in graph.outputs], peak_outputs=peak_names)
        )
    )
    return [
        {name: value.copy() for name, value in probe({input_spec.name: tensor}).items()}
        for tensor in tensors
    ]


def list_overflow_candidates(graph: Graph) -> list[str]:
    """Returns the tensors that a device would hold in FP16, in execution order."""
    if structure.is_quantized(graph):
        return []
    selected_tensors = graph.find_downstream_tensors(
        node.outputs[-1] for node in graph.nodes if node.op == "TopK" or structure.is_nms(node)
    )
    names = (
        node.outputs[0]
        for node in graph.nodes
        if node.op in _AMPLIFYING_OPS and graph.get_activation_inputs(node)
    )
    return [name for name in names if name not in selected_tensors]


def check_overflow(
    graph: Graph, runs: Sequence[Tensors], names: Sequence[str]
) -> Iterator[Finding]:
    for name in names:
        peak = max(
            np.nan_to_num(outputs[get_peak_name(name)], nan=np.inf).max(initial=0)
            for outputs in runs
        )
        if peak > _FP16_MAX:
            peak_text = f"reaches {peak:,.0f}" if peak < 1e30 else "is not finite"
            remedy = "Export it in float32."
            remedy = (
                remedy
                if structure.has_float16_weights(graph)
                else "Keep that layer, or the whole model, in float32."
            )
            message = f"{name} {peak_text}, but FP16 ends at {_FP16_MAX:,.0f}, so it overflows."
            yield Finding("fp16_overflow", "sure", f"{message} {remedy}")
            return


def _collect_values(view: View, width: int, runs: Sequence[Tensors]) -> np.ndarray:
    def to_columns(tensor: np.ndarray) -> np.ndarray:
        if view.layout in ("rows", "rows_by_cell"):
            return tensor.reshape(-1, view.columns).T
        plane_count = tensor.shape[1] * (tensor.shape[2] if tensor.ndim == 5 else 1)
        cell_count = tensor[0].size // (plane_count if view.layout == "planes" else view.columns)
        return tensor.reshape(-1, view.columns, cell_count).swapaxes(0, 1)

    arrays = (
        to_columns(outputs[view.tensor])[view.start : view.start + width].ravel()
        for outputs in runs
    )
    values = np.concatenate([*arrays], dtype=np.float32)
    return values[np.isfinite(values)]


def correct_activations(
    spec: Spec, head: Head, runs: Sequence[Tensors]
) -> tuple[Head, list[Finding]]:
    """Sets each view's `activated` from its values: logits leave [0, 1], and scores do not."""
    findings, levels = {}, []
    for views in head.views:
        for field in ("scores", "objectness"):
            view = getattr(views, field)
            values = (
                _collect_values(view, spec.get_column_count(field, head), runs)
                if view
                else np.empty(0)
            )
            values = values[values != -1] if head.selected else values  # Padding.
            are_scores = bool(values.size and values.min() >= -0.01 and values.max() <= 1.01)
            if not values.size or are_scores == view.activated or views.background:
                continue
            views = replace(views, **{field: replace(view, activated=are_scores)})
            range_text = f"{view.tensor} runs from {values.min():.2g} to {values.max():.2g}"
            findings[are_scores] = (
                Finding(
                    "doubled_sigmoid", "sure", f"{range_text}, but the Spec adds a second sigmoid."
                )
                if are_scores
                else Finding(
                    "missing_sigmoid", "sure", f"{range_text}, but the Spec leaves out the sigmoid."
                )
            )
        levels.append(views)
    return replace(head, views=tuple(levels)), list(findings.values())


def check_double_sigmoid(graph: Graph, runs: Sequence[Tensors]) -> Iterator[Finding]:
    """A second sigmoid maps background scores to 0.5."""
    for name in (port.name for port in graph.outputs):
        tensor = runs[0][name]
        for axis in {1, tensor.ndim - 1} if tensor.ndim > 1 and tensor.size else ():
            columns = np.moveaxis(tensor, axis, 0).reshape(tensor.shape[axis], -1)
            columns = columns if tensor.ndim > 2 else columns.reshape(1, -1)
            is_in_range = (columns.min(1) >= _DOUBLE_SIGMOID_RANGE[0]) & (
                columns.max(1) <= _DOUBLE_SIGMOID_RANGE[1]
            )
            if columns.shape[1] >= 100 and (is_in_range & (np.median(columns, 1) < 0.52)).any():
                message = (
                    f"The scores in {name} all lie from 0.5 to 0.73: the model applies a sigmoid "
                    "twice. Export it again, or read it at its last convolutions."
                )
                yield Finding("doubled_sigmoid", "sure", message)
                return


def check_output_scores(graph: Graph, spec: Spec, runs: Sequence[Tensors]) -> Iterator[Finding]:
    """Yields faults in the model's own outputs, which affect any other code that reads them."""
    head = spec.outputs
    if head is None:
        return
    view, note = head.views[0].scores, " Boxwright's own results are not affected."
    if (
        head.gridded
        and head.box_form != "coded"
        and not view.activated
        and not head.views[0].background
    ):
        message = (
            f"{view.tensor} has decoded boxes but raw logits. Apply the missing sigmoid to them."
        )
        yield Finding("missing_sigmoid", "sure", message + note)
    elif structure.is_quantized(graph) and view.activated:
        steps = np.diff(
            np.unique(_collect_values(view, spec.get_column_count("scores", head), runs))
        )
        if steps.min(initial=1) >= _COARSE_SCORE_STEP and runs[0][view.tensor].size:
            message = (
                f"The scores in {view.tensor} take only {len(steps) + 1} value(s): they share an "
                "INT8 scale with the boxes. boxwright quantize keeps the head in float."
            )
            yield Finding("crushed_scores", "sure", message + note * bool(spec.cut))
