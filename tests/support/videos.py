"""Writes small videos with PyAV alone."""

import struct
from fractions import Fraction

import av


def write_clip(
    path, images, pixel_format="yuv420p", timestamps_ms=None, color_tags=(6, 1), **options
):
    """`images` are RGB arrays. `color_tags` is FFmpeg's (AVColorSpace, AVColorRange)."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, options={"crf": "8", "preset": "ultrafast"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *images[0].shape[:2], pixel_format
        context.time_base = Fraction(1, 1000)
        context.colorspace, context.color_range = color_tags
        for index, rgb in enumerate(images):
            frame = av.VideoFrame.from_ndarray(rgb.copy(), format="rgb24").reformat(
                format=pixel_format,
                dst_colorspace={1: "ITU709", 6: "ITU601"}[color_tags[0]],
                dst_color_range=color_tags[1],
            )
            frame.pts = timestamps_ms[index] if timestamps_ms else 100 * index
            frame.time_base = context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """Write the matrix [[a, b], [c, d]] to an MP4's track header, as a phone does."""
    content = bytearray(path.read_bytes())
    start = content.rindex(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", *(value << 16 for value in (a, b, 0, c, d)))
    path.write_bytes(content)
