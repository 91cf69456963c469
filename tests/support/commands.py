"""Runs the command line as a user does."""

import subprocess
import sys

import numpy as np
from PIL import Image

from boxwright import demo

COMMAND = [sys.executable, "-m", "boxwright"]
PLATE = np.asarray(Image.open(demo.IMAGE))


def run_boxwright(*arguments, code=0):
    process = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == code, process.stderr
    assert "Traceback" not in process.stderr
    return process
