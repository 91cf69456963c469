"""Fails when Ray renames the private method that Boxwright patches, or stops calling it."""

import subprocess
import sys

from tests.support.batch_jobs import LINUX_ONLY

# It runs in a subprocess, as Ray reads its environment at import. It starts no cluster.
SCRIPT = """
from ray._private.node import Node
from boxwright.batch.ray_compat import disable_api_server

assert "start_api_server" in Node.start_head_processes.__code__.co_names
original_method = Node.start_api_server
with disable_api_server():
    assert Node.start_api_server is not original_method
assert Node.start_api_server is original_method
"""


@LINUX_ONLY
def test_a_head_node_starts_its_api_server_through_the_patched_method():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
