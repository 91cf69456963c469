"""Builds a fused model into the contents of a TensorRT engine file."""

from __future__ import annotations

import logging
from contextlib import nullcontext

from boxwright.backends.tensorrt_builder import build_plan, load_tensorrt
from boxwright.core.device import parse_device
from boxwright.core.errors import Error
from boxwright.core.fused import NETWORK_INPUT
from boxwright.core.protocols import SerializedModel
from boxwright.core.spec import Spec
from boxwright.formats.tensorrt_engine import pack_engine
from boxwright.runtime.cuda import Gpu, select_gpu

_log = logging.getLogger("boxwright")


def find_build_gpu() -> Gpu | None:
    """Return the GPU to build for. None means every GPU that TensorRT-RTX supports."""
    tensorrt = load_tensorrt()
    try:
        return select_gpu(parse_device("cuda"))
    except Error as cause:
        if tensorrt.is_rtx:
            return None
        raise Error(f"{tensorrt.label} builds only on the GPU that will run it. {cause}") from cause


def build_engine_file(serialized: SerializedModel, spec: Spec, gpu: Gpu | None) -> list[bytes]:
    tensorrt, fusion = load_tensorrt(), spec.fusion
    assert fusion is not None and fusion.batch is not None
    shapes = {NETWORK_INPUT: spec.input.get_shape(fusion.canvas or spec.input.size, fusion.batch)}
    built_by = f"{tensorrt.label} for {gpu.name if gpu else 'RTX GPUs'}"
    _log.info("Building the engine: %s.", built_by)
    with gpu or nullcontext():
        plan = build_plan(tensorrt, serialized, shapes, for_current_gpu=gpu is not None)
    return pack_engine(plan, spec, tensorrt.name, built_by)
