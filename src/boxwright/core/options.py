"""A detector's postprocessing options: the caller's arguments over the Spec's defaults."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from boxwright.core.errors import Error, validate_positive_int
from boxwright.core.protocols import ModelInfo
from boxwright.core.spec import MAX_CLASSES

Classes = Iterable[int | str] | int | str
MAX_DETECTIONS = 1_000_000


@dataclass(frozen=True)
class PostprocessOptions:
    """Validated options. `classes` is None to keep all classes."""

    conf: float
    iou: float
    max_det: int
    classes: frozenset[int] | None
    agnostic: bool
    multi_label: bool


def create_postprocess_options(
    spec: ModelInfo,
    conf: float | None = None,
    iou: float | None = None,
    max_det: int | None = None,
    classes: Classes | None = None,
    agnostic: bool | None = None,
    multi_label: bool | None = None,
) -> PostprocessOptions:
    defaults = spec.selection
    max_det = defaults.max_det if max_det is None else max_det
    return PostprocessOptions(
        _validate_fraction("conf", defaults.conf if conf is None else conf),
        _validate_fraction("iou", defaults.iou if iou is None else iou),
        validate_positive_int("max_det", max_det, MAX_DETECTIONS),
        None if classes is None else _resolve_class_ids(classes, spec),
        defaults.agnostic if agnostic is None else agnostic,
        defaults.multi_label if multi_label is None else multi_label,
    )


def _validate_fraction(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise Error(f"{name} is {value!r}; expected a number from 0 to 1.")
    return float(value)


def _resolve_class_ids(classes: Classes, spec: ModelInfo) -> frozenset[int]:
    class_count = spec.class_count or len(spec.labels) or MAX_CLASSES
    class_ids: set[int] = set()
    for name in (
        classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    ):
        text = str(name).strip()
        ids = []
        if isinstance(name, str):
            ids = [i for i, label in enumerate(spec.labels) if label == text]
            ids = ids or [i for i, label in enumerate(spec.labels) if label.lower() == text.lower()]
        if not ids and text.isdecimal() and int(text) < class_count:
            ids = [int(text)]
        if not ids:
            label_preview = ", ".join(spec.labels[:12]) + ", ..." * (len(spec.labels) > 12)
            raise Error(
                f"The model has no class {name!r}; expected an id from 0 to {class_count - 1}"
                + (
                    f", or a label: {label_preview}."
                    if label_preview
                    else ". To use names, pass --labels."
                )
            )
        class_ids.update(ids)
    return frozenset(class_ids)
