"""Fits a complete Spec to a model whose head is not recognized."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PIL import Image

from boxwright.analysis.body import extract_body
from boxwright.analysis.map_grids import group_maps
from boxwright.analysis.passthrough import PassthroughProbe, compute_softmax
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.formulas import sigmoid
from boxwright.core.head import Head, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec, TensorSpec
from boxwright.diagnostics.fitting import observations
from boxwright.diagnostics.fitting.geometry import BOX_CODINGS
from boxwright.diagnostics.fitting.head_fit import HeadFit, fit_head
from boxwright.diagnostics.fitting.layouts import generate_layouts
from boxwright.diagnostics.input_search import list_plausible_scalings
from boxwright.diagnostics.trials import Sample, TrialRunner
from boxwright.graph import structure
from boxwright.graph.base import Graph

_SCREENING_IMAGE_COUNT = 8
_STRETCHED_CODINGS = ("prior_exp", "sigmoid_exp")  # SSD and Darknet train on stretched images.


class UnknownHeadFitter:
    """`layouts` is empty if the model has no feature maps that can hold boxes and scores."""

    def __init__(self, graph: Graph, input_spec: InputSpec, class_count: int | None) -> None:
        names = [] if structure.has_decoder(graph) else structure.find_head_maps(graph)
        self._probe_result = ProbeResult(graph, input_spec, names)
        shapes = {name: value.shape for name, value in self._probe_result.feature_maps.items()}
        layouts = [*generate_layouts(group_maps(shapes, input_spec.size), input_spec)]
        self.layouts = [item for item in layouts if item.class_count == class_count] or layouts

    def create_runner(self, samples: list[Sample], engine: str) -> TrialRunner:
        """Returns a runner that outputs the tensors of every layout."""
        probe_result = self._probe_result
        body = extract_body(self.layouts[0], probe_result.graph, probe_result, frame_shaped=False)
        subgraph = replace(body.subgraph, outputs=list(probe_result.feature_maps))
        return TrialRunner(probe_result.graph.extract(subgraph), samples, engine)

    def fit_spec(self, runner: TrialRunner) -> HeadFit:
        screenings = {
            input_spec: self._screen_layouts(runner, input_spec)
            for input_spec in list_plausible_scalings(self._probe_result.input_spec)
        }
        input_spec = max(screenings, key=lambda key: max(screenings[key].values(), default=-1))
        layouts = list(screenings[input_spec])
        if not layouts:
            return fit_head([], [], [])
        rows = observations.collect_observations(
            functools.partial(runner.compute_feature_maps, input_spec),
            layouts,
            [sample.pixels for sample in runner.samples],
        )
        fit = fit_head(layouts, rows, BOX_CODINGS)
        return fit._replace(spec=fit.spec and self._complete_spec(fit.spec, input_spec))

    def _screen_layouts(self, runner: TrialRunner, input_spec: InputSpec) -> dict[Spec, float]:
        """Returns the layouts whose scores are sparse, and the sum of their best scores."""
        totals = dict.fromkeys(self.layouts, 0.0)
        for sample in runner.samples[:_SCREENING_IMAGE_COUNT]:
            warp = observations.create_warp(sample.size, input_spec.size)
            frame, _ = observations.render_warp(
                Image.fromarray(sample.pixels), warp, input_spec.size
            )
            feature_maps = runner.compute_feature_maps(input_spec, frame)
            for layout in list(totals):
                level_scores = observations.compute_scores(layout, feature_maps)
                totals[layout] += max(float(scores.max()) for scores in level_scores) ** 2
                if not observations.are_scores_sparse(level_scores):
                    del totals[layout]
        return totals

    def _complete_spec(self, spec: Spec, input_spec: InputSpec) -> Spec:
        level, has_priors = spec.levels[0], not str(spec.coding).startswith(("offset", "sigmoid"))
        keypoints = spec.keypoints
        if keypoints and has_priors:
            keypoints = replace(
                keypoints, gain=level.centre_gain, offset=level.cell_centre, by_anchor=True
            )
        fit: Any = "stretch" if spec.coding in _STRETCHED_CODINGS else "centre"
        outputs, shapes = self._find_output_head(spec), self._probe_result.output_shapes
        spec = replace(
            spec,
            input=replace(input_spec, fit=fit, pad=0.0 if has_priors else input_spec.pad),
            outputs=outputs,
            output_tensors=tuple(
                TensorSpec(name, shapes.get(name, shape))
                for name, shape, _ in self._probe_result.graph.outputs
            ),
            keypoints=keypoints,
            family="fitted",
        )
        is_resizable = input_spec.resizable
        return (
            spec.with_origin("probed", "layout", "coding", "anchors")
            .with_origin("assumed", "channels", "fit", *["keypoints"] * bool(keypoints))
            .with_origin("assumed" if is_resizable else "read", "size")
        )

    def _find_output_head(self, spec: Spec) -> Head | None:
        """Locates the cut's values in the model's outputs, which a Decoder is given."""
        probe, size = PassthroughProbe(self._probe_result), spec.input.size
        box_counts = {level.get_grid_size(size): level.boxes_per_cell for level in spec.levels}
        levels = []
        for views in spec.head.views:
            fields: dict[str, Any] = {}
            for field, view in views.to_dict().items():
                width = spec.get_column_count(field, spec.head)
                fields[field] = probe.find_view(view, width, box_counts)
                is_activatable = field in ("scores", "objectness") or (
                    field == "box" and spec.coding == "sigmoid_square"
                )
                if fields[field] is None and is_activatable and not views.background:
                    fields[field] = probe.find_view(view, width, box_counts, sigmoid)
            if views.background and fields["scores"] is None:
                del fields["background"]
                fields["scores"] = _find_softmax_view(
                    views.scores, functools.partial(probe.find_view, box_counts=box_counts)
                )
            if None in fields.values():
                return None
            levels.append(LevelViews(**fields))
        head = replace(spec.head, views=tuple(levels))
        return head if probe.get_grid_order(head.tensor_names) == list(box_counts) else None


def _find_softmax_view(scores: View, find_view: Callable[..., View | None]) -> View | None:
    view = find_view(replace(scores, start=0), scores.columns, activation=compute_softmax)
    return view and replace(view, start=view.start + scores.start)
