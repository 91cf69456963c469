"""Logs the assumed Spec fields that affect a model's boxes."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec

FIT_COMMAND = "boxwright doctor MODEL PHOTOS -o spec.json"

_log = logging.getLogger("boxwright")
# Models of one family differ in these fields, so an assumption about them is a warning.
_UNCERTAIN_FIELDS = {
    "anchors": "its anchors, which are only the family's published defaults (--anchors)",
    "family": "its cell origin and preprocessing, as no known family has this head (--spec)",
    "head": "which of its heads is the main one (--spec)",
    "coding": "its box coding (--box-coding)",
    "layout": "the order of its columns (--labels, --spec)",
    "size": "its input size (--input-size)",
    "divisor": "its pixel scale (--spec)",
    "variant": "its preprocessing, as its weights contradict the family's pixel scale (--spec)",
}
_FITTED_FIELDS = frozenset({"anchors", "family", "size"})
_DECODING_FIELDS = {"scores": "score", "keypoints": "keypoint", "angle": "angle"}
_logged_messages: ContextVar[set[str] | None] = ContextVar("logged_messages", default=None)


@contextmanager
def deduplicate_assumptions() -> Iterator[None]:
    """Logs each distinct message once, for a command that loads one model several times."""
    token = _logged_messages.set(set())
    try:
        yield
    finally:
        _logged_messages.reset(token)


def log_assumptions(spec: Spec) -> None:
    """Emits one record: WARNING if a field is uncertain, and INFO for a family's conventions."""
    assumed = {field for field, origin in spec.origins.items() if origin == "assumed"}
    if "anchors" not in spec.origins:  # A head without anchors has only one coding in use.
        assumed.discard("coding")
    uncertain = [text for field, text in _UNCERTAIN_FIELDS.items() if field in assumed]
    conventions = [
        text for field, text in _describe_input_spec(spec.input).items() if field in assumed
    ]
    conventions += [
        f"its {name} decoding" for field, name in _DECODING_FIELDS.items() if field in assumed
    ]
    message = ", ".join(uncertain + conventions) + " (--spec)" * bool(conventions)
    logged_messages = _logged_messages.get()
    if message and message not in (logged_messages or ()):
        level = logging.WARNING if uncertain else logging.INFO
        remedy = f" To fit them to your images, run {FIT_COMMAND}." * bool(assumed & _FITTED_FIELDS)
        _log.log(level, "Read as %s. Assumed: %s.%s", spec.family, message, remedy)
    if logged_messages is not None:
        logged_messages.add(message)


def _describe_input_spec(input_spec: InputSpec) -> dict[str, str]:
    is_standardized = any(input_spec.mean) or set(input_spec.std) != {1}
    mean, std = (
        "/".join(f"{value:.3g}" for value in values) for values in (input_spec.mean, input_spec.std)
    )
    return {
        "channels": f"{input_spec.channels.upper()} channels",
        "mean_std": f"mean {mean} and std {std}" if is_standardized else "no mean or std",
        "fit": f"fit {input_spec.fit}" + f" with pad {input_spec.pad:g}" * input_spec.is_padded,
    }
