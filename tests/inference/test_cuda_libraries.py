"""PyTorch and CuPy memory, and real streams. These need a GPU: set BOXWRIGHT_TEST_GPU=1."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxwright as bw
from tests.support import reference, specs
from tests.support.gpu import REAL_GPU
from tests.support.models import SyntheticModel

if not REAL_GPU:
    pytest.skip("needs a GPU", allow_module_level=True)
torch, onnx2torch = pytest.importorskip("torch"), pytest.importorskip("onnx2torch")
torch.backends.cudnn.allow_tf32 = False
DELAY_CYCLES = 200_000_000  # In GPU cycles.


@pytest.fixture(scope="module")
def synthetic():
    return SyntheticModel("yolox", "yolox_raw", size=(320, 192))


@pytest.fixture(scope="module")
def path(synthetic, tmp_path_factory):
    return synthetic.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def module(path):
    return onnx2torch.convert(path).cuda().eval()


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_frames_from_each_library(synthetic, path, module):
    cupy, image = pytest.importorskip("cupy"), synthetic.create_bgr_image((640, 384))
    detector, tensor = bw.load(path, engine=module), torch.from_numpy(image).cuda()
    assert detector.device == "cuda:0"
    planar = tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    for frame in (
        image,
        tensor,
        planar,
        cupy.asarray(image),
        OnlyDlpack(tensor),
        OnlyDlpack(planar),
    ):
        reference.assert_same_detections(detector(frame), synthetic.compute_expected(image))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDlpack])
def test_the_producers_stream_is_honoured(synthetic, path, module, wrap):
    detector, image = bw.load(path, engine=module), synthetic.create_bgr_image()
    source = torch.from_numpy(image).cuda()
    late = torch.zeros_like(source)
    detector(wrap(late))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(source)
        frame = bw.Frame(wrap(late))
    reference.assert_same_detections(detector(frame), synthetic.compute_expected(image))


def test_a_slow_function_that_wraps_the_input_itself(synthetic, path, module):
    def network(tensor):
        torch.cuda._sleep(DELAY_CYCLES)
        with torch.no_grad():
            return module(torch.as_tensor(tensor, device="cuda"))

    detector = bw.load(path, engine=network, device="cuda")
    for seed in range(3):
        image = synthetic.create_bgr_image(seed=seed)
        reference.assert_same_detections(detector(image), synthetic.compute_expected(image))


def test_threads_share_a_detector_and_a_decoder(synthetic, path, module):
    detector, decoder = bw.load(path, engine=module), bw.Decoder(path)
    images = [synthetic.create_bgr_image(seed=seed) for seed in range(8)]

    def run_decoder(image):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            tensor = decoder.prepare(image, out=torch.empty(1, 3, 192, 320, device="cuda"))
            return decoder(module(tensor), synthetic.size)

    expected = [synthetic.compute_expected(image) for image in images] * 8
    with ThreadPoolExecutor(4) as pool:
        for work in (detector, run_decoder):
            for detections, expected_rows in zip(pool.map(work, images * 8), expected, strict=True):
                reference.assert_same_detections(detections, expected_rows)


def test_cupy_reads_a_prepared_input():
    cupy = pytest.importorskip("cupy")
    rgb = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    decoder = bw.Decoder(specs.create_row_spec(size=(32, 16), divisor=1.0, layout="nhwc"))
    tensor = cupy.asarray(decoder.prepare(bw.Frame(cupy.asarray(rgb), "rgb")))
    np.testing.assert_array_equal(tensor.get()[0], rgb)
