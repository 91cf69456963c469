"""Infers the Spec of a graph."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from boxwright.analysis import families, resizing, selection
from boxwright.analysis.assumptions import FIT_COMMAND
from boxwright.analysis.families.family import Family, HeadTraits
from boxwright.analysis.hints import Hints
from boxwright.analysis.layout_checks import LayoutMatch
from boxwright.analysis.level_matching import match_levels
from boxwright.analysis.main_head import find_main_head_maps
from boxwright.analysis.overrides import assign_anchors, get_default_center_gain
from boxwright.analysis.preprocessing import probe_preprocessing
from boxwright.analysis.probe_result import ProbeResult, infer_input_scale, read_input_spec
from boxwright.analysis.uncut import analyze_uncut_model
from boxwright.core.errors import Error
from boxwright.core.geometry import Size
from boxwright.core.head import Head, Keypoints, Level, View
from boxwright.core.input_spec import GraphResize, InputSpec
from boxwright.core.labels import parse_metadata_labels
from boxwright.core.selection import Selection
from boxwright.core.spec import Origin, Spec, TensorSpec
from boxwright.graph import structure
from boxwright.graph.base import Graph


def analyze_graph(graph: Graph, hints: Hints) -> tuple[Spec, ProbeResult]:
    """Returns the inferred Spec. `hints` only resolve ambiguities; they override nothing here."""
    declared_input = read_input_spec(graph, hints.input_size)
    resize = resizing.probe_resize(graph, declared_input)
    if resize is None:
        return _infer_spec(graph, hints)
    is_static = resize.input_size is not None
    try:
        spec, probe_result = _infer_spec(resizing.copy_without_resize(graph, resize), hints, resize)
    except Error:
        # A detection list in input pixels can be read without modeling the resize.
        spec, probe_result = _infer_spec(graph, hints)
        if spec.cut or resizing.are_boxes_restored(graph, spec, resize) is False:
            raise
        return _apply_resize_fit(spec, graph, declared_input, resize), probe_result
    if probe_result.box_unit != resize.network_size:
        is_restored = True
    elif spec.cut and not declared_input.resizable:
        is_restored = False  # The tail's boxes matched in network pixels.
    else:
        probed_is_restored = resizing.are_boxes_restored(graph, spec, resize)
        is_restored = (
            declared_input.resizable and is_static
            if probed_is_restored is None
            else probed_is_restored
        )
    if is_restored and is_static and spec.cut is None:
        spec, probe_result = _infer_spec(graph, hints)
        return _apply_resize_fit(spec, graph, declared_input, resize), probe_result
    resize = replace(resize, restores_boxes=is_restored)
    size_origin: Origin = "assumed" if declared_input.resizable and is_static else "probed"
    spec = spec.with_origin(size_origin, "size", input=replace(spec.input, graph_resize=resize))
    return _apply_resize_fit(spec, graph, declared_input, resize), probe_result


def _apply_resize_fit(
    spec: Spec, graph: Graph, declared_input: InputSpec, resize: GraphResize
) -> Spec:
    """Adopts the graph's fit, unless it only scales an input that the caller must fit first."""
    input_spec, size = spec.input, resize.input_size
    if size and (declared_input.resizable or _have_same_aspect(size, resize.network_size)):
        return spec
    if resize.fit == "stretch" and spec.head.views[0].angle:
        return spec
    pad, preprocessing = input_spec.pad, None
    if resize.fit != "stretch":
        width, height = resize.network_size
        preprocessing = probe_preprocessing(graph, declared_input, size or (width, height // 2))
    if preprocessing and preprocessing.pad_value is not None:
        gains, biases = input_spec.compute_gain_and_bias()
        pad = float(np.clip((preprocessing.pad_value - biases[1]) / gains[1], 0, 255).round())
    return spec.with_origin("probed", "fit", input=replace(input_spec, fit=resize.fit, pad=pad))


def _have_same_aspect(first: Size, second: Size) -> bool:
    return math.isclose(first[0] * second[1], first[1] * second[0], rel_tol=0.005)


def _infer_spec(
    graph: Graph, hints: Hints, removed_resize: GraphResize | None = None
) -> tuple[Spec, ProbeResult]:
    input_spec = read_input_spec(graph, hints.input_size)
    preprocessing = probe_preprocessing(graph, input_spec, input_spec.size)
    if preprocessing and preprocessing.transform is None:
        raise resizing.create_geometry_error(input_spec)
    input_spec, is_scale_read = infer_input_scale(graph, input_spec, preprocessing)
    feature_maps, prototypes = structure.substitute_prototypes(
        graph, structure.find_head_maps(graph)
    )
    probe_result = ProbeResult(
        graph, input_spec, () if structure.has_decoder(graph) else feature_maps, preprocessing
    )
    labels = parse_metadata_labels(graph.metadata.get("names", ""))
    hints = replace(hints, class_count=len(labels) or hints.class_count)
    raw_specs = (match(probe_result, hints) for match in families.RAW_MATCHERS)
    spec = next(filter(None, raw_specs), None) or _analyze_cut(probe_result, hints, prototypes)
    if removed_resize and removed_resize.input_size and not (spec and spec.outputs):
        spec = _analyze_restored_cut(probe_result, hints, prototypes, removed_resize) or spec
    spec = spec or _analyze_main_head(probe_result, hints, prototypes)
    spec = spec or analyze_uncut_model(probe_result, hints)

    spec = spec.with_origin("assumed", "channels", "fit", "mean_std")
    if input_spec.channels == "grey" or (preprocessing and preprocessing.channels):
        spec = spec.with_origin("read" if input_spec.channels == "grey" else "probed", "channels")
    if preprocessing and preprocessing.subtracts_mean and preprocessing.mean.min() > 0:
        spec = spec.with_origin("probed", "mean_std")
    if spec.input.is_padded and any(
        side_input.holds == "scales_yx" for side_input in input_spec.side_inputs
    ):
        # A tail that only divides by the scales cannot undo centered padding.
        fit: Any = "top_left" if spec.head.views[0].angle else "stretch"
        spec = replace(spec, input=replace(spec.input, fit=fit))
    spec = spec.with_origin("read" if is_scale_read else "assumed", "divisor")
    is_size_dynamic = input_spec.resizable or None in graph.inputs[0].shape[1:]
    is_size_dynamic &= "imgsz" not in graph.metadata
    spec = spec.with_origin("assumed" if is_size_dynamic else "read", "size")
    if labels and spec.class_count in (None, len(labels)):
        spec = spec.with_origin("read", "labels", labels=labels)
    shapes = {**probe_result.shapes, **probe_result.output_shapes}
    tensors = tuple(TensorSpec(name, shapes.get(name, shape)) for name, shape, _ in graph.outputs)
    return replace(spec, output_tensors=tensors), probe_result


def _analyze_restored_cut(
    probe_result: ProbeResult, hints: Hints, prototype_name: str | None, resize: GraphResize
) -> Spec | None:
    """Analyzes a tail that scales boxes to `resize.input_size`. Sets `probe_result.box_unit`."""
    assert resize.input_size is not None
    probe_result.box_unit = tuple(np.divide(resize.network_size, resize.input_size))
    spec = _analyze_cut(probe_result, hints, prototype_name)
    if spec and spec.outputs and spec.outputs.normalised:
        return replace(spec, outputs=replace(spec.outputs, normalised=False))
    probe_result.box_unit = probe_result.input_spec.size
    return None


def _analyze_main_head(
    probe_result: ProbeResult, hints: Hints, prototype_name: str | None
) -> Spec | None:
    """Analyzes a model that also outputs auxiliary heads. Narrows `probe_result.feature_maps`."""
    all_maps = probe_result.feature_maps
    names, is_structural = find_main_head_maps(probe_result)
    if not names:
        return None
    probe_result.feature_maps = {name: all_maps[name] for name in names}
    if spec := _analyze_cut(probe_result, hints, prototype_name):
        return spec.with_origin("read" if is_structural else "assumed", "head")
    probe_result.feature_maps = all_maps
    return None


def _analyze_cut(
    probe_result: ProbeResult, hints: Hints, prototype_name: str | None
) -> Spec | None:
    """Returns the Spec of a model that can be cut at its head's feature maps, or None."""
    graph, prototypes = probe_result.graph, None
    if prototype_name in probe_result.feature_maps:
        prototypes = View(
            prototype_name, "planes", probe_result.feature_maps[prototype_name].shape[1]
        )
    if not probe_result.feature_maps:
        return None
    matches, is_layout_assumed = match_levels(probe_result, hints, prototypes)
    if not matches:
        return None
    first_match = matches[0]
    graph_selection = selection.read_selection(
        graph, structure.find_tail_nodes(graph, list(probe_result.feature_maps))
    )
    if graph_selection is None and graph.metadata.get("end2end") == "True":
        graph_selection = Selection("top_k", multi_label=True)
    levels, box_fit = tuple(match.box_fit.level for match in matches), first_match.box_fit
    strides = tuple(level.stride for level in levels)
    is_top_k = graph_selection is not None and graph_selection.method == "top_k"
    traits = HeadTraits(probe_result, first_match, strides, is_top_k, hints)
    family = _match_family(traits)
    if family is None:
        return None
    origins: dict[str, Origin] = {
        "layout": "assumed" if is_layout_assumed else "probed",
        "coding": "probed" if box_fit.coding else "assumed",
        **({"selection": "read"} if graph_selection else {}),
    }
    if family.anchors and levels[0].anchors:
        origins["anchors"] = "probed"
    elif family.anchors:
        levels, origins["anchors"] = _resolve_anchors(levels, family, graph, hints)
    elif box_fit.coding is None:
        levels = tuple(replace(level, cell_centre=family.cell_centre) for level in levels)
    if first_match.keypoints or first_match.candidate.views.angle:
        is_probed = first_match.decodes_extra or (
            not first_match.keypoints and box_fit.form != "coded"
        )
        origins["keypoints" if first_match.keypoints else "angle"] = (
            "probed" if is_probed else "assumed"
        )
    if family.root_scores:
        origins["scores"] = "assumed"
    origins |= family.get_origins(probe_result)

    has_root_scores = family.root_scores or first_match.root_scores
    cut_head = Head(
        tuple(match.candidate.views for match in matches),
        root_scores=has_root_scores,
        prototypes=prototypes,
    )
    dense_head = replace(
        cut_head,
        prototypes=selection.find_output_prototypes(graph, prototypes),
        views=tuple(match.outputs for match in matches),
        box_form=box_fit.form,
        normalised=box_fit.is_normalized,
        reduced_bins=box_fit.is_reduced,
        root_scores=has_root_scores and first_match.outputs.objectness is not None,
    )
    is_output = set(dense_head.tensor_names) <= {port.name for port in graph.outputs}
    is_logit = first_match.decodes_extra or (box_fit.form == "coded" and family.angle_is_logit)
    # No head describes a tail that decodes its boxes or its extras, but not both.
    is_uniformly_decoded = first_match.decodes_extra == (box_fit.form != "coded") or not (
        first_match.keypoints or first_match.decodes_extra
    )
    spec = Spec(
        family.create_input_spec(probe_result),
        first_match.candidate.class_count,
        levels,
        box_fit.coding or family.coding,
        first_match.candidate.bin_count,
        cut_head,
        dense_head if is_output and is_uniformly_decoded else None,
        selection=graph_selection or Selection(),
        family=family.name,
        origins=origins,
        keypoints=_resolve_keypoints(first_match, family, graph),
        angle_coding="sigmoid" if first_match.candidate.views.angle and is_logit else "radians",
    )
    if is_output:
        return spec
    spec = selection.probe_selection(spec, probe_result, graph_selection is not None)
    family = _match_family(replace(traits, is_end_to_end=spec.selection.method == "top_k"))
    return replace(spec, family=family.name) if family else spec


def _match_family(traits: HeadTraits) -> Family | None:
    return next(filter(None, (match(traits) for match in families.GRID_MATCHERS)), None)


def _resolve_keypoints(match: LayoutMatch, family: Family, graph: Graph) -> Keypoints | None:
    """Six raw columns may be two keypoints or three. Only the metadata distinguishes them."""
    keypoints, width = match.keypoints, match.candidate.extra_width
    if keypoints is None or match.decodes_extra:
        return keypoints
    if graph.metadata.get("kpt_shape", "").replace(" ", "") == f"[{width // 2},2]":
        keypoints = Keypoints(width // 2, 2)
    return replace(keypoints, **family.keypoints)


def _resolve_anchors(
    levels: tuple[Level, ...], family: Family, graph: Graph, hints: Hints
) -> tuple[tuple[Level, ...], Origin]:
    """Takes a raw head's anchors from the hints, else unused constants, else the family."""
    gain = get_default_center_gain(family.coding or "sigmoid_exp")
    levels = tuple(
        replace(level, centre_gain=family.center_gains.get(level.stride, gain)) for level in levels
    )
    if hints.anchors:
        return assign_anchors(levels, hints.anchors), "given"
    anchors_per_cell, strides = levels[0].boxes_per_cell, sorted(level.stride for level in levels)
    for name, value in graph.find_unused_constants().items():
        if (
            "anchor" in name.lower()
            and value.size == len(levels) * anchors_per_cell * 2
            and value.min() > 0
        ):
            sizes = value.reshape(len(levels), anchors_per_cell, 2).astype(float)
            if sizes.max() < strides[-1]:  # Training code stores anchors in cell units.
                sizes *= np.array(strides)[:, None, None]
            return assign_anchors(levels, tuple(map(tuple, sizes.reshape(-1, 2).tolist()))), "read"
    if any(len(family.anchors[level.stride]) != anchors_per_cell for level in levels):
        raise Error(
            f"anchors is required: the head has {anchors_per_cell} anchors per cell on "
            f"strides {strides}, and neither the file nor the family defines them. "
            f"Pass {anchors_per_cell * len(levels)} (width, height) pairs with --anchors, or "
            f"fit them with {FIT_COMMAND}."
        )
    return tuple(
        replace(level, anchors=family.anchors[level.stride]) for level in levels
    ), "assumed"
