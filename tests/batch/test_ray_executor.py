"""--ray on real clusters that listen on loopback."""

import ipaddress
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from boxwright import demo
from boxwright.batch.ray_cluster import LOOPBACK_ONLY
from tests.support.batch_jobs import (
    LINUX_ONLY,
    interrupt_job,
    read_files,
    run_job,
    start_job,
    wait_for_journal,
)
from tests.support.gpu import REAL_GPU

pytestmark = LINUX_ONLY
TWO_NODE_SCRIPT = """
import sys
from ray.cluster_utils import Cluster
from boxwright.batch.ray_compat import disable_api_server
with disable_api_server():
    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=1, num_gpus=1)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def ray_environment():
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a socket's path.
        yield os.environ | {"RAY_TMPDIR": directory, "RAY_USAGE_STATS_ENABLED": "0"}


def assert_loopback_only(process):
    """Also assert that no API server runs. Return the descendants of `process`."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    hosts = set()
    for member in [psutil.Process(process.pid), *descendants]:
        with suppress(psutil.NoSuchProcess):
            assert not any(argument.endswith("dashboard.py") for argument in member.cmdline())
            for connection in member.net_connections():
                addresses = filter(None, (connection.laddr, connection.raddr))
                hosts |= {address.ip.removeprefix("::ffff:") for address in addresses}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts
    return descendants


def find_workers(cluster):
    workers = set()
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            workers |= {process} if process.name().startswith("ray::MapWorker") else set()
    return workers


def test_two_nodes_resume_a_job_and_restart_killed_workers(
    archive, get_expected_files, ray_environment
):
    arguments = [archive, "--out", "results.jsonl"]
    interrupt_job(signal.SIGKILL, *arguments, journal_bytes=5_000)
    env = ray_environment | LOOPBACK_ONLY | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    env["RAY_AUTH_MODE"] = "token"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODE_SCRIPT], env=env, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        journal_bytes = Path(".results.jsonl.journal").stat().st_size
        with start_job(*arguments, "--resume", "--ray", address, env=env) as job:
            wait_for_journal(job, journal_bytes + 10_000)  # Part of the long video is done.
            workers = find_workers(cluster)
            node_pids = {worker.ppid() for worker in workers}
            for worker in workers:
                worker.kill()
            while not find_workers(cluster) - workers:
                assert job.poll() is None, "the job ended before its workers were killed"
                time.sleep(0.2)
            assert_loopback_only(cluster)
            output = job.communicate()[0]
        # The node only declares a GPU, so a worker that is assigned to it reports an error.
        with start_job(demo.IMAGE, "--ray", "auto", "--device", "cuda", env=env) as gpu_job:
            gpu_output = gpu_job.communicate()[0]
    assert gpu_job.returncode == 0 if REAL_GPU else "Error: A worker on" in gpu_output, gpu_output
    assert len(node_pids) == 2 and "2 Ray workers" in output and "Traceback" not in output, output
    assert job.returncode == 1 and "a1.jpg" in output and "Warning" not in output
    assert read_files() == get_expected_files("results.jsonl")


def test_sigint_stops_a_local_cluster_and_its_job_resumes_without_ray(
    archive, get_expected_files, ray_environment
):
    arguments = [archive, "--out", "results.parquet", "--every", 2]
    with start_job(
        *arguments, "--ray", "local", env=ray_environment, start_new_session=True
    ) as job:
        wait_for_journal(job, 3_000)
        job.send_signal(signal.SIGSTOP)  # Otherwise the job could end during the inspection.
        descendants = assert_loopback_only(job)
        os.killpg(job.pid, signal.SIGINT)  # A terminal signals the whole process group.
        job.send_signal(signal.SIGCONT)
        output = job.communicate()[0]
    assert job.returncode == 130 and "Traceback" not in output, output
    survivors = psutil.wait_procs(descendants, 1, None)[1]
    assert not [process for process in survivors if process.name() in ("raylet", "gcs_server")]
    assert pq.read_table("results.parquet").num_rows
    run_job(*arguments, "--resume")
    assert read_files() == get_expected_files("results.parquet", "--every", 2)
