"""Finds the compiled kernels for this CPU, and launches them."""

import ctypes
import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

INSTRUCTION_SETS = ("portable", "avx2", "avx512bw", "avx512")
MAX_THREADS = 16  # decoding is bound by memory long before this

Launch = Callable[..., list]


class KernelsUnavailable(Exception):
    """The kernels were not built, or not for this MLX."""


def _compiled(name: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    return spec.origin if spec else None


def preload_blas() -> None:
    """Put OpenBLAS in place of the reference BLAS in MLX's Linux wheel, which is 50 times slower.

    MLX binds `cblas_sgemm` when it is imported, so afterwards there is nothing to be done.
    """
    if sys.platform == "linux" and "mlx.core" not in sys.modules and (shim := _compiled("blas")):
        importlib.import_module("scipy_openblas32")  # loads the library with its symbols visible
        ctypes.CDLL(shim, ctypes.RTLD_GLOBAL)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


@cache
def _launcher() -> Launch:
    installed = importlib.import_module("mlx.core").__version__  # the binding needs its library loaded first
    if _compiled("binding") is None or _compiled("portable") is None:
        if sys.platform != "linux":
            raise KernelsUnavailable("they are built on Linux only")
        raise KernelsUnavailable("they were not built; install g++ and Python's headers, then reinstall mlx-spec")
    mismatch = f"they were built for another MLX than {installed}; reinstall mlx-spec"
    try:
        binding = importlib.import_module(f"{__package__}._binding")
    except ImportError as error:
        raise KernelsUnavailable(mismatch) from error
    if ".".join(map(str, binding.mlx_version)) != installed:
        raise KernelsUnavailable(mismatch)
    return binding.launch


class CpuLibrary:
    """One build of the kernels."""

    def __init__(self, path: str) -> None:
        self._launch = _launcher()
        self._library = ctypes.CDLL(path)
        self._library.set_threads(min(usable_cores(), MAX_THREADS))
        self._kernels: dict[str, Launch] = {}

    def __getitem__(self, name: str) -> Launch:
        """A function of `(inputs, [(shape, dtype), ...], numbers, updated)`: see `launch` in binding.cpp."""
        if name not in self._kernels:
            address = ctypes.cast(self._library[f"kernel_{name}"], ctypes.c_void_p).value
            self._kernels[name] = partial(self._launch, address)
        return self._kernels[name]


def runnable_builds() -> dict[str, str]:
    """The path of each build that this CPU can run, slowest first."""
    _launcher()
    level = ctypes.CDLL(_compiled("portable")).best_instruction_set()
    return {name: path for name in INSTRUCTION_SETS[: level + 1] if (path := _compiled(name))}


@cache
def best_library() -> CpuLibrary:
    return CpuLibrary(list(runnable_builds().values())[-1])
