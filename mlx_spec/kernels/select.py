"""Chooses the backend that runs a model on this machine."""

import logging
import sys
from functools import cache
from typing import cast

import mlx.core as mx

from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.kernels.backend import GPU_PREFILL_BUDGET, Backend
from mlx_spec.kernels.cpu.backend import CpuBackend
from mlx_spec.kernels.cpu.library import KernelsUnavailable, best_library
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import Compiler, MetalLibrary

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "metal", "cpu", "mlx")


def on_gpu() -> bool:
    """Return whether MLX's default device is a GPU of any kind."""
    return mx.default_device().type == mx.gpu


def has_metal() -> bool:
    """Return whether MLX runs on an Apple GPU."""
    return mx.metal.is_available() and on_gpu()


@cache
def metal_autotuner() -> Autotuner:
    """Return the one autotuner of this process, so that all models share its results and its compiled kernels."""
    compiler = cast(Compiler, mx.fast.metal_kernel)  # MLX's stubs do not say that its result can be called
    return Autotuner(MetalLibrary(compiler), Chip.detect())


def check_backend(name: str, exact: bool = False) -> None:
    """Raise an error if the backend cannot run here. Call this before anything is downloaded for it."""
    if name not in BACKENDS:
        raise ArgumentError(f"Unknown backend {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    if name == "metal" and not has_metal():
        raise MlxSpecError("The metal backend needs a Mac with Apple Silicon. Use backend 'auto'.")
    uses_metal = name in ("auto", "metal") and has_metal()
    if exact and not uses_metal and not _wants_cpu_kernels(name):
        raise ArgumentError("The exact mode needs our own kernels: the metal or the cpu backend. Leave out `exact`.")
    if name == "cpu" or (exact and not uses_metal):
        try:
            best_library()
        except KernelsUnavailable as error:
            advice = "Or leave out `exact`." if exact else "Or use backend 'mlx'."
            raise MlxSpecError(f"The CPU kernels cannot run: {error}. {advice}") from error


def _wants_cpu_kernels(name: str) -> bool:
    return name == "cpu" or (name == "auto" and sys.platform == "linux" and not on_gpu())


def select_backend(name: str, dtype: mx.Dtype, precise: bool, exact: bool = False) -> Backend:
    """Return the backend of this name, or for "auto" the fastest one that can run here.

    Args:
        name: One of `BACKENDS`.
        dtype: The model's own dtype. Only a GPU keeps it, because float32 is faster than 16 bits on a CPU.
        precise: Whether to compute in full float32, whatever the model's dtype.
        exact: Whether a row's result must not depend on the other rows of its pass.
    """
    check_backend(name, exact)
    if name in ("auto", "metal") and has_metal():
        return metal_autotuner().backend(dtype, precise, exact)
    if _wants_cpu_kernels(name):
        try:
            return CpuBackend(best_library(), precise, exact)
        except KernelsUnavailable as error:
            logger.warning(f"Using MLX's built-in operations, which are far slower than the CPU kernels: {error}.")
    if on_gpu():
        return built_in_gpu_backend(dtype, precise)
    backend = Backend(mx.float32, precise)
    # On a CPU, MLX's built-in operations take as long for each extra row as for the first, so drafting cannot pay.
    backend.first_draft_budget = 1
    return backend


def built_in_gpu_backend(dtype: mx.Dtype, precise: bool = False) -> Backend:
    """Return the `mlx` backend as it runs on a GPU."""
    backend = Backend(dtype, precise)
    backend.overlaps_python = True
    backend.prefers_wide_steps = True
    backend.prefill_budget = GPU_PREFILL_BUDGET
    return backend
