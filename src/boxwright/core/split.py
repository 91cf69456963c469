"""The schema of split.json, which describes the outputs of a split model's body."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from boxwright.core import records
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec

FORMAT_VERSION = 3  # Each version only adds roles and fields, with defaults.
MANIFEST_FILENAME, BODY_FILENAME, TAIL_FILENAME = "split.json", "body.onnx", "tail.onnx"
Role = Literal[
    "boxes",
    "scores",
    "objectness",
    "boxes and scores",
    "features",
    "angle",
    "keypoints",
    "mask_weights",
    "prototypes",
]


def is_manifest(path: Path) -> bool:
    """Case-insensitive, as a copy through another file system may change the case."""
    return path.name.lower() == MANIFEST_FILENAME


@dataclass(frozen=True)
class BoundaryTensor:
    """A body output, produced by the `op` named `node`. It needs `bits` of NPU precision."""

    name: str
    node: str
    op: str
    role: Role
    shape: tuple[int, ...]
    layout: Literal["nchw", "other"]
    activated: bool
    bits: int = 8

    @property
    def has_scores(self) -> bool:
        return self.role in ("scores", "objectness", "boxes and scores")

    def get_unbatched_shape(self, layout: str) -> tuple[int, ...]:
        """Return the shape without the batch axis, as an NPU that uses `layout` outputs it."""
        is_transposed = layout == "nhwc" and self.layout == "nchw"
        return (*self.shape[2:], self.shape[1]) if is_transposed else self.shape[1:]


@dataclass(frozen=True)
class Split:
    """`spec` is None for an unrecognized head. Its `cut`, if any, refers to `tensors`."""

    target: str | None
    input: InputSpec
    tensors: tuple[BoundaryTensor, ...]
    spec: Spec | None

    def to_json(self) -> str:
        spec = self.spec and self.spec.to_dict()
        return records.format_json(
            {"version": FORMAT_VERSION, **dataclasses.asdict(self), "spec": spec}
        )

    @classmethod
    def load(cls, manifest: Path) -> Split:
        content = records.read_json_object(manifest, "split file")
        records.validate_version(content.pop("version", None), FORMAT_VERSION, str(manifest))
        spec = content.get("spec")
        split: Split = records.deserialize_value(cls, {**content, "spec": None}, "split")
        if not isinstance(spec, dict):
            return split
        return dataclasses.replace(split, spec=Spec.from_dict(spec))
