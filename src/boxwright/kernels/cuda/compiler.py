"""Compiles the CUDA kernels to cubins, keeps those in the cache, and loads them."""

from __future__ import annotations

import functools
import importlib
import logging
import re
from typing import Any

from boxwright.core.errors import Error, format_install_hint, import_optional
from boxwright.kernels.cuda import tables
from boxwright.kernels.cuda.numba_compat import import_numba_cuda
from boxwright.runtime import cache
from boxwright.runtime.cuda import Gpu, check_status

_log = logging.getLogger("boxwright")
_MAX_REGISTERS = 128  # With more, a block of 512 threads would not launch.
_MAX_MESSAGE_LENGTH = 600
_MIN_CUDA_13_CAPABILITY = (7, 5)
KERNEL_NAMES = (
    *("letterbox", "select", "suppress", "extras", "extras.masks", "pyramid.planes"),
    *(f"{kind}.{step}" for kind, steps in tables.SCAN_STEPS.items() for step in steps),
)


def get_kernel_function(name: str) -> Any:
    """`name` is module.function, or one word where both are the same."""
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"boxwright.kernels.cuda.{module}"), function or name)


def compile_ptx(name: str, capability: tuple[int, int]) -> str:
    return import_numba_cuda().compile_ptx(get_kernel_function(name), "void(int64)", cc=capability)[
        0
    ]


def link_cubin(ptx: str, capability: tuple[int, int]) -> bytes:
    """A cubin loads on any driver of its major version, where PTX needs one as new as itself."""
    core = import_optional("cuda.core", format_install_hint("cuda13"))
    options = core.LinkerOptions(
        arch=f"sm_{capability[0]}{capability[1]}", max_register_count=_MAX_REGISTERS
    )
    return bytes(
        core.Linker(core.ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code
    )


def compile_kernel(name: str, capability: tuple[int, int]) -> tuple[str, bytes]:
    """Return the kernel's symbol and its cubin."""
    try:
        ptx = compile_ptx(name, capability)
        return re.findall(r"\.entry\s+(\w+)", ptx)[0], link_cubin(ptx, capability)
    except Error:
        raise
    except Exception as cause:  # The compiler's and the linker's errors share no base class.
        message = " ".join(re.sub(r"\x1b\[\d*m", "", str(cause)).split())[:_MAX_MESSAGE_LENGTH]
        advice = "Include the output of boxwright selftest in a bug report."
        if capability < _MIN_CUDA_13_CAPABILITY:
            advice = "CUDA 13 needs sm_75 or later. For an older GPU, install the cuda extra."
        raise Error(
            f"Cannot compile the CUDA kernel {name} for sm_{capability[0]}{capability[1]}: "
            f"{type(cause).__name__}: {message.rstrip('.')}. {advice}"
        ) from cause


@functools.cache
def load_kernel(name: str, gpu: Gpu) -> Any:
    """The loaded function. `gpu` must be current."""
    sources = cache.hash_sources("kernels/*.py", "kernels/cuda/*.py", "core/formulas.py")
    version = check_status(gpu.api.cuDriverGetVersion())
    directory = cache.get_directory(
        "cuda", f"{sources}-{version}-{gpu.capability[0]}.{gpu.capability[1]}"
    )
    entry = None if directory is None else directory / name
    stored = cache.read_entry(entry)
    is_new = stored is None
    if stored is None:
        _log.warning("Boxwright is compiling its CUDA %s kernel. This is done once.", name)
        entry_name, cubin = compile_kernel(name, gpu.capability)
        stored = entry_name.encode() + b"\n" + cubin
    symbol, _, cubin = stored.partition(b"\n")
    status, module = gpu.api.cuModuleLoadData(cubin)
    if status:
        raise Error(
            f"The driver, for CUDA {version // 1000}, cannot load the kernel {name}: "
            f"{status.name}. Install the matching extra: cuda for CUDA 12, or cuda13."
        )
    if is_new:
        cache.write_entry(entry, stored)
    return check_status(gpu.api.cuModuleGetFunction(module, symbol))
