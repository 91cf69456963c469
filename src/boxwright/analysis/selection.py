"""Infers the settings of a model's embedded NMS or top-k, and the layout of its output list."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from boxwright.analysis.box_fit import decode_boxes, generate_corner_candidates
from boxwright.analysis.keypoint_fit import decode_keypoints
from boxwright.analysis.probe_result import ProbeResult
from boxwright.analysis.tail import Tail
from boxwright.backends.probe import CannotRunError, Tensors
from boxwright.core.formulas import decode_angle_logit, sigmoid
from boxwright.core.head import Head, Level, LevelViews, View
from boxwright.core.selection import Selection
from boxwright.core.spec import Origin, Spec
from boxwright.graph import structure
from boxwright.graph.base import Graph, Node

_SATURATED_LOGIT = 12.0  # Its sigmoid is 1 to within 1e-5.
_RAW_ANGLE = 0.3
_MAX_ROW_WIDTH = 1024
_MIN_CONF = 1e-4  # Exporters disable the threshold with 0, or with a value such as 1e-8.
_BISECTION_STEPS = 16
_SCORE_OPS = ("Sigmoid", "Softmax")


class SyntheticBox(NamedTuple):
    """A box on the finest level. `x_shift` of -1 or 1 moves it half a cell toward a neighbor.

    `height_scale` shrinks it. `is_upright` gives a rotated box an angle of zero.
    """

    column: int
    row: int
    class_id: int
    score: float
    x_shift: int = 0
    height_scale: float = 1.0
    is_upright: bool = False


def read_selection(graph: Graph, nodes: Sequence[Node]) -> Selection | None:
    """Reads the settings from operators and their constants. None if there is no selection."""

    def get_scalar(node: Node, input_index: int) -> float | None:
        value = (
            graph.get_constant(node.inputs[input_index]) if input_index < len(node.inputs) else None
        )
        return None if value is None or value.size != 1 else round(float(value.item()), 6)

    def get_conf(*nms_thresholds: float | None) -> float:
        lower_bounds = [
            *nms_thresholds,
            *(get_scalar(node, 1) for node in nodes if _compares_scores(graph, node)),
        ]
        thresholds = (
            round(threshold, 6)
            for threshold in lower_bounds
            if threshold and _MIN_CONF <= threshold < 1
        )
        return max(thresholds, default=default.conf)

    nms, default = next(filter(structure.is_nms, nodes), None), Selection()
    if nms is None:
        return Selection("top_k", get_conf()) if any(node.op == "TopK" for node in nodes) else None
    attributes = {key.lower().replace("_", ""): value for key, value in nms.attributes.items()}
    return Selection(
        conf=get_conf(attributes.get("scorethreshold"), get_scalar(nms, 4)),
        iou=round(attributes.get("iouthreshold") or get_scalar(nms, 3) or default.iou, 6),
        max_det=attributes.get("maxoutputboxes") or default.max_det,
        agnostic=bool(attributes.get("classagnostic")),
    )


def _compares_scores(graph: Graph, node: Node) -> bool:
    """Tails also compare box sizes with a minimum. A size is a difference, and a score is not."""
    if node.op not in ("Greater", "GreaterOrEqual", "GreaterEqual"):
        return False
    while node.op not in (*_SCORE_OPS, "Sub") and (sources := graph.get_activation_inputs(node)):
        if sources[0] not in graph.producer:
            break
        node = graph.producer[sources[0]]
    return node.op in _SCORE_OPS


def read_plugin_head(graph: Graph) -> Head | None:
    """TensorRT's NMS plugins cannot be probed, but all return the same four tensors."""
    names = {port.name for port in graph.outputs}
    for node in filter(structure.is_nms, graph.nodes):
        if node.op.endswith("_TRT") and len(node.outputs) == 4 and names >= set(node.outputs):
            count, boxes, scores, class_ids = node.outputs
            views = LevelViews(
                View(boxes, "rows", 4),
                View(scores, "rows", 1, activated=True),
                class_id=View(class_ids, "rows", 1),
            )
            return Head((views,), "corners", gridded=False, selected=True, count=count)
    return None


def probe_selection(spec: Spec, probe_result: ProbeResult, has_selection: bool) -> Spec:
    """Runs the tail on a few synthetic boxes, to infer `spec.outputs` and `spec.selection`."""
    tail = Tail(probe_result, [port.name for port in probe_result.graph.outputs])
    last_class = (spec.class_count or 1) - 1
    width, height = min(spec.levels, key=lambda level: level.stride).get_grid_size(spec.input.size)
    x, y = width // 2, height // 2
    synthetic_boxes = [SyntheticBox(x, y, last_class, 0.99), SyntheticBox(x // 3, y // 2, 0, 0.96)]
    try:
        feature_maps, boxes = _create_feature_maps(spec, probe_result, synthetic_boxes)
        outputs = tail(feature_maps)
        head = _find_list_head(outputs, synthetic_boxes, boxes, spec, probe_result.box_unit)
        head = head and _find_extra_views(
            head, outputs, synthetic_boxes[0], spec, probe_result.box_unit
        )
        prototypes = find_output_prototypes(probe_result.graph, spec.head.prototypes)
        head = head and replace(head, prototypes=prototypes)
    except CannotRunError:
        head = None
        spec = replace(spec, outputs=read_plugin_head(probe_result.graph))
    if head is None:
        # Without a readable list, only Trilu or Loop operators indicate suppression.
        ops = {
            node.op
            for node in structure.find_tail_nodes(
                probe_result.graph, list(probe_result.feature_maps)
            )
        }
        method = "nms" if ops & {"Trilu", "Loop"} else spec.selection.method
        return replace(spec, selection=replace(spec.selection, method=method))
    scores = head.views[0].scores

    def list_scores(*probe_boxes: SyntheticBox) -> np.ndarray:
        output = tail(_create_feature_maps(spec, probe_result, probe_boxes)[0])[scores.tensor]
        return output.reshape(-1, scores.columns)[:, scores.start]

    def are_both_kept(*pair: SyntheticBox) -> bool:
        return int((list_scores(*pair) > 0.9).sum()) > 1

    selection = spec.selection
    first = SyntheticBox(x, y, 0, 0.99, 1, is_upright=True)
    duplicate = SyntheticBox(min(x + 1, width - 1), y, 0, 0.96, -1, is_upright=True)
    has_nms_operator = any(map(structure.is_nms, probe_result.graph.nodes))
    has_custom_nms = not has_nms_operator and not are_both_kept(first, duplicate)
    if has_custom_nms:

        def compute_iou(height_scale: float) -> float:
            pair = [first, duplicate._replace(height_scale=height_scale)]
            return _compute_iou(*_create_feature_maps(spec, probe_result, pair)[1])

        bounds = _bisect(
            lambda scale: not are_both_kept(first, duplicate._replace(height_scale=scale)), 0.01, 1
        )
        has_selection = True
        selection = replace(selection, method="nms", iou=_round_between(*map(compute_iou, bounds)))
    if has_selection and last_class:
        selection = replace(
            selection,
            multi_label=are_both_kept(first, first._replace(class_id=1, score=0.96)),
            agnostic=not are_both_kept(first, duplicate._replace(class_id=1)),
        )
    if has_selection:
        conf = _probe_conf(
            lambda score: bool(list_scores(first._replace(score=score)).max(initial=0) > score / 2),
            selection.conf,
        )
        selection = replace(selection, conf=conf)
    row_count = outputs[scores.tensor].size // (scores.columns * (spec.input.batch or 1))
    single_box_outputs = tail(_create_feature_maps(spec, probe_result, synthetic_boxes[:1])[0])
    # The length of a padded list is max_det.
    if has_selection and single_box_outputs[scores.tensor].size == outputs[scores.tensor].size:
        selection = replace(selection, max_det=row_count)
    head = replace(head, selected=has_selection, custom_nms=selection if has_custom_nms else None)
    origins: dict[str, Origin] = {"selection": "probed"} if has_custom_nms else {}
    return replace(spec, outputs=head, selection=selection, origins=spec.origins | origins)


def _probe_conf(is_kept: Callable[[float], bool], graph_conf: float) -> float:
    """Returns the lowest score that the tail keeps, or the default if it has no threshold."""
    if is_kept(_MIN_CONF):
        return Selection().conf
    if is_kept(min(graph_conf * 1.002, 0.9999)) and not is_kept(graph_conf * 0.998):
        return graph_conf
    return _round_between(*_bisect(is_kept, _MIN_CONF, 0.99))


def _bisect(predicate: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    """Narrows the interval in which `predicate` turns from false to true."""
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return low, high


def _round_between(low: float, high: float) -> float:
    """Returns the shortest decimal in the interval, within float16 rounding."""
    middle = (low + high) / 2
    rounded = (round(middle, digits) for digits in itertools.count(1))
    return next(value for value in rounded if abs(value - middle) <= abs(high - low) + middle / 1e3)


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    overlap = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    intersection = overlap.clip(0).prod()
    area_sum = sum((box[2:] - box[:2]).prod() for box in (first, second))
    return float(intersection / (area_sum - intersection))


def _create_feature_maps(
    spec: Spec, probe_result: ProbeResult, synthetic_boxes: Sequence[SyntheticBox]
) -> tuple[Tensors, np.ndarray]:
    """Returns feature maps that encode only `synthetic_boxes`, and their decoded corners."""
    assert spec.cut is not None and spec.coding is not None
    feature_maps = {
        name: np.full(value.shape, -_SATURATED_LOGIT, np.float32)
        for name, value in probe_result.feature_maps.items()
    }
    level, views = min(
        zip(spec.levels, spec.cut.views, strict=True), key=lambda pair: pair[0].stride
    )
    boxes = []
    for column, row, class_id, score, x_shift, height_scale, is_upright in synthetic_boxes:
        raw = _encode_box(spec, level, x_shift, height_scale)
        score = score**2 if spec.cut.root_scores else score
        entries = [(views.box, 0, raw), (views.scores, class_id, [math.log(score / (1 - score))])]
        entries += [(views.objectness, 0, [_SATURATED_LOGIT])] if views.objectness else []
        for field, values in _create_raw_extras(spec).items():
            entries.append((getattr(views, field), 0, values))
        if views.angle and is_upright:  # The logit for which (sigmoid(v) - 0.25) * pi is zero.
            entries.append((views.angle, 0, [-math.log(3) * (spec.angle_coding == "sigmoid")]))
        for view, offset, values in entries:
            start = view.start + offset
            feature_maps[view.tensor][0, start : start + len(values), row, column] = values
        angle = _get_angle(spec) if views.angle and not is_upright else None
        boxes.append(
            decode_boxes(spec.coding, level, np.array([[raw]]), (column, row), angle)[0, 0]
        )
    return feature_maps, np.array(boxes)


def _get_angle(spec: Spec) -> float:
    return float(decode_angle_logit(_RAW_ANGLE)) if spec.angle_coding == "sigmoid" else _RAW_ANGLE


def _create_raw_extras(spec: Spec) -> dict[str, list[float]]:
    widths = {
        field: spec.get_column_count(field, spec.head) for field in spec.head.views[0].extra_views
    }
    return {field: np.linspace(_RAW_ANGLE, 1, width).tolist() for field, width in widths.items()}


def _find_extra_views(
    head: Head, outputs: Tensors, synthetic_box: SyntheticBox, spec: Spec, box_unit: Any
) -> Head | None:
    """Adds the view of the angle, keypoints or mask weights. None if the list omits them."""
    views, level = head.views[0], min(spec.levels, key=lambda level: level.stride)
    scores = outputs[views.scores.tensor].reshape(-1, views.scores.columns)[:, views.scores.start]
    for field, raw in _create_raw_extras(spec).items():
        expected = np.array([_get_angle(spec)] if field == "angle" else raw)
        if field == "keypoints" and (keypoints := spec.keypoints):
            table = expected.reshape(1, 1, keypoints.count, -1)
            coordinates = decode_keypoints(
                keypoints, level, table[..., :2], (synthetic_box.column, synthetic_box.row)
            )[:1]
            coordinates = coordinates / (box_unit if head.normalised else 1)
            expected = np.concatenate([coordinates, sigmoid(table[..., 2:])], -1).ravel()
        matching_views = (
            replace(view, activated=field == "keypoints")
            for view, rows in _iterate_columns(outputs)
            if len(rows) == len(scores)
            and rows.shape[1] >= len(expected)
            and np.allclose(rows[scores.argmax(), : len(expected)], expected, 0.005, 0.02)
        )
        if (view := next(matching_views, None)) is None:
            return None
        views = replace(views, **{field: view})
    return replace(head, views=(views,))


def find_output_prototypes(graph: Graph, prototypes: View | None) -> View | None:
    """Returns the view of the model's output that holds `prototypes`, which may be NHWC."""
    for port in graph.outputs if prototypes else ():
        if prototypes and port.name != prototypes.tensor == graph.find_nchw_source(port.name):
            return replace(prototypes, tensor=port.name, layout="rows_by_cell")
    return prototypes


def _encode_box(spec: Spec, level: Level, x_shift: int, height_scale: float) -> list[float]:
    """Encodes a small box that is not square, so that swapped axes are detected."""
    if spec.coding in ("distances", "log_distances"):
        distances = np.array([1 + (x_shift < 0), height_scale, 1 + (x_shift > 0), 2 * height_scale])
        if spec.bins > 1:  # The two nearest bins share each distance.
            weights = 1 - np.abs(distances[:, None] - np.arange(spec.bins))
            return (
                (np.log(weights.clip(math.exp(-_SATURATED_LOGIT))) + _SATURATED_LOGIT)
                .ravel()
                .tolist()
            )
        distances *= level.stride / level.get_decode_parameters(0)[2]
        return (distances if spec.coding == "distances" else np.log(distances)).tolist()
    log_height_scale = math.log(height_scale)
    if spec.coding == "offset_exp":
        return [0.5 + x_shift / 2, 0.5, 0.8, 1.2 + log_height_scale]
    offset = 0.5 + x_shift * min(0.5 / level.centre_gain, 0.499)
    return [math.log(offset / (1 - offset)), 0.0, 0.2, 0.4 + log_height_scale]


def _iterate_columns(outputs: Tensors) -> Iterator[tuple[View, np.ndarray]]:
    """Yields each column of each output, with the values from that column onward."""
    for name, value in outputs.items():
        for columns in dict.fromkeys((1,) * (value.ndim < 3) + value.shape[-1:]):
            if value.size and value.ndim < 4 + (columns < 8) and columns <= _MAX_ROW_WIDTH:
                rows = value.astype(np.float32).reshape(-1, columns)
                for start in range(columns):
                    yield View(name, "rows", columns, start), rows[:, start:]


def _find_list_head(
    outputs: Tensors,
    synthetic_boxes: Sequence[SyntheticBox],
    boxes: np.ndarray,
    spec: Spec,
    box_unit: Any,
) -> Head | None:
    columns = list(_iterate_columns(outputs))
    for scores, values in columns:
        score_errors = np.abs(values[:, :1] - [entry.score for entry in synthetic_boxes])
        if score_errors.min(0).max() > 0.005:
            continue
        matched_rows = [
            (view, row_values[score_errors.argmin(0)])
            for view, row_values in columns
            if len(row_values) == len(values)
        ]
        box_matches = (
            (view, form, is_normalized)
            for view, row_values in matched_rows
            if row_values.shape[1] >= 4
            for form, is_normalized, corners in generate_corner_candidates(
                row_values[:, :4], box_unit
            )
            if np.allclose(corners, boxes, rtol=0.005, atol=1)
        )
        box, form, is_normalized = next(box_matches, (None, None, False))
        # With one class, a leading column of zeros is the frame index, so take the last match.
        id_views = [
            view
            for view, row_values in matched_rows
            if row_values[:, 0].tolist() == [entry.class_id for entry in synthetic_boxes]
        ]
        if box is None or form is None or not id_views:
            continue
        zero_views = (
            view
            for view, row_values in matched_rows
            if view != id_views[-1] and not row_values[:, 0].any()
        )
        frame_index = next(zero_views, None) if outputs[box.tensor].ndim == 2 else None
        views = LevelViews(box, replace(scores, activated=True), None, id_views[-1], frame_index)
        used_names, batch_size = {view.tensor for view in views}, spec.input.batch or 1
        count_names = (
            name
            for name, tensor in outputs.items()
            if name not in used_names
            and tensor.size == batch_size
            and tensor.flat[0] == len(synthetic_boxes)
        )
        return Head((views,), form, is_normalized, gridded=False, count=next(count_names, None))
    return None
