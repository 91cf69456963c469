"""A run's progress, and whether its results may replace an earlier run's."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from boxwright.reporting.results import SourceName


def get_source_key(source: SourceName) -> str:
    """Return a name for `source` that does not depend on the working directory."""
    text = os.fspath(source)
    return text if "://" in text else os.path.abspath(text)  # noqa: PTH100


@dataclass
class RunState:
    """The job updates this while it runs, and the output reads it when it is closed.

    Attributes:
        settings_digest: Identifies the model and the options.
        is_resumable: A journal holds the results, so an unfinished output needs no other copy.
        owns_output: Any existing output is an earlier part of this same job.
        is_stopped: A signal ended the run between two frames.
        is_aborted: An exception ended the run.
        last_frame_indices: The frame index of each source's last result.
    """

    settings_digest: str = ""
    is_resumable: bool = False
    owns_output: bool = False
    has_missing_sources: bool = False
    is_stopped: bool = False
    is_aborted: bool = False
    failed_sources: set[SourceName] = field(default_factory=set)
    last_frame_indices: dict[SourceName, int] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return not (self.is_stopped or self.is_aborted)

    @property
    def is_complete(self) -> bool:
        return self.is_finished and not (self.has_missing_sources or self.failed_sources)

    @property
    def needs_partial_copy(self) -> bool:
        """Whether results that replace nothing would otherwise be lost with the journal."""
        return self.is_finished or not self.is_resumable

    def may_replace(self, read_last_frame_indices: Callable[[], Mapping[str, int] | None]) -> bool:
        """Whether this run has a result for everything that the earlier output has one for.

        `read_last_frame_indices` returns the earlier output's last frame index by source key, or
        None if it is unreadable. It is called only after a source was missing or failed.
        """
        if self.is_aborted:
            return False
        if self.is_complete or self.owns_output:
            return True
        if self.is_stopped or (previous_indices := read_last_frame_indices()) is None:
            return False
        frame_indices = {
            get_source_key(source): index for source, index in self.last_frame_indices.items()
        }
        failed_keys = set(map(get_source_key, self.failed_sources))
        return all(
            key in frame_indices and (key not in failed_keys or frame_indices[key] >= index)
            for key, index in previous_indices.items()
        )
