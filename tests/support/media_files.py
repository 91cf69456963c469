"""Encodes small videos and serves files on loopback, for the tests of the media package."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image

from boxwright.core.errors import Error
from boxwright.media.decode_options import DecodeOptions
from boxwright.media.sources.file import FileSource

FRAME_COUNT, FRAME_RATE = 40, 10


def create_panning_images(frame_count=FRAME_COUNT):
    noise = np.random.default_rng(0).integers(0, 256, (12, 40, 3), np.uint8)
    panorama = np.asarray(Image.fromarray(noise).resize((320, 96), Image.Resampling.BICUBIC))
    return [panorama[:, 3 * index : 3 * index + 128].copy() for index in range(frame_count)]


def encode_video(
    path, images=None, codec="libx264", ticks=None, format=None, options=None, **settings
):
    """`images` are RGB arrays or PyAV frames. `settings` are attributes of the codec context."""
    frames = [
        av.VideoFrame.from_ndarray(image, "rgb24") if isinstance(image, np.ndarray) else image
        for image in images or create_panning_images()
    ]
    with av.open(str(path), "w", format=format, options=options) as container:
        codec_options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, settings.pop("rate", FRAME_RATE), codec_options)
        defaults = {"width": frames[0].width, "height": frames[0].height, "gop_size": 10}
        for name, value in (defaults | {"pix_fmt": "yuv420p"} | settings).items():
            setattr(stream.codec_context, name, value)
        for index, frame in enumerate(frames):
            frame.pts = ticks[index] if ticks else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_source(path, bit_depth=None, gpu=None):
    """Return the frames, their times and the error."""
    frames, times = [], []
    options = DecodeOptions(1, bit_depth, gpu=gpu)
    try:
        for frame, seconds in FileSource(path).read_frames(options, threading.Event()):
            frames.append(frame)
            times.append(seconds)
    except Error as error:
        return frames, times, error
    return frames, times, None


def read_single_frame(path, bit_depth=None):
    (frame,), _, error = read_source(path, bit_depth)
    assert error is None
    return frame


@contextlib.contextmanager
def serve_directory(directory, tls_context=None, sends_length=True, missing_byte_count=0):
    """Yield the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            path = directory / self.path.partition("?")[0].lstrip("/")
            if not path.is_file():
                return self.send_error(404)
            content = path.read_bytes()
            self.send_response(200)
            if sends_length:
                self.send_header("Content-Length", str(len(content)))
            with contextlib.suppress(OSError):
                self.end_headers()
                self.wfile.write(content[: len(content) - missing_byte_count])
            return None

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' * bool(tls_context)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
