import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.support.gpu import REAL_GPU

os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1"
)
if "BOXWRIGHT_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["BOXWRIGHT_CACHE"] = _cache.name
if not REAL_GPU:
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from boxwright.runtime import cuda

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def corpus():
    directory = Path(
        os.environ.get("BOXWRIGHT_CORPUS", Path(__file__).parents[2] / "shared/corpus")
    )
    if not directory.is_dir():
        assert "BOXWRIGHT_CORPUS" not in os.environ, f"{directory} is missing"
        pytest.skip("the corpus is not here")
    return directory


class Host:
    """Puts arrays where a back end reads them. `slow` back ends get only small inputs."""

    slow = False

    def put(self, array):
        return array

    def get(self, array):
        return array


class Device:
    def __init__(self, driver):
        self.driver, self.slow, self.gpu = driver, not REAL_GPU, cuda.get_gpu(0)

    def put(self, array):
        """A view keeps its strides, over a copy of the array that it views."""
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        with self.gpu:
            copy = cuda.DeviceArray(self.gpu, (base.nbytes,), np.uint8)
            cuda.check_status(
                self.driver.cuMemcpyHtoDAsync(copy.address, base.ctypes.data, base.nbytes, 1)
            )
            cuda.check_status(self.driver.cuStreamSynchronize(1))
        address = copy.address + array.ctypes.data - base.ctypes.data
        return OnDevice({**array.__array_interface__, "data": (address, False), "stream": 1}, copy)

    def get(self, array):
        with self.gpu:
            return self.gpu.download(array.to_view())


class OnDevice:
    def __init__(self, interface, owner):
        self.__cuda_array_interface__, self.owner = interface, owner


@pytest.fixture
def device(monkeypatch):
    if REAL_GPU:
        yield Device(cuda.load_driver())
        return
    if not find_spec("numba_cuda"):
        pytest.skip("numba-cuda is not installed")
    from tests.support.fakes import cuda as fake_cuda

    yield Device(fake_cuda.install(monkeypatch))
    cuda.get_gpu.cache_clear()


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    return Host() if request.param == "cpu" else request.getfixturevalue("device")


@pytest.fixture
def tensorrt(device, monkeypatch):
    """The fake TensorRT's module, or None where the real one runs on a GPU."""
    if REAL_GPU:
        if not (find_spec("tensorrt") or find_spec("tensorrt_rtx")):
            pytest.skip("TensorRT is not installed")
        yield None
        return
    from tests.support.fakes import tensorrt as fake_tensorrt

    yield fake_tensorrt.install(monkeypatch, device.driver)
    fake_tensorrt.clear_caches()


@pytest.fixture
def onnxruntime_cuda(device, monkeypatch):
    """The providers of each session, where the fake CUDA provider stands in for the real one."""
    import onnxruntime

    from tests.support.fakes import onnxruntime_cuda

    if not REAL_GPU:
        return onnxruntime_cuda.install(monkeypatch, device)
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    return None


@pytest.fixture(params=["cuda", "tensorrt"])
def cuda_device_name(request):
    """The device of each backend that works on CUDA memory."""
    request.getfixturevalue("tensorrt" if request.param == "tensorrt" else "onnxruntime_cuda")
    return request.param
