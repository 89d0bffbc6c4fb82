"""Makes `load()` choose as it would on a Mac, for `pytest --mac`.

The backend is the real `metal` one, in the model's own dtype. The emulator is too slow for whole models, so the matmul
kernels are replaced by MLX operations that round as they do, and every other kernel is declared slower than its
reference implementation.

On a real Mac the real kernels run. There a kernel is used whenever it is correct, so that no timing decides a test.
"""

import itertools
import sys
import weakref
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_spec.kernels import select
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.compare import FASTER, SLOWER, AutotuneResult
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.steps import Step
from mlx_spec.kernels.metal.workloads.base import WorkloadLimits
from mlx_spec.kernels.rotation import hadamard
from mlx_spec.zoo import cards

ON_MAC = mx.metal.is_available()
M2 = Chip("Apple M2", "applegpu_g14g", "15.5")
M5 = Chip("Apple M5", "applegpu_g17g", "26.2")
SIMULATED_CHIPS = {"m2": M2, "m5": M5}
THIS_MAC = "this"
LAUNCHER = Path(__file__).with_name("mac_launcher.py")
SMALL_WORKLOADS = WorkloadLimits(layers=2, matrix_weights=2**14, context=40, vocabulary=1100)

_builtin_quantized_matmul = mx.quantized_matmul
_dense_weights = {}
_chosen = None


class FixedAutotuner(Autotuner):
    """An autotuner that compares nothing. The function `is_faster(case)` gives it each result."""

    def __init__(self, compile_kernel, chip, is_faster=lambda case: True):
        super().__init__(MetalLibrary(compile_kernel), chip)
        self._is_faster = is_faster

    def _autotune(self, case):
        if self._is_faster(case):
            return AutotuneResult(FASTER, milliseconds=1.0, reference_milliseconds=2.0)
        return AutotuneResult(SLOWER, milliseconds=3.0, reference_milliseconds=2.0)


class StandInAutotuner(FixedAutotuner):
    """Chooses only the matmul kernels, which have stand-ins. The exact mode needs others too, so it cannot run."""

    def __init__(self, chip):
        super().__init__(stand_in_compiler, chip, is_faster=lambda case: case.kernel.startswith("matmul"))

    def first_correct(self, variants):
        return None


def fixed_timer(kernel_seconds=1.0):
    """Return a timer by which a reference implementation takes 2 seconds. The autotuner times the kernel first."""
    times = itertools.cycle([kernel_seconds, 2.0])
    return lambda workload: next(times)


def command(chip=None):
    """Return the arguments that start the command line in a new process.

    The new process runs as the same Mac as this one. If this one runs as no Mac, `chip` can name one to simulate.
    """
    name = _chosen or chip
    return [sys.executable, "-m", "mlx_spec"] if name is None else [sys.executable, str(LAUNCHER), name]


def run_as(name):
    """Make the rest of this process run as the Mac `name`, which is "m2", "m5" or `THIS_MAC`."""
    global _chosen
    _chosen = name
    if name == THIS_MAC:
        library = MetalLibrary(mx.fast.metal_kernel)
        select.metal_autotuner = cache(lambda: Autotuner(library, Chip.detect(), SMALL_WORKLOADS, fixed_timer()))
    else:
        simulate(SIMULATED_CHIPS[name], setattr)


def simulate(chip, patch):
    """Simulate a Mac with this chip. `patch` is `setattr`, or that of pytest's `monkeypatch`."""
    patch(select, "on_gpu", lambda: True)
    patch(cards, "on_gpu", lambda: True)
    patch(select, "has_metal", lambda: True)
    patch(select, "metal_autotuner", cache(lambda: StandInAutotuner(chip)))
    patch(mx, "quantized_matmul", quantized_matmul_as_on_a_gpu)


def _dense(words, scales, biases, **quantization):
    """Dequantize a matrix to float32. The result is cached until the matrix's arrays are freed."""
    key = id(words), id(scales)
    if key not in _dense_weights:
        is_affine = biases is not None
        factors = (scales.astype(mx.float32), biases.astype(mx.float32)) if is_affine else (scales,)
        _dense_weights[key] = mx.dequantize(words, *factors, **quantization, dtype=mx.float32)
        for array in (words, scales):
            weakref.finalize(array, _dense_weights.pop, key, None)
    return _dense_weights[key]


def quantized_matmul_as_on_a_gpu(x, w, scales, biases=None, transpose=True, group_size=None, bits=None, mode="affine"):
    """A GPU adds up the products in float32. MLX on a CPU adds them in 16 bits, and is also far slower."""
    if w.ndim != 2 or not transpose:
        return _builtin_quantized_matmul(x, w, scales, biases, transpose, group_size, bits, mode)
    dense = _dense(w, scales, biases, group_size=group_size, bits=bits, mode=mode)
    return (x.astype(mx.float32) @ dense.T).astype(x.dtype if biases is None else mx.result_type(x, scales))


def _tensor_operand(values, dtype):
    """Tensor operations take their operands in the model's type, and keep ten bits of a float32's mantissa."""
    if dtype != mx.float32:
        return values.astype(dtype).astype(mx.float32)
    return ((values.view(mx.uint32) + 0x1000) & 0xFFFFE000).view(mx.float32)  # round away the lowest 13 bits


def _steps_before(x, steps, norm_weight, norm_bias, eps, signs):
    """Return the matmul's inputs, and the factor by which a late norm multiplies its products."""
    values = x.astype(mx.float32)
    factor = 1
    if Step.NORM in steps:
        factor = mx.rsqrt((values * values).mean(axis=1, keepdims=True) + eps)
        if Step.LATE_NORM not in steps:
            values, factor = values * factor, 1
        values = values * norm_weight
    if Step.NORM_BIAS in steps:
        values = values + norm_bias
    if Step.ROTATE_INPUT in steps:
        values = hadamard(values * signs[: x.shape[1]])
    return values.astype(x.dtype), factor


def _weights(words, scales, biases, bits, group_size):
    """Return a kernel's matrix in float32. If `biases` has bytes, it holds zero points."""
    if bits == 0:
        return words.astype(mx.float32)
    if biases.dtype == mx.uint8:
        zero_points = biases if bits == 8 else mx.stack([biases & 15, biases >> 4], axis=-1).flatten(1)
        biases = -scales.astype(mx.float32) * zero_points[:, : scales.shape[1]]
        return mx.dequantize(words, scales.astype(mx.float32), biases, group_size, bits)
    return _dense(words, scales, biases, group_size=group_size, bits=bits)


def _stand_in_rotate_in(inputs, template, **_):
    x, *parameters = inputs
    return [_steps_before(x, Step(dict(template)["STEPS"]), *parameters)[0]]


def stand_in_compiler(name, **_):
    """Take the place of `mx.fast.metal_kernel` for the matmul kernels, and for the rotation that may precede one."""
    if name == "mlx_spec_rotate_in":
        return _stand_in_rotate_in
    assert name.startswith("mlx_spec_matmul_")

    def launch(inputs, template, **_):
        x, words, scales, biases, norm_weight, norm_bias, eps, signs, layer_bias, residual = inputs
        parameters = dict(template)
        steps = Step(parameters["STEPS"])
        left, factor = _steps_before(x, steps, norm_weight, norm_bias, eps, signs)
        left = left.astype(mx.float32)
        right = _weights(words, scales, biases, parameters["BITS"], parameters["GROUP"])
        if name == "mlx_spec_matmul_tensor":
            left = _tensor_operand(left, x.dtype)
            right = _tensor_operand(right, x.dtype)
        y = left @ right.T * factor
        if Step.ROTATE_OUTPUT in steps:
            y = hadamard(y) * signs[x.shape[1] :]
        if Step.BIAS in steps:
            y += layer_bias
        if Step.SWIGLU in steps:
            gate, up = mx.split(y, 2, axis=1)
            y = gate * mx.sigmoid(gate) * up
        if Step.RESIDUAL in steps:
            y += residual
        return [y.astype(parameters["OUT"])]

    return launch
