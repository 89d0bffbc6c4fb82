"""From a back end's name to one that runs on this machine."""

import logging
import sys
from functools import cache

import mlx.core as mx

from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.cpu.backend import CpuBackend
from mlx_spec.kernels.cpu.library import KernelsUnavailable, best_library
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import MetalLibrary

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "metal", "cpu", "mlx")


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def has_metal() -> bool:
    return mx.metal.is_available() and on_gpu()


@cache
def metal_autotuner() -> Autotuner:
    return Autotuner(MetalLibrary(mx.fast.metal_kernel), Chip.detect())


def check_backend(name: str) -> None:
    """Refuse a back end that cannot run here, before anything is downloaded for it."""
    if name not in BACKENDS:
        raise ArgumentError(f"Unknown backend {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    if name == "metal" and not has_metal():
        raise MlxSpecError("The metal backend needs a Mac with Apple Silicon. Use backend 'auto'.")
    if name == "cpu":
        try:
            best_library()
        except KernelsUnavailable as error:
            raise MlxSpecError(f"The CPU kernels cannot run: {error}. Or use backend 'mlx'.") from error


def select_backend(name: str, dtype: mx.Dtype, precise: bool) -> Backend:
    """`dtype` is the model's own. Only a GPU keeps it: on a CPU, float32 is faster than 16 bits."""
    check_backend(name)
    if name in ("auto", "metal") and has_metal():
        return metal_autotuner().backend(dtype, precise)
    if name == "cpu" or (name == "auto" and sys.platform == "linux" and not on_gpu()):
        try:
            return CpuBackend(best_library(), precise)
        except KernelsUnavailable as error:
            logger.warning(f"Running on plain MLX, which is far slower than the CPU kernels: {error}.")
    if on_gpu():
        return Backend(dtype, precise)
    backend = Backend(mx.float32, precise)
    backend.tree_size = 1  # on a CPU, stock MLX pays in full for each extra row, so drafting can only lose
    return backend
