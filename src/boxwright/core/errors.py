"""Boxwright's exception types, and the argument checks that raise them."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any

from boxwright.core.imports import import_without_gc
from boxwright.core.redaction import redact_text


class Error(Exception):
    """An invalid argument, file or environment. The message gives the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        # Any path or option that a message quotes may be a URL with credentials.
        super().__init__(redact_text(str(message)))


class UnknownHeadError(Error):
    """The model runs, but its outputs match no known head."""


def validate_choice[T](name: str, value: T, choices: Collection[T]) -> T:
    """Return `value` if it is in `choices`. The error message calls it `name`."""
    if value not in list(choices):
        raise Error(f"{name} is {value!r}; expected one of: {', '.join(map(str, choices))}.")
    return value


def validate_positive_int(name: str, value: Any, maximum: int) -> int:
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= maximum:
        raise Error(f"{name} is {value!r}; expected an integer from 1 to {maximum:,}.")
    return int(value)


def summarize_exception(cause: BaseException) -> str:
    """Return the last line of the message, which runtimes print below a C++ stack trace."""
    if getattr(cause, "strerror", None):
        return str(cause.strerror)  # type: ignore[attr-defined]
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    return lines[-1][:300].rstrip(".") if lines else type(cause).__name__


def import_optional(module: str, remedy: str) -> Any:
    """Import an optional dependency. On failure, raise an Error that ends with `remedy`."""
    try:
        return import_without_gc(module)
    except ImportError as cause:
        raise Error(
            f"This needs {module}, which failed to import ({summarize_exception(cause)}). {remedy}"
        ) from cause


def format_install_hint(extra: str) -> str:
    return f'Install the {extra} extra: pip install ".[{extra}]" in a checkout of Boxwright.'
