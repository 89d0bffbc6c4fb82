"""Makes `load()` choose as it would on a Mac, for `pytest --mac`.

The backend is the real `metal` one, in the dtype that the Mac would use. The emulator is too slow for most whole
models, so the matmul kernels are replaced by MLX operations that round as they do, and every other kernel is switched
off. An *emulated* Mac runs all the real sources in the emulator, after their real checks.

On a real Mac the real kernels run. There a kernel is used whenever it is correct, so that no timing decides a test.
"""

import sys
import weakref
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_spec.kernels import select
from mlx_spec.kernels.activation import Activation, activate
from mlx_spec.kernels.metal import library as library_module
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.compare import AutotuneResult
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.stalls import StallDetector
from mlx_spec.kernels.metal.steps import Step
from mlx_spec.kernels.metal.workloads import WORKLOADS
from mlx_spec.kernels.metal.workloads.base import WorkloadLimits
from mlx_spec.kernels.rotation import hadamard
from mlx_spec.zoo import cards

ON_MAC = mx.metal.is_available()
M2 = Chip("Apple M2", "applegpu_g14g", "15.5")
M3_MAX = Chip("Apple M3 Max", "applegpu_g15s", "15.5")
M4 = Chip("Apple M4", "applegpu_g16g", "15.5")
M5 = Chip("Apple M5", "applegpu_g17g", "26.5")
EARLY_M5 = Chip("Apple M5", "applegpu_g17g", "26.2")  # Its tensor operations cannot read packed codes.
SIMULATED_CHIPS = {"m2": M2, "m5": M5}
EMULATED = "-emulated"  # after one of those names
THIS_MAC = "this"
LAUNCHER = Path(__file__).with_name("mac_launcher.py")
SMALL_WORKLOADS = WorkloadLimits(layers=2, weight_bytes=2**12, context=40, vocabulary=1100)

_builtin_quantized_matmul = mx.quantized_matmul
_builtin_gather_mm = mx.gather_mm
_dense_weights = {}
_chosen = None


def fixed_timer(kernel_seconds=1.0):
    """Return a timer by which a reference implementation takes 2 seconds. It is the first workload of a race."""
    return lambda workloads: [2.0] + [kernel_seconds] * (len(workloads) - 1)


class TrustingAutotuner(Autotuner):
    """An autotuner that compiles and races as usual, but compares no outputs. Every kernel wins its race."""

    def __init__(self, compile_kernel, chip):
        super().__init__(MetalLibrary(compile_kernel), chip, timer=fixed_timer())

    def _compare(self, kernel, reference, case):
        kernel(1)


class FixedAutotuner(Autotuner):
    """An autotuner that runs no check and no race, and saves nothing. Each kernel is compiled at its first launch."""

    def __init__(self, compile_kernel, chip, only_matmul=False):
        super().__init__(MetalLibrary(compile_kernel), chip)
        self.library.may_compile = True
        self._selection.results.clear()
        if only_matmul:
            self._selection.switched_off |= {name for name in WORKLOADS if not name.startswith("matmul")}

    def _check(self, case):
        self._selection.ready.add(case)

    def _race(self, choice):
        self._selection.results |= dict.fromkeys(choice.variants, AutotuneResult.of_race(1.0, 2.0))

    def _save(self):
        pass


def command(chip=None):
    """Return the arguments that start the command line in a new process.

    The new process runs as the same Mac as this one. If this one runs as no Mac, `chip` can name one to simulate.
    """
    name = _chosen or chip
    return [sys.executable, "-m", "mlx_spec"] if name is None else [sys.executable, str(LAUNCHER), name]


def run_as(name):
    """Make the rest of this process run as the Mac `name`, such as "m2", "m5-emulated" or `THIS_MAC`."""
    global _chosen
    _chosen = name
    if name == THIS_MAC:
        library = MetalLibrary(mx.fast.metal_kernel)
        select.metal_autotuner = cache(lambda: Autotuner(library, Chip.detect(), SMALL_WORKLOADS, fixed_timer()))
    else:
        simulate(SIMULATED_CHIPS[name.removesuffix(EMULATED)], setattr, is_emulated=name.endswith(EMULATED))


def simulate(chip, patch, is_emulated=False):
    """Simulate a Mac with this chip. `patch` is `setattr`, or that of pytest's `monkeypatch`."""

    def make_autotuner():
        if not is_emulated:
            return FixedAutotuner(stand_in_compiler, chip, only_matmul=True)
        from tests.msl.emulator import Emulator

        return Autotuner(MetalLibrary(Emulator()), chip, SMALL_WORKLOADS, fixed_timer())

    patch(select, "on_gpu", lambda: True)
    patch(cards, "on_gpu", lambda: True)
    patch(select, "has_metal", lambda: True)
    patch(select, "metal_autotuner", cache(make_autotuner))
    patch(mx, "quantized_matmul", quantized_matmul_as_on_a_gpu)
    patch(mx, "gather_mm", gather_mm_as_on_a_gpu)
    stop_tracing_launches(patch)
    if is_emulated:  # A round in the emulator would look like a stall.
        patch(StallDetector, "add", lambda *_: False)


def stop_tracing_launches(patch):
    """The stand-ins read the values of their inputs, which a trace does not have. A GPU would trace a third launch."""
    patch(library_module, "compiled", lambda: lambda launch: launch)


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


def gather_mm_as_on_a_gpu(a, b, *arguments, **options):
    """MLX on a CPU has this only in float32."""
    y = _builtin_gather_mm(a.astype(mx.float32), b.astype(mx.float32), *arguments, **options)
    return y.astype(mx.result_type(a, b))


def _tensor_operand(values, dtype):
    """Tensor operations take their operands in the model's type, and keep ten bits of a float32's mantissa."""
    if dtype != mx.float32:
        return values.astype(dtype).astype(mx.float32)
    return ((values.view(mx.uint32) + 0x1000) & 0xFFFFE000).view(mx.float32)  # round away the lowest 13 bits


def _from_tiles(tiles, outputs, is_gated, group_size, dtype):
    """Return a matrix in tiles as float32 weights. The result is cached until the tiles are freed."""
    if id(tiles) not in _dense_weights:
        count, groups, _ = tiles.shape
        codes = tiles[..., :-64].reshape(count, groups, 64, -1)
        scales, biases = mx.split(tiles[..., -64:].view(dtype).reshape(count, groups, 64, 2).astype(mx.float32), 2, -1)
        columns = mx.dequantize(codes, scales, biases, group_size, 4).swapaxes(1, 2).flatten(2)
        halves = mx.split(columns, 2 if is_gated else 1, axis=1)
        _dense_weights[id(tiles)] = mx.concatenate([half.flatten(0, 1)[: outputs // len(halves)] for half in halves])
        weakref.finalize(tiles, _dense_weights.pop, id(tiles), None)
    return _dense_weights[id(tiles)]


def _stand_in_prepare(inputs, output_shapes, **_):
    x, norm_weight, norm_bias, eps, signs, sizes = inputs
    steps = Step(sizes[0].item())
    values = x.astype(mx.float32)
    if Step.NORM in steps:
        values = mx.fast.rms_norm(values, norm_weight.astype(mx.float32), eps)
    if Step.NORM_BIAS in steps:
        values = values + norm_bias
    if Step.ROTATE_INPUT in steps:
        values = hadamard(values * signs)
    padding = output_shapes[0][0] - x.shape[0]
    return [mx.pad(values.astype(x.dtype), [(0, padding), (0, 0)]), mx.zeros(output_shapes[1])]


def _steps_after(y, steps, signs, layer_bias, residual):
    if Step.ROTATE_OUTPUT in steps:
        y = hadamard(y) * signs
    if Step.BIAS in steps:
        y += layer_bias
    if Step.GATED in steps:
        y = activate(*mx.split(y, 2, axis=1), Activation.GEGLU if Step.GELU in steps else Activation.SWIGLU)
    return y + residual if Step.RESIDUAL in steps else y


def _stand_in_finish(inputs, output_dtypes, **_):
    y, *step_inputs, sizes = inputs
    return [_steps_after(y.astype(mx.float32).sum(axis=0), Step(sizes[0].item()), *step_inputs).astype(*output_dtypes)]


def stand_in_compiler(name, input_names, **_):
    """Take the place of `mx.fast.metal_kernel` for the matmul kernels, and for those that come before and after.

    A test that repeats a launch also needs `stop_tracing_launches`.
    """
    source = name.removeprefix("mlx_spec_matmul_")
    if source in ("prepare", "finish"):
        return _stand_in_prepare if source == "prepare" else _stand_in_finish

    def launch(inputs, template, **_):
        arrays = dict(zip(input_names, inputs, strict=True))
        parameters = dict(template)
        dtype = parameters["T"]
        flags, rows, outputs, splits = arrays["sizes"].tolist()
        steps = Step(flags)
        left = arrays["x"][:rows].astype(mx.float32)
        if source == "vector" and Step.NORM in steps:
            left = mx.fast.rms_norm(left, arrays["norm_weight"].astype(mx.float32), arrays["eps"])
        words = arrays["words"]
        if words.ndim == 3:
            right = _from_tiles(words, outputs, Step.GATED in steps, parameters["GROUP"], dtype)
        elif parameters["BITS"] == 0:
            right = words.astype(mx.float32)
        else:
            right = _dense(
                words, arrays["scales"], arrays["biases"], group_size=parameters["GROUP"], bits=parameters["BITS"]
            )
        if source == "tensor":
            left = _tensor_operand(left, dtype)
            right = _tensor_operand(right, dtype)
        y = left @ right.T
        if splits > 1:
            return [mx.pad(y[None], [(0, splits - 1), (0, 0), (0, 0)])]
        y = _steps_after(y, steps, arrays.get("signs"), arrays["layer_bias"], arrays["residual"])
        return [y.astype(parameters["OUT"])]

    return launch


def zeros_compiler(**_):
    """Take the place of `mx.fast.metal_kernel` where only the launches matter. Every output is zeros."""
    return lambda output_shapes, output_dtypes, **_: list(map(mx.zeros, output_shapes, output_dtypes))
