"""The kernel cache's key, and the primitives that kernels call."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import numba
from numba.extending import is_jitted

from boxwright.kernels import cpu
from boxwright.kernels.jit import CPU_KERNEL_SOURCES, count_leading_zeros, count_trailing_zeros
from boxwright.runtime.cache import PACKAGE_DIRECTORY


def list_callees(function):
    """Return the package's functions that `function` names, directly or as `module.name`."""
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    for module in list(filter(inspect.ismodule, values)):
        values += [vars(module).get(name) for name in names]
    functions = [value.py_func if is_jitted(value) else value for value in values]
    return [
        f for f in filter(inspect.isfunction, functions) if f.__module__.startswith("boxwright")
    ]


def test_source_patterns_cover_every_function_that_a_cpu_kernel_calls():
    pending, visited = [], set()
    for module_info in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}."):
        module = importlib.import_module(module_info.name)
        pending += [kernel.py_func for _, kernel in inspect.getmembers(module, is_jitted)]
    while pending:
        visited.add(function := pending.pop())
        pending += set(list_callees(function)) - visited
    compiled_paths = {Path(inspect.getfile(function)) for function in visited}
    hashed_paths = {path for glob in CPU_KERNEL_SOURCES for path in PACKAGE_DIRECTORY.glob(glob)}
    assert PACKAGE_DIRECTORY / "core/formulas.py" in compiled_paths
    assert compiled_paths <= hashed_paths


def test_zero_counts():
    count_zeros = numba.njit(lambda x: (count_leading_zeros(x), count_trailing_zeros(x)))
    assert [count_zeros(x) for x in (0, 1, 0b101000, -1)] == [(64, 64), (63, 0), (58, 3), (0, 0)]
