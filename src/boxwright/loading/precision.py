"""A loaded model's body in float16, converted once and cached."""

from __future__ import annotations

from boxwright.core.errors import Error
from boxwright.core.protocols import SerializedModel
from boxwright.loading.model import Model


def get_float16_body(source: Model, body: SerializedModel, is_required: bool) -> SerializedModel:
    """Unless float16 `is_required`, a quantized body is returned as it is."""
    if body.is_ir:
        raise Error("precision is 'float16', but only ONNX is converted. For IR, use 'native'.")

    def convert_body() -> tuple[SerializedModel, None]:
        import onnx

        from boxwright.graph.onnx_graph import serialize_onnx
        from boxwright.graph.structure import is_quantized
        from boxwright.passes.float16 import convert_to_float16

        if not is_required and is_quantized(source.graph):
            return body, None
        model = onnx.ModelProto.FromString(body.content)
        return serialize_onnx(*convert_to_float16(model, body.external_weights, source.spec)), None

    # The body's own cache entry identifies it. The input Spec decides the ranges that are measured.
    key = (
        "float16",
        body.cache_directory and body.cache_directory.name,
        source.spec.input,
        is_required,
    )
    return source.get_or_build(key, convert_body)[0]
