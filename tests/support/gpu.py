"""Whether the CUDA tests run on a real GPU, and not on the fake driver."""

import os

REAL_GPU = os.environ.get("BOXWRIGHT_TEST_GPU") == "1"
