"""The pipeline for a TFLite file on LiteRT, which runs it whole and decodes its outputs."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from boxwright.backends.litert import LiteRtSession
from boxwright.core.errors import Error
from boxwright.core.options import PostprocessOptions
from boxwright.core.protocols import Pipeline, SerializedModel, SessionOptions
from boxwright.core.spec import Spec
from boxwright.formats.base import ModelSource
from boxwright.formats.tflite.reader import read_content
from boxwright.inference.exported_postprocessor import ResizingPostprocessor
from boxwright.inference.pipelines.host import HostPipeline, PreprocessConfig
from boxwright.inference.postprocessor import Postprocessor

_log = logging.getLogger("boxwright")


def create_litert_factory(
    source: ModelSource, spec: Spec, postprocess: PostprocessOptions, options: SessionOptions
) -> Callable[[int], Pipeline]:
    """Return a function from a stream count to a pipeline."""
    if spec.outputs is None:
        raise Error(
            f"The engine litert runs {source.path} whole, but the Spec describes only the tensors "
            "at its cut. Leave out engine, or describe its outputs with --spec."
        )
    if options.precision == "float16":
        raise Error("precision is 'float16', but the engine litert keeps the file's. Leave it out.")
    if spec.outputs.selected and spec.selection.method == "nms":
        _warn_of_fixed_nms(spec, postprocess)
    content = read_content(source.path)
    model = SerializedModel(content, compiled_format=source.format.name, path=source.path)
    config = PreprocessConfig(replace(spec.input, size=spec.input.exported_size), None)

    def create_pipeline(stream_count: int) -> Pipeline:
        session = LiteRtSession(model, options._replace(stream_count=stream_count))
        postprocessor_type = ResizingPostprocessor if spec.input.graph_resize else Postprocessor
        postprocessor = postprocessor_type(
            replace(spec, cut=None), postprocess, quantization=session.quantization
        )
        return HostPipeline(config, session, postprocessor)

    return create_pipeline


def _warn_of_fixed_nms(spec: Spec, options: PostprocessOptions) -> None:
    selection = spec.selection
    if options.iou != selection.iou or options.max_det > selection.max_det:
        _log.warning(
            "The engine litert runs the model's own NMS, with iou %g and max_det %d.",
            *(selection.iou, selection.max_det),
        )
