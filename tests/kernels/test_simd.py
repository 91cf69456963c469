"""Portability of the SIMD kernels."""

import json
import os
import subprocess
import sys

import numpy as np

import boxwright as bw
from tests.support.cascades import (
    create_texture,
    generate_cascade_xml,
    write_cascade,
)

PORTABILITY_SCRIPT = """
import sys, numpy, boxwright
from llvmlite import binding
from boxwright.kernels.cpu import cascade, hog, simd
image = numpy.load(sys.argv[1])
for model, options in ((sys.argv[2], {}), (sys.argv[3], {"hit_threshold": -9})):
    print(boxwright.load(model, **options)(image).xyxy.tolist())
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("cortex-a57")
for kernel in (cascade.scan_band, hog.scan_band):
    module = binding.parse_assembly(*kernel.inspect_llvm().values())
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    assert simd.LANES == 8 and ".4s" in arm.emit_assembly(module)
"""


def test_kernels_run_on_generic_cpu_and_compile_for_arm(tmp_path):
    image, path = (
        create_texture(140, 150),
        write_cascade(tmp_path, generate_cascade_xml("tilted", nodes=2)),
    )
    np.save(tmp_path / "image.npy", image)
    np.save(svm := tmp_path / "svm.npy", np.random.default_rng(0).normal(0, 0.1, 3781))
    generic_cpu = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "BOXWRIGHT_CACHE": tmp_path,
    }
    command = [sys.executable, "-c", PORTABILITY_SCRIPT, tmp_path / "image.npy", path, svm]
    process = subprocess.run(command, env=os.environ | generic_cpu, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = [bw.load(path)(image), bw.load(svm, hit_threshold=-9)(image)]
    assert [*map(json.loads, process.stdout.splitlines())] == [e.xyxy.tolist() for e in expected]
    assert all(map(len, expected))
