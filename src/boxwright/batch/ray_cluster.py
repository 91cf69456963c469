"""Starts or joins a Ray cluster, and divides its resources among workers."""

from __future__ import annotations

import logging
import math
import os
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from boxwright.batch.ray_compat import disable_api_server
from boxwright.core.device import Device
from boxwright.core.errors import Error, format_install_hint, import_optional, summarize_exception

_CONNECT_TIMEOUT_SECONDS = 5
# Despite its name, this applies on every OS. It makes all Ray processes listen on loopback.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class WorkerResources(NamedTuple):
    worker_count: int
    cpus_per_worker: float
    gpus_per_worker: float


def compute_worker_resources(
    nodes: Sequence[Mapping[str, float]], device: Device, worker_count: int | None
) -> WorkerResources:
    """The default is one worker per GPU, or per node, as one detector saturates a node's cores."""
    resource = "GPU" if device.is_cuda else "CPU"
    counts = [node[resource] for node in nodes if node.get(resource)]
    if not counts:
        raise Error(
            f"--device {device} needs a {resource}, but the Ray cluster has none. "
            "Add a node that has one, or choose another device."
        )
    if device.is_cuda:
        worker_count = worker_count or int(sum(counts))
        return WorkerResources(worker_count, 0, _divide_resource(1, worker_count / sum(counts)))
    min_cpu_count = min(counts)
    slot_count = sum(int(count // min_cpu_count) for count in counts)
    worker_count = worker_count or slot_count
    cpus_per_worker = _divide_resource(min_cpu_count, worker_count / slot_count)
    return WorkerResources(worker_count, cpus_per_worker, 0)


def _divide_resource(total: float, worker_count: float) -> float:
    """Ray accepts integers, or fractions below 1."""
    per_worker = total / math.ceil(worker_count)
    return math.floor(per_worker) or math.floor(per_worker * 1000) / 1000


def list_live_nodes(ray: Any) -> list[Mapping[str, float]]:
    """Return the resources of each node that is alive."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield the `ray` module. The address "local" starts a cluster, which ends with the context."""
    is_local = address == "local"
    if address not in ("local", "auto"):
        _validate_address(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Every job would log an error about how Ray Data itself passes arguments to its actors.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if is_local:
        os.environ.update(LOOPBACK_ONLY)  # Ray reads it at import.
        # This excludes the machine's other users, and Ray writes no token to the home directory.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    ray = import_optional("ray", format_install_hint("ray"))
    import_optional("ray.data", format_install_hint("ray"))
    try:
        try:
            with disable_api_server() if is_local else nullcontext():
                ray.init(
                    address, include_dashboard=False, logging_level="ERROR", log_to_driver=False
                )
        except Exception as cause:  # Ray's errors share no base class.
            raise Error(
                f"Cannot use Ray at {address}: {summarize_exception(cause)}. "
                "Check it with: ray status."
            ) from cause
        # It would log its execution plan, and a traceback for each failure that Boxwright reports.
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        yield ray
    finally:
        ray.shutdown()


def _validate_address(address: str) -> None:
    """Fail fast on an unreachable address, which Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65_535:
        raise Error(
            f"--ray is {address!r}; expected local, auto, or the head node's HOST:PORT. "
            "Run the command on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError) as cause:
        raise Error(
            f"No Ray cluster answers at {address}: {summarize_exception(cause)}. "
            "Start it, or use --ray local."
        ) from cause
