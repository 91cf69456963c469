"""The description of a model file format."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from boxwright.graph.base import Graph


class ModelFormat(NamedTuple):
    """`matches` takes the path of a file that exists.

    Attributes:
        name: As backends and messages name it.
        load_graph: None where the file has no graph to analyze.
        list_companions: Its other files, where they are found without loading a graph. Otherwise
            the graph lists them.
        default_device: For a file that runs on one kind of device only.
        converts_to: The name of the format that backends receive, where `load_graph` converts it.
        read_spec_fields: Returns what the model's files declare, in the form of a Spec file. The
            user's options override it. A partial Spec overrides the result of analysis, and a
            complete one replaces analysis. It is called on every load, so it must be fast.
    """

    name: str
    matches: Callable[[Path], bool]
    load_graph: Callable[[Path], Graph] | None = None
    list_companions: Callable[[Path], list[Path]] = lambda _: []
    default_device: str = "cpu"
    converts_to: str | None = None
    read_spec_fields: Callable[[Path], dict[str, Any]] = lambda _: {}


class ModelSource(NamedTuple):
    path: Path
    format: ModelFormat

    def list_files(self) -> list[Path]:
        """Return the files that the model is read from, `path` first. Some may be optional."""
        if self.format.load_graph:
            return self.format.load_graph(self.path).files
        return [self.path, *self.format.list_companions(self.path)]
