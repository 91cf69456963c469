"""Video on a CUDA device. Without a GPU, a fake NVDEC uploads what FFmpeg decodes on the CPU."""

import logging
from types import SimpleNamespace

import av
import numpy as np
import pytest

import boxwright as bw
from boxwright.inference.color_convert import convert_to_rgb
from boxwright.media import nvdec, video
from boxwright.selftest.fixtures import write_video
from tests.support import reference
from tests.support.gpu import REAL_GPU
from tests.support.media_files import read_source
from tests.support.models import SyntheticModel
from tests.support.videos import set_display_matrix, write_clip

SIZE = (192, 160)  # NVDEC has a minimum size.
CONF = 0.05


class FakeHardwareFrame:
    """PyAV's view of a CUDA frame: padded rows behind a pointer, and no buffer protocol."""

    format = SimpleNamespace(name="cuda")

    def __init__(self, image, device):
        name = {"yuv420p": "nv12", "yuv420p10le": "p010le"}.get(image.format.name)
        self._source, self._converted = image, image.reformat(format=name)
        self.sw_format = self._converted.format
        self._buffers = [
            device.put(np.frombuffer(p, np.uint8).copy()) for p in self._converted.planes
        ]
        self.planes = [
            SimpleNamespace(
                buffer_ptr=buffer.owner.address,
                line_size=p.line_size,
                width=p.width,
                height=p.height,
            )
            for buffer, p in zip(self._buffers, self._converted.planes, strict=True)
        ]

    def reformat(self, format):
        return self._converted.reformat(format=format)

    def __getattr__(self, name):
        return getattr(self._source, name)


@pytest.fixture
def gpu(device, monkeypatch):
    if not REAL_GPU:
        decode_packet = video.VideoReader._decode_packet

        def decode_on_gpu(reader, packet):
            images = decode_packet(reader, packet)
            return [FakeHardwareFrame(p, device) if reader.uses_nvdec else p for p in images]

        def initialize(reader, path, opening, options, initialize=video.VideoReader.__init__):
            initialize(reader, path, opening, options)
            reader.uses_nvdec = options.gpu and reader._decoder.name in ("h264", "hevc")

        monkeypatch.setattr(video.VideoReader, "_decode_packet", decode_on_gpu)
        monkeypatch.setattr(video.VideoReader, "__init__", initialize)
        monkeypatch.setattr(nvdec, "open_with_nvdec", lambda open_container, *_: open_container())
    return device.gpu


@pytest.fixture(scope="module")
def model():
    return SyntheticModel("v8", "columns", size=(32, 32), strides=(4, 8))


def create_images(count):
    blocks = np.random.default_rng(0).integers(0, 256, (count, 10, 12, 3), np.uint8)
    return list(blocks.repeat(16, 1).repeat(16, 2))


def read_frames(path, gpu=None):
    frames, _, error = read_source(path, gpu=gpu)
    assert error is None
    return frames


def assert_same_pixels(path, gpu, tolerance=0):
    frames = read_frames(path, gpu)
    for actual, expected in zip(frames, read_frames(path), strict=True):
        assert (actual.size, actual.matrix) == (expected.size, expected.matrix)
        on_host = bw.Frame(actual.to_numpy(), actual.format, matrix=actual.matrix or "bt601")
        difference = convert_to_rgb(on_host, actual.size).astype(int) - convert_to_rgb(
            expected, expected.size
        )
        assert np.abs(difference).max() <= tolerance
    return frames


@pytest.mark.parametrize("matrix", [None, (0, 1, -1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1)])
def test_frames_stay_on_the_gpu_and_equal_the_cpus(gpu, tmp_path, matrix):
    path = write_clip(tmp_path / "a.mp4", create_images(40), color_tags=(1, 1))
    if matrix:
        set_display_matrix(path, *matrix)
    frames = assert_same_pixels(path, gpu)
    assert all(frame.on_gpu and frame.format == "nv12" for frame in frames)


def test_ten_bit_video_needs_no_copy(gpu, tmp_path):
    path = write_video(tmp_path / "a.mp4", create_images(1)[0], "libx265", "yuv420p10le", 3)
    assert all(frame.on_gpu for frame in assert_same_pixels(path, gpu, tolerance=4))


def test_a_codec_that_nvdec_lacks_gives_one_notice(gpu, tmp_path, caplog):
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.codec_context.width, stream.codec_context.height = SIZE
        for image in [*create_images(3), None]:
            container.mux(
                stream.encode(None if image is None else av.VideoFrame.from_ndarray(image))
            )
    with caplog.at_level(logging.WARNING, "boxwright"):
        assert not any(frame.on_gpu for frame in assert_same_pixels(tmp_path / "a.avi", gpu))
    assert ["decoded on the CPU" in message for message in caplog.messages] == [True]


@pytest.mark.skipif(REAL_GPU, reason="NVDEC is present")
def test_without_nvdec_the_cpu_decodes_and_says_so(device, tmp_path, caplog):
    path = write_clip(tmp_path / "a.mp4", create_images(3))
    assert not any(frame.on_gpu for frame in assert_same_pixels(path, device.gpu))
    assert "NVDEC is not available for h264" in caplog.text


def test_a_stream_detects_on_decoded_surfaces(gpu, tensorrt, model, tmp_path):
    path, source = write_clip(tmp_path / "a.mp4", create_images(3)), model.save(tmp_path)
    results = list(bw.stream(bw.load(source, device="tensorrt", conf=CONF), path, streams=1))
    expected = list(bw.stream(bw.load(source, conf=CONF), path))
    for actual, on_cpu in zip(results, expected, strict=True):
        assert actual.frame.on_gpu and len(on_cpu.detections)
        rows = (reference.to_rows(result.detections) for result in (actual, on_cpu))
        assert not reference.find_unmatched(*rows, 0.01, conf=CONF)
        drawn = (bw.draw(result.frame, on_cpu.detections) for result in (actual, on_cpu))
        np.testing.assert_array_equal(*(convert_to_rgb(frame, SIZE) for frame in drawn))
    detector = bw.load(source, device="tensorrt", video_decoder="cpu")
    assert not next(bw.stream(detector, path, every=3)).frame.on_gpu
