"""The metal back end for tests: on the GPU of a Mac, and in the emulator elsewhere."""

import mlx.core as mx

from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import Library

ON_MAC = mx.metal.is_available()
M2 = Chip("Apple M2", "applegpu_g14g", "15.5")
M5 = Chip("Apple M5", "applegpu_g17g", "26.2")
# The tensor operations compile only where the chip and macOS have them.
CHIPS = [M2] if ON_MAC and not Chip.detect().has_tensor_operations else [M2, M5]


class AdmitAll:
    def admits(self, name, dtype):
        return True

    def record_failure(self, name, dtype, error):
        raise error


def compiler():
    if ON_MAC:
        return mx.fast.metal_kernel
    from tests.msl.emulator import Emulator

    return Emulator()


def metal_backend(dtype=mx.float32, chip=M2, compile_kernel=None):
    return MetalBackend(Library(compile_kernel or compiler()), AdmitAll(), chip, dtype)
