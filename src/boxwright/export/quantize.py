"""Exports an INT8 model, if its measured accuracy is within tolerance and it is faster."""

from __future__ import annotations

import logging
import numbers
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import onnx

from boxwright.analysis.assumptions import deduplicate_assumptions
from boxwright.analysis.probe_result import read_input_spec
from boxwright.backends.probe import Tensors
from boxwright.core.errors import Error, validate_choice
from boxwright.core.files import PathLike, atomic_write, reject_input_overwrite, reject_url
from boxwright.core.fused import METADATA_KEY
from boxwright.core.spec import Spec
from boxwright.evaluation.datasets.dataset import Dataset, ImageRecord, Label, sample_evenly
from boxwright.evaluation.datasets.reader import read_dataset
from boxwright.evaluation.evaluate import EVALUATION_CONF, detect_dataset, evaluate
from boxwright.export.float_model import load_float_onnx
from boxwright.export.int8 import Int8Model
from boxwright.inference.pipelines.host import create_input
from boxwright.loading.load import load
from boxwright.loading.model import Model, ModelOverrides
from boxwright.media.images import read_image

_log = logging.getLogger("boxwright")
MIN_IMAGES, MAX_CALIBRATION_IMAGES, MAX_EVALUATION_IMAGES = 8, 128, 500
MIN_SPEEDUP = 1.05
_SENSITIVITY_IMAGE_COUNT = 4
# Without labels, a float detection that scores between these is an ignored (crowd) label.
_MIN_IGNORED_SCORE, _MIN_LABEL_SCORE = 0.1, 0.4


@dataclass(frozen=True)
class Quantized:
    """mAP is from 0 to 1, on `pictures` images held out from calibration.

    The latencies are per frame. They are None for the target tensorrt, which the CPU cannot time.
    """

    path: Path
    float_map: float
    int8_map: float
    float_ms: float | None
    int8_ms: float | None
    int8_layers: int
    float_layers: int
    pictures: int
    is_labelled: bool

    def __str__(self) -> str:
        reference = "" if self.is_labelled else ", against the float model's own detections"
        speed = "Time it on the GPU with boxwright profile."
        if self.float_ms and self.int8_ms:
            speed = (
                f"A frame goes from {self.float_ms:.1f} to {self.int8_ms:.1f} ms "
                f"({self.float_ms / self.int8_ms:.2f}x)."
            )
        return (
            f"With {self.int8_layers} of {self.int8_layers + self.float_layers} convolutions in "
            f"INT8, mAP goes from {100 * self.float_map:.1f} to {100 * self.int8_map:.1f} on "
            f"{self.pictures} images{reference}. {speed}"
        )


@deduplicate_assumptions()
def quantize(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    max_drop: float = 1.0,
    split: str | None = None,
    images: PathLike | None = None,
    engine: str = "auto",
    target: str = "cpu",
    **overrides: Unpack[ModelOverrides],
) -> Quantized:
    """Write `output`, an .onnx file, or raise an Error with the measurements that failed.

    Args:
        dataset: As `evaluate` takes it, or a directory of unlabeled images.
        max_drop: The maximum mAP loss, in points from 0 to 100.
        engine: The backend to measure on. Run the result on the same one.
        target: cpu, or tensorrt for symmetric int8.
    """
    reject_url(output, "output")
    path = Path(output).expanduser()
    validate_choice("The output's extension", path.suffix.lower(), (".onnx",))
    if not isinstance(max_drop, numbers.Real) or not 0 <= float(max_drop) <= 100:
        raise Error(f"max_drop is {max_drop!r}; expected 0 to 100 points of mAP.")
    is_symmetric = validate_choice("target", str(target).lower(), ("cpu", "tensorrt")) == "tensorrt"
    if is_symmetric and engine == "auto":
        engine = "onnxruntime"  # It quantizes exactly as specified; other CPU kernels may saturate.
    graph = load_float_onnx(model, "quantize", overrides)
    spec = Model(model, graph, **overrides).spec
    reject_input_overwrite([path], graph.files)
    full_dataset = read_dataset(
        dataset, split, images, spec.keypoints.count if spec.keypoints else 0
    )
    calibration, held_out = _split_dataset(full_dataset, dataset)
    input_spec = replace(spec.input, size=read_input_spec(graph, spec.input.size).size)

    def generate_feeds(images: Sequence[ImageRecord]) -> Iterator[Tensors]:
        for image in images:
            yield {
                input_spec.name: create_input(
                    [read_image(image.path)] * (input_spec.batch or 1), input_spec
                )
            }

    if not full_dataset.is_labeled:
        held_out = _create_pseudo_labels(
            load(model, conf=_MIN_IGNORED_SCORE, engine=engine, **overrides), held_out
        )
    float_map = _measure_map(model, held_out, engine=engine, **overrides)
    if float_map * 100 <= min(max_drop, 1):
        raise Error(f"The float model's own mAP is {100 * float_map:.1f}. Check it with doctor.")
    int8_model = Int8Model(graph, spec.head, generate_feeds(calibration), is_symmetric)
    with tempfile.TemporaryDirectory() as directory:
        search = _LayerSearch(int8_model, spec, Path(directory), held_out, engine)
        layers, min_map = int8_model.layers, float_map - max_drop / 100
        if search.measure_map(layers) < min_map:
            _log.info("Ranking the layers by their sensitivity to INT8.")
            ranked_layers = int8_model.rank_by_sensitivity(
                [*generate_feeds(sample_evenly(calibration, _SENSITIVITY_IMAGE_COUNT))]
            )
            layers = search.select_int8_layers(ranked_layers, min_map)
        int8_path = search.write_model(layers)
        latencies: tuple[float | None, float | None] = (None, None)
        is_slow = False
        if not is_symmetric:
            detectors = load(model, engine=engine, **overrides), load(int8_path, engine=engine)
            latencies = _measure_latencies(detectors, held_out.images[0])
            is_slow = latencies[0] < latencies[1] * MIN_SPEEDUP
        counts = (len(layers), len(int8_model.layers) - len(layers), len(held_out.images))
        result = Quantized(
            path,
            float_map,
            search.measure_map(layers),
            *latencies,
            *counts,
            full_dataset.is_labeled,
        )
        if result.int8_map < min_map or is_slow:
            reason = (
                "the mAP loss exceeds max_drop" if result.int8_map < min_map else "it is no faster"
            )
            raise Error(
                f"Nothing was written, because {reason}. {result} Keep the float model, or raise "
                "--max-drop."
            )
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(int8_path.read_bytes())
    return result


def _split_dataset(full_dataset: Dataset, source: PathLike) -> tuple[list[ImageRecord], Dataset]:
    """Return a quarter of the images for calibration, and the rest for evaluation."""
    if len(full_dataset.images) < MIN_IMAGES:
        raise Error(
            f"{source} has {len(full_dataset.images)} images; expected at least {MIN_IMAGES}. "
            "Measuring one point of mAP takes several hundred."
        )
    calibration = sample_evenly(
        full_dataset.images, min(len(full_dataset.images) // 4, MAX_CALIBRATION_IMAGES)
    )
    calibration_paths = {image.path for image in calibration}
    remaining = [image for image in full_dataset.images if image.path not in calibration_paths]
    return calibration, replace(
        full_dataset, images=sample_evenly(remaining, MAX_EVALUATION_IMAGES)
    )


def _create_pseudo_labels(detector: Any, dataset: Dataset) -> Dataset:
    images = []
    for image, (_, detections) in zip(
        dataset.images, detect_dataset(detector, dataset), strict=True
    ):
        labels = [
            Label(
                class_id, (left, top, right - left, bottom - top), is_crowd=score < _MIN_LABEL_SCORE
            )
            for (left, top, right, bottom), score, class_id, _ in detections
        ]
        images.append(ImageRecord(image.path, labels))
    if all(label.is_crowd for image in images for label in image.labels):
        raise Error(
            f"The float model has no detection with a score of at least {_MIN_LABEL_SCORE} in "
            "dataset. Pass images that contain objects."
        )
    return Dataset(images, detector.labels)


def _measure_map(model: PathLike, dataset: Dataset, **options: Any) -> float:
    """Return the mean mAP over boxes, and any masks or keypoints."""
    result = evaluate(model, dataset, conf=EVALUATION_CONF, **options)
    return statistics.mean(
        score.map for score in (result.boxes, result.masks, result.keypoints) if score
    )


class _LayerSearch:
    def __init__(
        self, int8_model: Int8Model, spec: Spec, directory: Path, dataset: Dataset, engine: str
    ) -> None:
        self._int8_model, self._directory, self._dataset, self._engine = (
            int8_model,
            directory,
            dataset,
            engine,
        )
        self._spec = replace(spec, input=replace(spec.input, side_inputs=()))
        self._map_by_layer_count: dict[int, float] = {}

    def write_model(self, layers: Sequence[str]) -> Path:
        model, path = self._int8_model.build_model(layers), self._directory / "int8.onnx"
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, metadata | {METADATA_KEY: self._spec.to_json()})
        with atomic_write(path) as temporary_path:
            onnx.save(model, temporary_path)
        return path

    def measure_map(self, layers: Sequence[str]) -> float:
        if (count := len(layers)) not in self._map_by_layer_count:
            self._map_by_layer_count[count] = _measure_map(
                self.write_model(layers), self._dataset, engine=self._engine
            )
            _log.info("%d layers in INT8: mAP %.1f", count, 100 * self._map_by_layer_count[count])
        return self._map_by_layer_count[count]

    def select_int8_layers(self, ranked_layers: list[str], min_map: float) -> list[str]:
        """Double the float layer count until mAP reaches `min_map`, then bisect twice."""
        failing_count, passing_count = 0, 1
        while (
            passing_count < len(ranked_layers) - 1
            and self.measure_map(ranked_layers[passing_count:]) < min_map
        ):
            failing_count, passing_count = (
                passing_count,
                min(2 * passing_count, len(ranked_layers) - 1),
            )
        for _ in range(2):
            if (middle := (failing_count + passing_count) // 2) > failing_count:
                is_accurate = self.measure_map(ranked_layers[middle:]) >= min_map
                failing_count, passing_count = (
                    (failing_count, middle) if is_accurate else (middle, passing_count)
                )
        return ranked_layers[passing_count:] or ranked_layers


def _measure_latencies(detectors: Sequence[Any], image: ImageRecord) -> tuple[float, float]:
    """Return median milliseconds. Runs are interleaved, so that system load affects both."""
    frame, latencies = read_image(image.path), [list[float](), list[float]()]
    for _ in range(7):
        for detector, samples in zip(detectors, latencies, strict=True):
            detector(frame)
            for _ in range(3):
                start = time.perf_counter()
                detector(frame)
                samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(latencies[0]), 1e3 * statistics.median(latencies[1])
