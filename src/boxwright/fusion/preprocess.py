"""Builds the graph from a raw frame to the body's input."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from boxwright.core.formulas import HALF, WEIGHT_ONE, compute_resize_taps, convert_color
from boxwright.core.fused import NETWORK_INPUT
from boxwright.core.geometry import LetterboxTransform, Size
from boxwright.core.pixel_formats import FORMATS, compute_color_matrix
from boxwright.fusion.plan import FusionPlan
from boxwright.graph.builder import GraphBuilder, Value, concatenate

Taps = tuple[Any, Any, Any]  # Lower source indices, upper indices, and the upper pixels' weights.
_PIXELS_PER_BLOCK = 16


def build_preprocess_graph(plan: FusionPlan) -> onnx.ModelProto:
    builder, input_spec, fusion = GraphBuilder("pre", plan.opset), plan.spec.input, plan.fusion
    planes = plan.add_frame_inputs(builder)
    transform, pixel_format = plan.compute_transform(planes[0]), FORMATS[fusion.frame_format or ""]
    color_matrix = compute_color_matrix(
        fusion.matrix if pixel_format.is_yuv else None, fusion.range, input_spec.channels
    )
    channel_count = 1 if input_spec.channels == "grey" else 3
    if pixel_format.is_yuv or channel_count == 1:
        resized_planes = [
            _resize_plane(plan, plane, transform, is_subsampled)
            for plane, (_, is_subsampled) in zip(planes, pixel_format.planes, strict=True)
        ]
        first, second, third = (
            resized_planes[channel.plane].slice(1, channel.byte, channel.byte + 1)
            for channel in pixel_format.channels
        )
        channels = [
            convert_color(first, second, third, row) for row in color_matrix[:channel_count]
        ]
        image = concatenate(channels, 1)
    else:
        channel_order = [pixel_format.channels[int(row.argmax())].byte for row in color_matrix]
        is_identity_order = channel_order == list(range(pixel_format.planes[0].pixel_bytes))
        image = _resize_plane(
            plan, planes[0], transform, False, None if is_identity_order else channel_order
        )

    tensor = _pad_image(plan, image, transform)
    gain, bias = (
        np.reshape(values[:channel_count], (1, channel_count, 1, 1))
        for values in input_spec.compute_gain_and_bias()
    )
    tensor = tensor * gain if (gain != 1).any() else tensor
    tensor = tensor + bias if bias.any() else tensor
    tensor = tensor.transpose(0, 2, 3, 1) if input_spec.layout == "nhwc" else tensor
    tensor = (tensor + HALF).astype(np.uint8) if input_spec.dtype == "uint8" else tensor
    builder.add_output(NETWORK_INPUT, tensor, plan.input_shape)
    return builder.build_model()


def _compute_taps(builder: GraphBuilder, source_length: Any, resized_length: Any) -> Taps:
    """Return the bilinear taps of one axis. The upper indices are None if all weights are 0."""
    if not isinstance(source_length, Value):
        lower, upper, weights = compute_resize_taps(
            np.arange(resized_length), source_length, resized_length
        )
        return lower, upper if weights.any() else None, weights
    end = builder.add_constant(resized_length, np.int64).reshape()
    indices = builder.add_constant(0, np.int64).apply(
        "Range", end, builder.add_constant(1, np.int64)
    )
    return compute_resize_taps(indices, source_length, resized_length)


def _resize_plane(
    plan: FusionPlan,
    plane: Value,
    transform: LetterboxTransform,
    is_subsampled: bool,
    channel_order: list[int] | None = None,
) -> Value:
    """Resize the NHWC `plane`, and return float32 NCHW with the channels in `channel_order`."""
    builder = plane.builder

    def to_planar(pixels: Value) -> Value:
        pixels = pixels.transpose(0, 3, 1, 2)
        return (pixels if channel_order is None else pixels.take(channel_order, 1)).astype(
            np.float32
        )

    plane = plane if plan.target.supports_uint8_gather else plane.astype(np.float32)
    if (
        not (plan.has_dynamic_frame_size or is_subsampled)
        and transform.resized_size == transform.frame_size
    ):
        return to_planar(plane)
    x_taps, y_taps = (
        _compute_taps(builder, *sides)
        for sides in zip(transform.frame_size, transform.resized_size, strict=True)
    )
    needs_interpolation = x_taps[1] is not None or y_taps[1] is not None
    channel_count = FORMATS[plan.fusion.frame_format or ""].planes[0].pixel_bytes
    if not (plan.target.requires_static_shapes or plan.has_dynamic_frame_size or is_subsampled):
        width, height = transform.resized_size
        if transform.frame_size == (2 * width, 2 * height) and width % _PIXELS_PER_BLOCK == 0:
            return _downscale_by_two(
                plane,
                transform.resized_size,
                channel_count,
                channel_order or [*range(channel_count)],
            )
    if plan.target.prefers_uint8_resize and not is_subsampled:
        source = plane.transpose(0, 3, 1, 2)
        sizes = builder.add_int64_vector(
            [plan.fusion.batch or plane.get_dim(0), channel_count, *transform.resized_size[::-1]]
        )
        resized = source.apply(
            "Resize", None, None, sizes, mode="linear" if needs_interpolation else "nearest"
        )
        return (resized if channel_order is None else resized.take(channel_order, 1)).astype(
            np.float32
        )

    def interpolate(taps: Taps, gather: Any, shape: tuple[int, ...]) -> Value:
        lower, upper = (
            None if indices is None else gather(indices // 2 if is_subsampled else indices)
            for indices in taps[:2]
        )
        assert lower is not None
        if upper is None:
            return lower
        return lower + (upper - lower) * (taps[2].astype(np.float32) / WEIGHT_ONE).reshape(*shape)

    def resize_rows(indices: Any) -> Value:
        source_rows = plane.take(indices, 1)
        return interpolate(x_taps, lambda x: to_planar(source_rows.take(x, 2)), (1, 1, 1, -1))

    image: Any = interpolate(y_taps, resize_rows, (1, 1, -1, 1))
    return np.floor(image + HALF) if needs_interpolation else image


def _downscale_by_two(
    plane: Value, size: Size, channel_count: int, channel_order: list[int]
) -> Value:
    """Average 2x2 blocks, as for 720p frames. On a CPU, MatMul is faster than Gather for this."""
    width, height = size
    even_rows, odd_rows = (
        plane.take(2 * np.arange(height) + i, 1).astype(np.float32) for i in (0, 1)
    )
    pair_weights = np.tile(np.eye(channel_count)[:, channel_order], (2, 1)) / 4
    blocks = (even_rows + odd_rows).reshape(-1, _PIXELS_PER_BLOCK * 2 * channel_count)
    weights = plane.builder.add_constant(
        np.kron(np.eye(_PIXELS_PER_BLOCK), pair_weights), np.float32
    )
    means = np.floor(blocks.apply("MatMul", weights) + HALF)
    image: Value = means.reshape(-1, height, width, len(channel_order)).transpose(0, 3, 1, 2)
    return image


def _pad_image(plan: FusionPlan, image: Value, transform: LetterboxTransform) -> Value:
    builder, pad_value = image.builder, plan.spec.input.pad
    if not plan.has_dynamic_frame_size and transform.resized_size == transform.input_size:
        return image
    leading_pads = transform.offset[::-1]
    trailing_pads = [
        transform.input_size[i] - transform.resized_size[i] - transform.offset[i] for i in (1, 0)
    ]
    pads = builder.add_int64_vector([0, 0, *leading_pads, 0, 0, *trailing_pads])
    if plan.target.supports_pad_value:
        return image.apply("Pad", pads, builder.add_constant(pad_value, np.float32))
    return (image - pad_value).apply("Pad", pads) + pad_value
