"""Creates the detectors that run on a CUDA device."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import cast

from boxwright.backends.registry import create_session
from boxwright.backends.tensorrt_runtime import TensorRtPlan
from boxwright.core.errors import Error
from boxwright.core.fused import NETWORK_INPUT
from boxwright.core.geometry import FRAME_SIZED_FITS
from boxwright.core.options import PostprocessOptions
from boxwright.core.protocols import (
    Pipeline,
    SerializedModel,
    SessionOptions,
)
from boxwright.core.spec import Spec
from boxwright.formats.tensorrt_engine import TENSORRT_ENGINE, read_engine_header
from boxwright.inference.pipelines.cuda import MAX_BATCH_SIZE, CudaPipeline
from boxwright.inference.pipelines.fused import FusedOutputParser, validate_fused_options
from boxwright.inference.pipelines.fused_cuda import FusedCudaPipeline
from boxwright.inference.pipelines.host import PreprocessConfig
from boxwright.inference.postprocessor import Postprocessor
from boxwright.loading.model_cache import ModelCache
from boxwright.runtime.cuda import select_gpu

_MIN_DYNAMIC_SIDE = 32


def with_input_range(model: SerializedModel, config: PreprocessConfig) -> SerializedModel:
    """Return `model` with the range of input shapes that `config` can produce."""
    input_spec = config.input_spec
    smallest = largest = input_spec.size
    if input_spec.fit in FRAME_SIZED_FITS:
        smallest, largest = (_MIN_DYNAMIC_SIDE,) * 2, (max(input_spec.size),) * 2
    elif config.size_multiple:
        smallest = (
            min(config.size_multiple, input_spec.size[0]),
            min(config.size_multiple, input_spec.size[1]),
        )
    min_shape = input_spec.get_shape(smallest, input_spec.batch or 1)
    max_shape = input_spec.get_shape(largest, input_spec.batch or MAX_BATCH_SIZE)
    return replace(model, input_range=(min_shape, max_shape))


def create_engine_file_pipeline(
    path: Path,
    spec: Spec,
    postprocess_options: PostprocessOptions,
    options: SessionOptions,
    frame_shaped: bool,
) -> Pipeline:
    plan, gpu = _load_engine_file(path, options), select_gpu(options.device)
    if spec.fusion:
        validate_fused_options(fusion := spec.fusion, postprocess_options)
        expected = [*(fusion.get_frame_shapes(1) if fusion.frame_format else [NETWORK_INPUT])]
        _validate_input_names(path, plan, [*expected, *fusion.threshold_inputs])
        return FusedCudaPipeline(FusedOutputParser(spec, postprocess_options), plan, gpu)
    if len(plan.inputs) > 1:
        _validate_input_names(path, plan, [spec.input.name])
    # The engine's own port overrides the Spec: builders rename it, and change its type and batch.
    ((name, port),) = plan.inputs.items()
    if port.dtype.name not in ("float32", "float16", "uint8") or len(port.max_shape) != 4:
        raise Error(
            f"{path} takes {port.dtype} {list(port.max_shape)}; expected a batch of images in "
            "float32, float16 or uint8. Check that this is the right file."
        )
    min_batch_size, max_batch_size = port.min_shape[0], port.max_shape[0]
    batch = None if min_batch_size == 1 < max_batch_size else min_batch_size
    input_spec = replace(spec.input, name=name, dtype=port.dtype.name, batch=batch)  # type: ignore[arg-type]
    multiple = max([_MIN_DYNAMIC_SIDE, *(level.stride for level in spec.levels)])
    smallest = input_spec.get_shape((multiple, multiple), min_batch_size)
    accepts_any_size = all(low <= n for low, n in zip(port.min_shape, smallest, strict=True))
    follows_frame = frame_shaped and input_spec.resizable and accepts_any_size and bool(spec.levels)
    config = PreprocessConfig(input_spec, multiple if follows_frame else None)
    return CudaPipeline(
        config,
        plan,
        Postprocessor(spec, postprocess_options),
        gpu,
        min(max_batch_size, MAX_BATCH_SIZE),
    )


def _validate_input_names(path: Path, plan: TensorRtPlan, expected: list[str]) -> None:
    if set(plan.inputs) != set(expected):
        raise Error(
            f"{path} has the inputs {list(plan.inputs)}; its Spec expects {expected}. Give the "
            "Spec of the model that it was built from, or load that model."
        )


def _load_engine_file(path: Path, options: SessionOptions) -> TensorRtPlan:
    header = read_engine_header(path)
    select_gpu(options.device)  # A missing GPU is no fault of the engine's.
    model = SerializedModel(
        path.read_bytes()[header.plan_offset :],
        cache_directory=ModelCache(path, lambda: [path]).get_entry("compiled"),
        compiled_format=TENSORRT_ENGINE.name,
    )
    try:
        return cast(TensorRtPlan, create_session("auto", model, options))
    except Error as cause:
        built_by = header.own_fields.get("built_by")
        raise Error(
            f"{path}: {cause} {f'It was built by {built_by}. ' if built_by else ''}An engine needs "
            "the TensorRT version and the GPU architecture that it was built for. Build it again "
            "on this machine, or load its ONNX."
        ) from cause
