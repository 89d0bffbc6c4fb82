"""The metal backend for tests: on the GPU of a Mac, and in the emulator elsewhere."""

import mlx.core as mx

from mlx_spec.kernels import select
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.dispatcher import KernelSelector
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.workloads import check_case
from tests.support.mac import EARLY_M5, M2, M5, ON_MAC, SMALL_WORKLOADS, fixed_timer

# The tensor operations compile only where the chip and macOS have them.
CHIPS = [M2, M5]
if ON_MAC:
    _chip = Chip.detect()
    CHIPS = [M2] if not _chip.has_tensor_operations else [M2, M5 if _chip.has_packed_tensors else EARLY_M5]


class UseEveryKernel(KernelSelector):
    """A kernel selector that uses every kernel, and raises an error where the autotuner would fall back.

    Of several variants it takes the one with the number `variant`, or else the default.
    """

    def __init__(self, variant=None):
        self._variant = variant

    def choose(self, variants):
        return next((case for case in variants if case.variant == self._variant), variants[0])


def compiler():
    """Return `mx.fast.metal_kernel` on a Mac, and the emulator elsewhere."""
    if ON_MAC:
        return mx.fast.metal_kernel
    from tests.msl.emulator import Emulator

    return Emulator()


def metal_backend(dtype=mx.float32, chip=M2, compile_kernel=None, variant=None, exact=False):
    """Return a backend that uses every kernel."""
    return MetalBackend(MetalLibrary(compile_kernel or compiler()), UseEveryKernel(variant), chip, dtype, exact=exact)


def make_autotuner(edit=lambda source: source, kernel_seconds=1.0, chip=M2, compile_kernel=None):
    """Return an autotuner with small workloads and a fixed timer. Each kernel's body passes through `edit`."""
    compile_kernel = compile_kernel or compiler()
    library = MetalLibrary(lambda source, **others: compile_kernel(source=edit(source), **others))
    return Autotuner(library, chip, SMALL_WORKLOADS, fixed_timer(kernel_seconds))


def autotune(autotuner, case):
    """Ask for a case as a layer would, check and race it, and return its result, or that of a check that failed."""
    autotuner.choose((case,))
    autotuner.prepare(thoroughly=True)
    results = autotuner.results()
    return results.get(case, results.get(check_case(case)))


def is_used(autotuner, case):
    autotune(autotuner, case)
    return autotuner.choose((case,)) == case


def use_autotuner(monkeypatch, autotuner):
    """Make `load()` and `doctor` choose the metal backend, with this autotuner."""
    monkeypatch.setattr(select, "has_metal", lambda: True)
    monkeypatch.setattr(select, "metal_autotuner", lambda: autotuner)
