"""Creates a Detector for a cascade or a HOG."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxwright.classic.cascade_file import Cascade
from boxwright.classic.cpu_scanner import HostScanner
from boxwright.classic.cuda_scanner import CudaScanner
from boxwright.classic.hog_file import Hog
from boxwright.classic.pipeline import ClassicPipeline
from boxwright.classic.reader import read_classic
from boxwright.classic.search import create_search_options
from boxwright.core.device import Device
from boxwright.core.errors import Error, validate_choice
from boxwright.core.geometry import validate_size
from boxwright.core.labels import read_labels
from boxwright.core.options import MAX_DETECTIONS, PostprocessOptions
from boxwright.core.selection import Selection
from boxwright.inference.detector import Detector
from boxwright.runtime.cpu import get_core_count
from boxwright.runtime.cuda import select_gpu


@dataclass(frozen=True)
class ClassicInfo:
    """A classic detector's counterpart of a Spec. Its default thresholds drop no box."""

    model: Cascade | Hog
    labels: tuple[str, ...]
    family: str
    class_count: int | None = 1
    selection: Selection = field(default=Selection(conf=0, max_det=MAX_DETECTIONS))

    def to_dict(self) -> dict[str, Any]:
        model = self.model
        summary: dict[str, Any] = {
            "kind": self.family,
            "label": self.labels[0],
            "window": model.window,
        }
        if isinstance(model, Hog):
            names = ("block", "block_stride", "cell", "bins", "gamma", "signed")
            return summary | {name: getattr(model, name) for name in names}
        return summary | {
            "stages": len(model.stages),
            "trees": len(model.nodes) // model.tree_nodes,
            "nodes_in_a_tree": model.tree_nodes,
            "tilted": model.has_tilted,
        }


def load_classic(
    source: Any, labels: Any = None, input_size: Any = None, **others: Any
) -> ClassicInfo:
    """`others` are options of networks, of which none may be set."""
    for name, value in others.items():
        if value is not None and value is not False:
            raise Error(f"{name} is an option of networks, but this is a cascade or a HOG.")
    model = read_classic(source, input_size and validate_size(input_size, "input_size"))
    if isinstance(model, Hog) and not len(model.coefficients):
        raise Error(
            f"{source if isinstance(source, Path) else 'This array'} holds no SVM coefficients, "
            "so it can find nothing. Call setSVMDetector before you save a descriptor."
        )
    stem = source.stem if isinstance(source, Path) else "object"
    names = (re.sub(r"^(haarcascade|lbpcascade|hog)_(?=.)", "", stem),)
    if labels is not None and len(provided_labels := read_labels(labels)) != 1:
        raise Error(f"A {model.family} has 1 class, but {len(provided_labels)} labels were given.")
    return ClassicInfo(model, names if labels is None else provided_labels, model.family)


def create_classic_detector(
    classic: ClassicInfo, postprocess_options: PostprocessOptions, device: Device, **options: Any
) -> Detector:
    search = create_search_options(isinstance(classic.model, Hog), **options)
    create_pipeline = functools.partial(
        ClassicPipeline, classic.model, search, postprocess_options, classic.labels
    )
    if (
        validate_choice("The device of a classic detector", device.provider, ("cpu", "cuda"))
        == "cuda"
    ):
        return Detector(
            classic, create_pipeline(functools.partial(CudaScanner, select_gpu(device))), device
        )

    def create_cpu_pipeline(streams: int) -> ClassicPipeline:
        return create_pipeline(lambda: HostScanner(max(get_core_count() // streams, 1)))

    return Detector(classic, create_cpu_pipeline(1), device, create_cpu_pipeline)
