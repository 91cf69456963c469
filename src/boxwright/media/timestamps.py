"""Maps a video's timestamps, which may restart, to seconds from its first frame."""

from __future__ import annotations

_MAX_REORDER_SECONDS = 1.0
_GAP_FRAME_PERIODS = 1.5


class FrameClock:
    """Returns non-decreasing times. A forward gap is elapsed time, so it is preserved."""

    def __init__(self, frame_period: float) -> None:
        self.frame_period = frame_period
        self._last_timestamp: float | None = None
        self._offset = 0.0
        self.seconds = -frame_period
        self.has_gap = False

    def advance_to(self, timestamp: float | None, is_key_frame: bool) -> float:
        """Return the time of the next frame, whose `timestamp` is in seconds."""
        next_seconds = self.seconds + self.frame_period
        if timestamp is None:
            self.seconds = next_seconds
            return next_seconds
        # A small decrease at a non-key frame is jitter, which must not shift the later frames.
        tolerance = 0 if is_key_frame else _MAX_REORDER_SECONDS
        if self._last_timestamp is None or timestamp < self._last_timestamp - tolerance:
            self._offset = next_seconds - timestamp
        seconds = max(timestamp + self._offset, self.seconds)
        self.has_gap |= seconds - self.seconds > _GAP_FRAME_PERIODS * self.frame_period
        self._last_timestamp, self.seconds = timestamp, seconds
        return seconds
