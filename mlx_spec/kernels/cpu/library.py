"""Finds the build of the C++ kernels that suits this CPU, and makes its kernels callable from Python.

This module must not import MLX at its top: see `preload_blas`.
"""

import ctypes
import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mlx_spec.kernels.cpu.builds import BUILDS

if TYPE_CHECKING:
    import mlx.core as mx

MAX_THREADS = 16  # Memory bandwidth limits decoding long before it uses this many threads.

# These are the usual values for the last argument of a `CpuKernel`.
READS_INPUTS_ONLY = 0
WRITES_LAST_INPUT = 1


class CpuKernel(Protocol):
    """A C++ kernel that behaves as a lazy MLX operation: see `launch` in binding.cpp."""

    def __call__(
        self,
        inputs: Sequence["mx.array"],
        outputs: Sequence[tuple[Sequence[int], "mx.Dtype"]],
        numbers: Sequence[float],
        written_inputs: int,
        /,
    ) -> list["mx.array"]:
        """Add the kernel to MLX's graph. Nothing checks the arguments against what the C++ code expects.

        Args:
            inputs: The arrays that the kernel reads, in the order in which it takes them.
            outputs: The shape and type of each new array that the kernel fills.
            numbers: The kernel's sizes, flags and other scalars, in the order in which it takes them.
            written_inputs: How many of the last `inputs` the kernel may write in place.

        Returns:
            The new arrays, followed by the written inputs. Use those in place of the arrays that were passed in, so
            that MLX runs later reads after the write.
        """


class KernelsUnavailable(Exception):
    """The kernels were not built, or were built for another version of MLX."""


def _compiled(name: str) -> str | None:
    """Return the path of the compiled module `_{name}`, or None if it was not built."""
    spec = importlib.util.find_spec(f"{__package__}._{name}")
    return spec.origin if spec else None


def preload_blas() -> None:
    """Put OpenBLAS in place of the reference BLAS in MLX's Linux wheel, which is 50 times slower.

    MLX binds `cblas_sgemm` when it is imported, so this function does nothing after that.
    """
    if sys.platform != "linux" or "mlx.core" in sys.modules:
        return
    shim = _compiled("blas")
    if shim:
        importlib.import_module("scipy_openblas32")  # This loads OpenBLAS with its symbols visible to the shim.
        ctypes.CDLL(shim, ctypes.RTLD_GLOBAL)


def usable_cores() -> int:
    """Return the number of cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # There is no such file, or the quota is "max".
        return cores


@cache
def _launcher() -> Callable[..., list["mx.array"]]:
    """Return `launch` from binding.cpp, or raise `KernelsUnavailable`."""
    # The binding links against MLX's library, so MLX must be imported first.
    installed_version = importlib.import_module("mlx.core").__version__
    if _compiled("binding") is None or _compiled("portable") is None:
        if sys.platform != "linux":
            raise KernelsUnavailable("they are built on Linux only")
        raise KernelsUnavailable("they were not built; install g++ and Python's headers, then reinstall mlx-spec")
    mismatch = f"they were built for a version of MLX other than {installed_version}; reinstall mlx-spec"
    try:
        binding = importlib.import_module(f"{__package__}._binding")
    except ImportError as error:
        raise KernelsUnavailable(mismatch) from error
    built_version = ".".join(map(str, binding.mlx_version))
    if built_version != installed_version:
        raise KernelsUnavailable(mismatch)
    return binding.launch


class CpuLibrary:
    """One build of the kernels, loaded from the shared library at `path`."""

    def __init__(self, path: str) -> None:
        self._launch = _launcher()
        self._library = ctypes.CDLL(path)
        self._library.set_threads(min(usable_cores(), MAX_THREADS))
        self._kernels: dict[str, CpuKernel] = {}

    def __contains__(self, name: str) -> bool:
        """Return whether this build has a kernel. A few exist only for the instruction sets on which they pay."""
        return hasattr(self._library, f"kernel_{name}")

    def __getitem__(self, name: str) -> CpuKernel:
        """Return the kernel that the C++ sources define as `KERNEL(name)`."""
        if name not in self._kernels:
            address = ctypes.cast(self._library[f"kernel_{name}"], ctypes.c_void_p).value
            self._kernels[name] = partial(self._launch, address)
        return self._kernels[name]


def runnable_builds() -> dict[str, str]:
    """Return the path of each build that this CPU can run, by name and slowest first.

    Raises:
        KernelsUnavailable: No build can be used.
    """
    _launcher()
    can_run = ctypes.CDLL(_compiled("portable")).can_run
    builds = {}
    for name in BUILDS:
        path = _compiled(name)
        if path and can_run(name.encode()):
            builds[name] = path
    return builds


@cache
def best_library() -> CpuLibrary:
    """Load the fastest build that this CPU can run, or raise `KernelsUnavailable`."""
    paths = list(runnable_builds().values())
    return CpuLibrary(paths[-1])
