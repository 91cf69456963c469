"""Describes the postprocessing that converts a model's outputs to boxes."""

from __future__ import annotations

from collections.abc import Iterator

from boxwright.core.head import Head, View
from boxwright.core.spec import Spec


def describe_postprocessing(spec: Spec, head: Head) -> Iterator[str]:
    views, selection = head.views[0], spec.selection

    def format_activation(name: str, view: View) -> str:
        return name if view.activated else f"sigmoid({name})"

    if views.background:
        yield "score = the best class's share of a softmax over the classes and no object."
        if views.objectness:
            score = f"score * {format_activation('objectness', views.objectness)}"
            yield f"Then score = {f'sqrt({score})' if head.root_scores else score}."
    elif not views.class_id:
        factors = [format_activation("objectness", views.objectness)] if views.objectness else []
        score = " * ".join([*factors, format_activation("best class score", views.scores)])
        score = f"sqrt({score})" if head.root_scores else score
        yield f"score = {score}{', where sigmoid(v) = 1 / (1 + exp(-v))' * ('sigmoid' in score)}."
    if head.peaks_only:
        yield "Keep a score only if it is the maximum of the 3x3 cells around it, for its class."
    yield f"Keep boxes that score above {selection.conf:g}."
    if head.box_form == "coded":
        yield from _describe_box_decoding(spec, head)
    if head.selected:
        yield "The model has already dropped duplicates. Do not run NMS."
    elif selection.method == "top_k":
        yield f"Keep the best {selection.max_det}. This model needs no NMS."
    else:
        yield f"NMS: drop a box whose IoU with a better one of its class passes {selection.iou:g}."
    if views.angle and not head.selected:
        yield "The boxes are rotated about their centres, so overlaps are those of polygons."
    if views.keypoints and head.box_form == "coded" and (keypoints := spec.keypoints):
        unit = "anchor width" if keypoints.by_anchor else "stride"
        origin = "the prior's centre"
        if keypoints.by_box:
            unit, origin = "box width", "box left"
        elif keypoints.offset is not None:
            origin = f"(cell x + {keypoints.offset:g}) * stride"
        yield f"keypoint x = x * {keypoints.gain:g} * {unit} + {origin}."
    if head.prototypes:
        yield "A mask is where, inside its box, the weighted prototypes sum to more than zero."
    inverse_step = "Subtract the padding, and divide" if spec.input.fit == "centre" else "Divide"
    if not spec.input.has_frame_coordinates(head):
        yield f"{inverse_step} by the scale of the resize, to reach the image's own pixels."
    yield "boxwright.Decoder does all of this for you."


def _describe_priors(spec: Spec, has_offsets: bool) -> Iterator[str]:
    for level in spec.levels:
        priors = []
        for index, (width, height) in enumerate(level.anchors):
            x, y = level.centres[index] if level.centres else (level.cell_centre,) * 2
            priors.append(f"{width:g}x{height:g}" + f" at offset ({x:g}, {y:g})" * has_offsets)
        if priors:
            yield f"Anchors at stride {level.stride}: {', '.join(priors)}."
        cell_width, cell_height = level.get_cell_size(spec.input.size)
        if (cell_width, cell_height) != (level.stride, level.stride):
            yield (
                f"That grid spans the input, so use {cell_width:g} across and {cell_height:g} "
                "down as its stride."
            )


def _describe_box_decoding(spec: Spec, head: Head) -> Iterator[str]:
    box = head.views[0].box

    def format_sigmoid(name: str) -> str:
        return name if box.activated or spec.coding == "offset_exp" else f"sigmoid({name})"

    first_level = spec.levels[0]
    center = f"(cell x + {first_level.cell_centre:g}) * stride"
    unit = "anchor width" if first_level.anchors else "stride"
    if spec.coding in ("distances", "log_distances"):
        if spec.get_bin_count(head) > 1:
            yield "A distance is the sum, over its bins, of the bin's number times its softmax."
        distance = "distance left" if spec.coding == "distances" else "exp(distance left)"
        yield f"left = {center} - {distance} * {unit}, and likewise for the other sides."
        return
    if spec.coding in ("prior_exp", "prior_linear"):
        size = f"{'exp' * (spec.coding == 'prior_exp')}(tw * {first_level.size_gain:g})"
        if len({(level.cell_centre, level.centres) for level in spec.levels}) > 1:
            center = "(cell x + prior offset) * stride"
        yield f"centre x = {center} + tx * {first_level.centre_gain:g} * {unit}, and likewise y."
        yield f"width = {size} * {unit}, and likewise height."
        yield from _describe_priors(spec, has_offsets="prior offset" in center)
        return
    gains = {level.centre_gain for level in spec.levels}
    gain = f"{gains.pop():g}" if len(gains) == 1 else "gain"
    offset = (
        format_sigmoid("tx") if gain == "1" else f"({format_sigmoid('tx')} - 0.5) * {gain} + 0.5"
    )
    yield f"centre x = ({offset} + cell x) * stride, and likewise y."
    size = f"(2 * {format_sigmoid('tw')})^2" if spec.coding == "sigmoid_square" else "exp(tw)"
    yield f"width = {size} * {unit}, and likewise height."
    for level in spec.levels:
        if level.anchors:
            sizes = ", ".join(f"{width:g}x{height:g}" for width, height in level.anchors)
            gain_note = f"; gain {level.centre_gain:g}" * (gain == "gain")
            yield f"Anchors at stride {level.stride}: {sizes}{gain_note}."
