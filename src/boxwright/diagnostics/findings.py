"""The result types of `doctor`. Their field names are JSON keys."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from boxwright.core.head import Anchors
from boxwright.core.spec import Spec

Fault = Literal[
    "channels",
    "scale",
    "mean_std",
    "padding",
    "box_coding",
    "anchors",
    "doubled_sigmoid",
    "missing_sigmoid",
    "crushed_scores",
    "fp16_overflow",
    "label_count",
    "input_size",
    "unknown_head",
]
Certainty = Literal["sure", "likely", "possible"]


@dataclass(frozen=True)
class Finding:
    fault: Fault
    certainty: Certainty
    message: str


@dataclass(frozen=True)
class RankedAnswer:
    """One candidate answer to a question. `evidence` is a fraction of the best answer's."""

    question: str
    answer: str
    evidence: float
    is_current: bool
    is_chosen: bool


@dataclass(frozen=True)
class FitReport:
    """The head that shifted and scaled images support, whether or not the Spec adopts it.

    Attributes:
        anchors: (width, height) in input pixels, in the order of the Spec's levels.
        agreement: The median IoU of two boxes for one object, from different cells or warps.
        anchor_error: The relative standard error of `anchors`, from two halves of the images.
        image_count: The number of images that gave evidence.
    """

    certainty: Certainty
    coding: str
    anchors: Anchors
    agreement: float
    anchor_error: float
    image_count: int


@dataclass(frozen=True)
class Diagnosis:
    """`spec` is the best-ranked Spec, or None if the head is neither recognized nor fitted.

    `doubts` describe the questions that the images could not decide.
    """

    spec: Spec | None
    findings: tuple[Finding, ...]
    ranking: tuple[RankedAnswer, ...] = ()
    doubts: tuple[str, ...] = ()
    pictures: int = 0
    fit: FitReport | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "healthy": not self.findings,
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "ranking": [dataclasses.asdict(answer) for answer in self.ranking],
            "doubts": self.doubts,
            "pictures": self.pictures,
            "fit": self.fit and dataclasses.asdict(self.fit),
            "spec": self.spec and self.spec.to_dict(),
        }
