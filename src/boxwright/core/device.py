"""A device, parsed once from the `device` option."""

from __future__ import annotations

import re
from typing import NamedTuple

from boxwright.core.errors import Error

_CUDA_PROVIDERS = ("cuda", "tensorrt")


class Device(NamedTuple):
    """`name` is the option in lower case, and `provider` is its first word.

    `kind` is cuda for both CUDA providers, and otherwise equals `provider`: cpu, gpu (Intel), npu,
    hailo, edgetpu, delegate (LiteRT's), or the name of another ONNX Runtime provider. `ordinal` is
    None where `name` has none.
    """

    name: str
    kind: str
    provider: str
    ordinal: int | None

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def is_intel(self) -> bool:
        return self.kind in ("gpu", "npu")

    def __str__(self) -> str:
        return self.name


def parse_device(text: object) -> Device:
    """Parse a name such as cpu, cuda:1, GPU.0 or CoreMLExecutionProvider."""
    name = str(text).lower().replace("executionprovider", "")
    if not (match := re.fullmatch(r"([^:.]+)(?:[:.]([0-9]{1,9}))?", name)):
        raise Error(f"There is no device {name!r}; expected a name such as cpu, cuda or cuda:1.")
    provider, index = match.groups()
    kind = "cuda" if provider in _CUDA_PROVIDERS else provider
    return Device(name, kind, provider, None if index is None else int(index))


CPU = parse_device("cpu")
