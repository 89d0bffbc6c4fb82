"""The metal back end for tests: on the GPU of a Mac, and in the emulator elsewhere."""

import itertools

import mlx.core as mx

from mlx_spec.kernels import select
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import MetalLibrary
from tests.support.mac import M2, M5, ON_MAC, SMALL_TRIALS

# The tensor operations compile only where the chip and macOS have them.
CHIPS = [M2] if ON_MAC and not Chip.detect().has_tensor_operations else [M2, M5]


class AdmitAll:
    def admits(self, case):
        return True

    def record_failure(self, case, error):
        raise error


def compiler():
    if ON_MAC:
        return mx.fast.metal_kernel
    from tests.msl.emulator import Emulator

    return Emulator()


def metal_backend(dtype=mx.float32, chip=M2, compile_kernel=None):
    return MetalBackend(MetalLibrary(compile_kernel or compiler()), AdmitAll(), chip, dtype)


def admission(edit=lambda source: source, ours=1.0, chip=M2):
    """Return an admission with small trials, whose sources pass through `edit`. On its clock a twin takes 2 seconds."""
    compile_kernel = compiler()
    library = MetalLibrary(lambda source, **others: compile_kernel(source=edit(source), **others))
    times = itertools.cycle([ours, 2.0])
    return Autotuner(library, chip, SMALL_TRIALS, clock=lambda _: next(times))


def use_admission(monkeypatch, judge):
    """Make `load()` and `doctor` choose the metal back end, with this admission."""
    monkeypatch.setattr(select, "has_metal", lambda: True)
    monkeypatch.setattr(select, "metal_autotuner", lambda: judge)
