"""The interfaces between the layers: backends and their sessions, and pipelines and their slots."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from boxwright.core.detections import Detections
from boxwright.core.device import CPU, Device
from boxwright.core.frame import Frame
from boxwright.core.selection import Selection


@dataclass(frozen=True)
class SerializedModel:
    """A model as a backend takes it: ONNX bytes, IR's XML with its `weights`, or a compiled file.

    Attributes:
        cache_directory: This model's own, where a backend may store what it compiles.
        external_weights: The weights that the ONNX only names, as `onnx_weights` arranges.
        input_range: The smallest and the largest shape of its one input, where that varies.
        compiled_format: The format of a vendor's compiled file, which is at `path`.
    """

    content: bytes
    weights: bytes | None = None
    cache_directory: Path | None = None
    external_weights: Mapping[str, Any] = field(default_factory=dict)
    input_range: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    compiled_format: str | None = None
    path: Path | None = None

    @property
    def is_ir(self) -> bool:
        return self.weights is not None

    @property
    def format(self) -> str:
        return self.compiled_format or ("OpenVINO IR" if self.is_ir else "ONNX")


def get_axis_name(axis: int) -> str:
    """Return the name of a dynamic input axis in a serialized ONNX model."""
    return f"axis_{axis}" if axis else "batch"


class Capabilities(NamedTuple):
    """What a backend offers for one model format on one device.

    Attributes:
        memory: Where its sessions' tensors are.
        thread_safe: Whether several bindings may run at once.
        supports_streams: Whether `stream_count` divides the device among concurrent bindings.
        passes: The graph rewrites that it needs or gains from: "cpu_tuning", "static_fusion", and
            "float16" where the precision "native" must be written into the model.
    """

    memory: Literal["host", "cuda"] = "host"
    thread_safe: bool = True
    supports_streams: bool = False
    passes: frozenset[str] = frozenset()


class SessionOptions(NamedTuple):
    device: Device = CPU
    precision: str = "float32"
    stream_count: int = 1


class Binding(Protocol):
    """Runs on the same input buffers, for one thread at a time. Outputs last until the next call.

    On a CUDA device, `is_capturable` may state that a call only queues work on the inputs' stream,
    and always writes the same addresses.
    """

    def __call__(self) -> Any: ...


class Session(Protocol):
    """Maps one model's input tensors to its outputs. `name` is its backend's."""

    name: str

    def bind(self, inputs: Mapping[str, Any], static_shape: bool) -> Binding:
        """Return a binding that reads `inputs`. A `static_shape` recurs, so is worth compiling."""


class Backend(Protocol):
    """An inference runtime. `name` is the value of the `engine` option."""

    name: str

    def is_installed(self) -> bool: ...

    def get_capabilities(self, model_format: str, device: Device) -> Capabilities | None:
        """Return None if it does not run this format on this kind of device."""

    def create_session(self, model: SerializedModel, options: SessionOptions) -> Session: ...


class Slot(Protocol):
    """The buffers for one batch of frames, through the three stages."""

    def preprocess(self, frames: Sequence[Frame]) -> int:
        """Return the number of bytes that it wrote on the host, or uploaded."""

    def infer(self) -> None: ...

    def postprocess(self) -> list[Detections]: ...


class Pipeline(Protocol):
    """Creates slots. Up to `max_batch_size` frames with one shape key share a slot."""

    @property
    def backend_name(self) -> str:
        """It may change until the first frame has run."""

    @property
    def max_batch_size(self) -> int: ...

    def get_shape_key(self, frame: Frame) -> Hashable: ...

    def create_slot(self, key: Any, batch_size: int, static_shape: bool, /) -> Slot: ...


class ModelInfo(Protocol):
    """What a Spec and a classic detector have in common."""

    @property
    def family(self) -> str: ...

    @property
    def labels(self) -> tuple[str, ...]: ...

    @property
    def class_count(self) -> int | None: ...

    @property
    def selection(self) -> Selection: ...


class Recorder(Protocol):
    def record_span(self, stage: str, start: float, end: float, copied_bytes: int = 0) -> None: ...
