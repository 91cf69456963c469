"""bw.doctor: checks a model, its preprocessing and its decoding on a few sample images."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from boxwright.analysis.hints import Hints
from boxwright.analysis.overrides import apply_fit, apply_options
from boxwright.analysis.probe_result import DEFAULT_SIZE, read_input_spec
from boxwright.analysis.side_inputs import resolve_side_inputs
from boxwright.core.errors import Error, UnknownHeadError, validate_positive_int
from boxwright.core.files import PathLike
from boxwright.core.geometry import FRAME_SIZED_FITS
from boxwright.core.input_spec import InputSpec
from boxwright.core.labels import parse_metadata_labels, read_labels
from boxwright.core.spec import Spec
from boxwright.diagnostics import tensor_checks
from boxwright.diagnostics.findings import Diagnosis, Finding, RankedAnswer
from boxwright.diagnostics.fitting.assumed_anchors import can_fit_anchors, fit_anchors
from boxwright.diagnostics.fitting.unknown_head import UnknownHeadFitter
from boxwright.diagnostics.head_search import search_head, select_head_by_fit
from boxwright.diagnostics.input_search import InputSpecSearch
from boxwright.diagnostics.size_search import SizeSearchResult, search_size
from boxwright.diagnostics.trials import Sample, TrialRunner
from boxwright.evaluation.class_mapping import map_class_ids
from boxwright.evaluation.datasets.dataset import Dataset, sample_evenly
from boxwright.evaluation.datasets.reader import read_dataset
from boxwright.formats.registry import load_graph
from boxwright.graph.base import Graph
from boxwright.inference.pipelines.host import create_input
from boxwright.loading.model import Model, ModelOverrides, probe_input_spec
from boxwright.loading.resolve import resolve_model
from boxwright.media.images import read_image

_TENSOR_CHECK_IMAGE_COUNT, _MAX_IMAGE_COUNT = 4, 1000
_log = logging.getLogger("boxwright")


def doctor(
    model: PathLike,
    pictures: PathLike | Iterable[PathLike],
    *,
    most_pictures: int = 24,
    engine: str = "auto",
    **overrides: Unpack[ModelOverrides],
) -> Diagnosis:
    """Returns the findings and the best-ranked Spec. `overrides` are the options now in use.

    Args:
        pictures: Files, directories or globs, or a labeled dataset as `evaluate` accepts.
        most_pictures: The maximum number of images to use.
    """
    most_pictures = validate_positive_int("most_pictures", most_pictures, _MAX_IMAGE_COUNT)
    sources = [pictures] if isinstance(pictures, str | os.PathLike) else list(pictures)
    try:
        loaded_model, findings = _load_and_check_labels(model, overrides)
    except Error as cause:
        # An error that the options cause is not the head's.
        if not isinstance(cause, UnknownHeadError) and _infer_default_spec(model, overrides):
            raise
        return _diagnose_unknown_head(model, sources, most_pictures, engine, overrides, cause)
    spec = loaded_model.spec
    if spec.fusion or loaded_model.path is None:
        raise Error(
            "model is a fused model, a split directory or a Spec; expected the original model. "
            "To check an NPU's outputs, pass --dump."
        )
    dataset = _load_dataset(sources, spec.keypoints.count if spec.keypoints else 0)
    samples = _load_samples(dataset, spec, most_pictures)
    graph = loaded_model.graph
    # The size comes first, because a smaller one makes every later trial faster.
    size_result = search_size(graph, spec, samples, engine)
    if size_result.findings:
        loaded_model = Model(model, quiet=True, spec=(spec := size_result.spec))
    runner = TrialRunner(loaded_model.get_prepared_model(False).serialized, samples, engine)

    frames = [sample.get_frame(0) for sample in samples[:_TENSOR_CHECK_IMAGE_COUNT]]
    feature_maps = [
        {
            name: value.copy()
            for name, value in runner.compute_feature_maps(spec.input, frame).items()
        }
        for frame in frames
    ]
    head, activation_findings = tensor_checks.correct_activations(spec, spec.head, feature_maps)
    spec = replace(spec, cut=head) if spec.cut else replace(spec, outputs=head)
    default_spec = _infer_default_spec(model, overrides) or spec
    # The user's box coding and anchors may select another family, with its own preprocessing.
    hinted_spec = _infer_default_spec(model, overrides, "box_coding", "anchors") or default_spec
    search = InputSpecSearch(runner, spec, hinted_spec.input)
    spec, fit, head_ranking = search.spec, None, list[RankedAnswer]()
    # For a YOLO head, search_head fits anchors to the labels, which are the stronger evidence.
    is_unlabeled = samples[0].ground_truth is None or spec.coding == "prior_exp"
    if is_unlabeled and can_fit_anchors(spec, default_spec):
        fit = fit_anchors(runner, spec, default_spec)
    if fit and fit.spec and fit.report:
        spec, head_findings = select_head_by_fit(
            runner, spec, default_spec, fit.spec, fit.report.certainty
        )
    else:
        spec, head_findings, head_ranking = search_head(runner, spec, default_spec)
    if spec.coding == default_spec.coding != hinted_spec.coding and spec.input == hinted_spec.input:
        spec = replace(spec, input=default_spec.input, family=default_spec.family)
    corrected_spec, tensor_findings = _check_tensors(graph, spec, spec.input, frames)
    spec = corrected_spec or spec

    doubts = list(search.doubts)
    if fit and fit.spec is None:
        doubts += [f"The anchors are not verified. {doubt}" for doubt in fit.doubts]
    elif fit and head_findings:
        doubts += fit.doubts
    if not runner.compute_evidence(spec, len(samples), 2).any():
        doubts = [
            "Nothing was found in these images, however they were fed. Give ones with objects."
        ]
    all_findings = [
        *findings,
        *activation_findings,
        *tensor_findings,
        *search.findings,
        *head_findings,
    ]
    unique_findings = tuple({finding.fault: finding for finding in all_findings}.values())
    ranking = (*search.ranking, *head_ranking)
    diagnosis = Diagnosis(
        spec, unique_findings, ranking, tuple(doubts), len(samples), fit.report if fit else None
    )
    if search.findings and not size_result.findings:
        # Wrong preprocessing may have hidden the objects from the first search.
        return _add_size_result(diagnosis, search_size(graph, spec, samples, engine))
    return _add_size_result(diagnosis, size_result._replace(spec=spec))


def _add_size_result(diagnosis: Diagnosis, result: SizeSearchResult) -> Diagnosis:
    return replace(
        diagnosis,
        spec=result.spec,
        findings=diagnosis.findings + result.findings,
        ranking=diagnosis.ranking + result.ranking,
        doubts=diagnosis.doubts + result.doubts,
    )


def _load_dataset(sources: list[PathLike], keypoint_count: int) -> Dataset:
    if not sources:
        raise Error("pictures is empty; expected images that contain objects, ideally 12 or more.")
    datasets = [read_dataset(source, keypoint_count=keypoint_count) for source in sources]
    images = [replace(image, labels=[]) for dataset in datasets for image in dataset.images]
    return Dataset(images) if datasets[1:] else datasets[0]


def _load_samples(dataset: Dataset, spec: Spec, max_count: int) -> list[Sample]:
    model_ids: dict[int, int] = {}
    try:
        dataset_ids = map_class_ids(spec, dataset) if dataset.is_labeled else ()
        model_ids = {int(dataset_id): model_id for model_id, dataset_id in enumerate(dataset_ids)}
    except Error as cause:
        _log.warning("Ignoring the dataset's labels. %s", cause)
    labeled_images = [
        image
        for image in dataset.images
        if any(label.class_id in model_ids for label in image.labels)
    ]
    samples = []
    for image in sample_evenly(labeled_images or dataset.images, max_count):
        frame = read_image(image.path)
        labels = image.get_pixel_labels(frame.size)
        labels = [
            replace(label, class_id=model_ids[label.class_id])
            for label in labels
            if label.class_id in model_ids
        ]
        samples.append(Sample(frame, labels if labeled_images else None))
    return samples


def _load_and_check_labels(
    model: PathLike, overrides: ModelOverrides
) -> tuple[Model, list[Finding]]:
    provided_labels = overrides.get("labels")
    names, origin = () if provided_labels is None else read_labels(provided_labels), "were given"
    try:
        loaded_model = Model(model, quiet=True, **overrides)
    except Error:
        if not names:
            raise
        loaded_model = Model(model, quiet=True, **{**overrides, "labels": None})  # type: ignore[arg-type]
    if not names and loaded_model.path and loaded_model.spec.origins.get("labels") != "given":
        names, origin = (
            parse_metadata_labels(loaded_model.graph.metadata.get("names", "")),
            "are in its metadata",
        )
    if not names or loaded_model.spec.class_count in (None, len(names)):
        return loaded_model, []
    message = (
        f"The model has {loaded_model.spec.class_count} classes, but {len(names)} labels {origin}. "
        "Give one for each class, in the order used in training."
    )
    return loaded_model, [Finding("label_count", "sure", message)]


def _infer_default_spec(
    model: PathLike, overrides: ModelOverrides, *kept_options: str
) -> Spec | None:
    """Returns the inferred Spec, ignoring all overrides but box_tensors and `kept_options`."""
    try:
        options: Any = {name: overrides.get(name) for name in ("box_tensors", *kept_options)}
        return Model(model, quiet=True, **options).spec
    except Error:
        return None


def _check_tensors(
    graph: Graph, spec: Spec | None, input_spec: InputSpec, frames: list[Any]
) -> tuple[Spec | None, list[Finding]]:
    """Runs the uncut model, and checks its tensors' values."""
    fit = "stretch" if input_spec.fit in FRAME_SIZED_FITS else input_spec.fit
    size = DEFAULT_SIZE if input_spec.fit == "native" else input_spec.size
    input_spec = replace(input_spec, size=read_input_spec(graph, size).size, fit=fit)
    inputs = [create_input([frame] * (input_spec.batch or 1), input_spec) for frame in frames]
    monitored_names = tensor_checks.list_overflow_candidates(graph)
    with np.errstate(all="ignore"):
        runs = tensor_checks.run_uncut_model(graph, input_spec, inputs, monitored_names)
    findings = [
        *tensor_checks.check_overflow(graph, runs, monitored_names),
        *tensor_checks.check_double_sigmoid(graph, runs),
    ]
    if spec and spec.outputs and not findings:
        head, findings = tensor_checks.correct_activations(spec, spec.outputs, runs)
        spec = replace(spec, outputs=head)
        findings = findings or [*tensor_checks.check_output_scores(graph, spec, runs)]
    return spec, findings


def _diagnose_unknown_head(
    model: PathLike,
    sources: list[PathLike],
    max_image_count: int,
    engine: str,
    overrides: ModelOverrides,
    cause: Error,
) -> Diagnosis:
    """Fits a Spec to a model that analysis rejected with `cause`, or else raises `cause`."""
    try:
        graph = load_graph(resolve_model(model))
        resolve_side_inputs(graph)
        input_spec = probe_input_spec(graph, overrides)
    except Error:
        raise cause from None
    images = sample_evenly(_load_dataset(sources, 0).images, max_image_count)
    samples = [Sample(read_image(image.path), None) for image in images]
    # A numeric fault may be the reason that the head is not recognized.
    frames = [sample.get_frame(0) for sample in samples[:_TENSOR_CHECK_IMAGE_COUNT]]
    if findings := _check_tensors(graph, None, input_spec, frames)[1]:
        return Diagnosis(None, tuple(findings), pictures=len(frames))
    label_source = overrides.get("labels")
    labels = () if label_source is None else read_labels(label_source)
    fitter = UnknownHeadFitter(graph, input_spec, len(labels) or None)
    if not fitter.layouts:
        raise cause
    runner = fitter.create_runner(samples, engine)
    spec, report, doubts = fitter.fit_spec(runner)
    if spec is None or report is None:
        message = "The head is not recognized, and these images do not determine it."
        finding = Finding("unknown_head", "sure", message)
        return Diagnosis(None, (finding,), (), doubts, len(samples), report)
    search = InputSpecSearch(runner, spec, spec.input, has_family=False)
    hints = Hints(input_size=spec.input.size if overrides.get("input_size") else None)
    spec = search.spec.with_origin("probed", "divisor", "mean_std")
    spec = apply_options(apply_fit(spec, overrides.get("fit")), hints, labels)
    message = (
        f"The head is not recognized. It fits the coding {spec.coding}, with "
        f"{spec.class_count} class(es) on strides {[level.stride for level in spec.levels]}."
    )
    diagnosis = Diagnosis(
        spec,
        (Finding("unknown_head", report.certainty, message),),
        tuple(replace(answer, is_current=False) for answer in search.ranking),
        (*doubts, *search.doubts),
        len(samples),
        report,
    )
    return _add_size_result(diagnosis, search_size(graph, spec, samples, engine))
