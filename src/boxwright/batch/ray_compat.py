"""The only use of Ray's private API. Check it at each Ray upgrade."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def disable_api_server() -> AbstractContextManager[Any]:
    """Keep a head node that starts in this context from starting Ray's API server.

    Ray Data does not need that process, and Ray has no option to disable it. It queries cloud
    metadata addresses even when the dashboard and usage statistics are disabled.
    """
    return mock.patch("ray._private.node.Node.start_api_server")
