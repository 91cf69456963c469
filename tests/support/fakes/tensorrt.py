"""TensorRT's API over the fake CUDA driver. A plan is ONNX, which runs in ONNX Runtime.

It checks the calls that the real library needs before an enqueue. `test_tensorrt_builder.py` uses
the real parser and builder.
"""

import ctypes
import enum
import pickle
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from boxwright.backends import tensorrt_builder

MAGIC = b"ftrt"


class Logger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class Config:
    def __init__(self):
        self.flags, self.profile = {"TF32"}, {}

    def clear_flag(self, flag):
        self.flags.remove(flag)

    def add_optimization_profile(self, profile):
        self.profile = profile


class Profile(dict):
    def set_shape(self, name, low, optimal, high):
        assert all(a <= b <= c for a, b, c in zip(low, optimal, high, strict=True))
        self[name] = (low, optimal, high)


class Parser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, content):
        self._network.content = content
        return True


class Builder:
    create_builder_config, create_optimization_profile = Config, Profile

    def __init__(self, module):
        self._module = module

    def create_network(self, flags):
        assert flags == 2, "TensorRT 10 ignores the ONNX's precision unless it is strongly typed"
        return SimpleNamespace()

    def build_serialized_network(self, network, config):
        self._module.builds.append(config)
        return create_plan(network.content, dict(config.profile), self._module.__version__)


def create_plan(content, profile=None, version="10.16.0"):
    return MAGIC + pickle.dumps((version, content, profile or {}))


class Runtime:
    def __init__(self, module, logger):
        self._module, self._logger = module, logger

    def deserialize_cuda_engine(self, plan):
        version, *fields = pickle.loads(plan[4:]) if plan.startswith(MAGIC) else [None]
        if version != self._module.__version__:
            self._logger.log(Logger.Severity.ERROR, "Version tag does not match.")
            return None
        return Engine(self._module, *fields)


class Engine:
    def __init__(self, module, content, profile):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self.module, self.profile = module, profile
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        graph = onnx.ModelProto.FromString(content).graph
        self.has_nms = any(node.op_type == "NonMaxSuppression" for node in graph.node)
        self.inputs = {port.name: port for port in self.session.get_inputs()}
        self.ports = self.inputs | {port.name: port for port in self.session.get_outputs()}
        self.num_io_tensors = len(self.ports)

    def get_tensor_name(self, index):
        return list(self.ports)[index]

    def get_tensor_mode(self, name):
        return "INPUT" if name in self.inputs else "OUTPUT"

    def get_tensor_dtype(self, name):
        return self.ports[name].type[7:-1].replace("float16", "half").replace("float", "float32")

    def get_tensor_shape(self, name):
        return tuple(n if isinstance(n, int) else -1 for n in self.ports[name].shape)

    def get_tensor_profile_shape(self, name, index):
        return self.profile[name]

    def create_execution_context(self, strategy):
        return Context(self)


class Context:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._allocators = engine, {}, {}, {}
        self._workspace = None

    def set_input_shape(self, name, shape):
        low, _, high = self._engine.profile.get(name) or [self._engine.get_tensor_shape(name)] * 3
        self._shapes[name] = shape
        return all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def update_device_memory_size_for_shapes(self):
        return 64

    def set_device_memory(self, address, size):
        self._workspace = address

    def get_tensor_shape(self, name):
        engine = self._engine
        if engine.has_nms:
            return engine.get_tensor_shape(name)
        feeds = {n: np.zeros(s, engine.get_tensor_dtype(n)) for n, s in self._shapes.items()}
        return engine.session.run([name], feeds)[0].shape

    def execute_async_v3(self, stream):
        engine, driver = self._engine, self._engine.module.driver
        assert self._workspace and {*self._addresses, *self._allocators} == set(engine.ports)
        if engine.has_nms and driver.cuStreamSynchronize(stream)[0]:
            return False
        driver.calls.append(("enqueue", stream))
        driver.queue(stream, lambda: self._run(stream))
        return True

    def _run(self, stream):
        engine, feeds = self._engine, {}
        for name, shape in self._shapes.items():
            feeds[name] = array = np.empty(shape, engine.get_tensor_dtype(name))
            ctypes.memmove(array.ctypes.data, self._addresses[name], array.nbytes)
        names = [name for name in engine.ports if name not in feeds]
        for name, array in zip(names, engine.session.run(names, feeds), strict=True):
            address = self._addresses.get(name)
            if allocator := self._allocators.get(name):
                address = allocator.reallocate_output_async(name, 0, array.nbytes, 256, stream)
                allocator.notify_shape(name, array.shape)
            ctypes.memmove(address, array.ctypes.data, array.nbytes)


def clear_caches():
    tensorrt_builder.load_tensorrt.cache_clear()
    tensorrt_builder._load_library.cache_clear()


def install(monkeypatch, driver):
    module = ModuleType("tensorrt")
    vars(module).update(
        __spec__=ModuleSpec("tensorrt", None),
        __version__="10.16.0",
        driver=driver,
        builds=[],
        ILogger=Logger,
        IProgressMonitor=object,
        IOutputAllocator=object,
        Builder=lambda logger: Builder(module),
        Runtime=lambda logger: Runtime(module, logger),
        OnnxParser=Parser,
        BuilderFlag=SimpleNamespace(TF32="TF32"),
        TensorIOMode=SimpleNamespace(OUTPUT="OUTPUT"),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=1),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        init_libnvinfer_plugins=lambda logger, namespace: True,
        nptype=np.dtype,
    )
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    clear_caches()
    return module
