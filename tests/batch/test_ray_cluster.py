"""Worker resources and cluster addresses."""

import socket

import pytest

import boxwright as bw
from boxwright import demo
from boxwright.batch.ray_cluster import compute_worker_resources
from boxwright.core.device import parse_device
from tests.support.batch_jobs import LINUX_ONLY, run_job


@pytest.mark.parametrize(
    ("device", "worker_count", "expected"),
    [
        ("cpu", None, (3, 8, 0)),
        ("cpu", 7, (7, 2, 0)),
        ("cpu", 48, (48, 0.5, 0)),
        ("cuda", None, (4, 0, 1)),
        ("tensorrt", 12, (12, 0, 0.333)),
    ],
)
def test_workers_reserve_the_resource_of_their_device(device, worker_count, expected):
    nodes = [{}, {"CPU": 8}, {"CPU": 16, "GPU": 4}]
    assert compute_worker_resources(nodes, parse_device(device), worker_count) == expected
    with pytest.raises(bw.Error, match="needs a GPU"):
        compute_worker_resources([{"CPU": 8}], parse_device("cuda"), worker_count)


@LINUX_ONLY
def test_an_unreachable_address_is_rejected():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        with pytest.raises(bw.Error, match="No Ray cluster answers"):
            run_job(demo.IMAGE, "--ray", address)
