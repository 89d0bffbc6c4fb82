"""The matmul and rotation kernels against the reference implementation, on awkward shapes and the 9B's."""

import platform
from dataclasses import dataclass, replace

import mlx.core as mx
import pytest

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix, pack_zero_points
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.matmul_variants import NARROW, PACKED, WIDE, matmul_source
from tests.drafters.test_golden import folder, load_dflash, run_blocks
from tests.msl.kernels.common import BF16, F16, F32, assert_near, slow
from tests.support.arrays import matrix, normal
from tests.support.mac import (
    M2,
    M5,
    ON_MAC,
    SMALL_WORKLOADS,
    FixedAutotuner,
    quantized_matmul_as_on_a_gpu,
    stand_in_compiler,
)
from tests.support.metal import CHIPS, compiler, make_autotuner, metal_backend
from tests.support.models import assert_close, assert_same_bits

pytestmark = pytest.mark.metal

NEWER_M5 = replace(M5, macos="26.4")
needs_packed_tensors = pytest.mark.skipif(
    ON_MAC and not Chip.detect().has_packed_tensors, reason="it needs an M5 with macOS 26.4"
)


@dataclass(frozen=True)
class Layer:
    """A random linear layer. `steps` names what it has besides the matmul, and `outputs` is the size of its result."""

    inputs: int
    outputs: int
    dtype: mx.Dtype = BF16
    steps: str = ""
    bits: int = 4
    group: int = 64

    def __str__(self):
        return f"{self.outputs}x{self.inputs} {self.dtype} {self.bits} bits {self.steps}"

    def has(self, step):
        return step in self.steps.split()

    def matrices(self):
        signs = {"input_signs": mx.sign(normal(self.inputs)), "output_signs": mx.sign(normal(self.outputs, seed=1))}
        for seed in range(2 if self.has("swiglu") else 1):
            weights = matrix(self.outputs, self.inputs, self.bits, self.group, self.dtype, seed)
            if not self.has("bias"):
                weights = replace(weights, bias=None)
            if self.has("rotations"):
                weights = weights.with_arrays(signs)
            if self.has("zero_points"):
                zero_points = mx.clip(mx.round(-weights.biases / weights.scales), 0, 2**self.bits - 1).astype(mx.uint8)
                biases = -weights.scales.astype(F32) * zero_points
                weights = replace(weights, biases=biases, zero_points=pack_zero_points(zero_points, self.bits))
            yield weights

    def build(self, backend):
        """Return a function that runs the layer on some rows of a fixed input, whose sizes differ widely."""
        x = (normal(200, self.inputs) * mx.exp(0.5 * normal(200, 1))).astype(self.dtype)
        residuals = normal(200, self.outputs).astype(self.dtype)
        norm = None
        if self.has("norm") or self.has("biased_norm"):
            bias = (0.3 * normal(self.inputs, seed=1)).astype(self.dtype) if self.has("biased_norm") else None
            norm = backend.norm((1 + 0.3 * normal(self.inputs, seed=2)).astype(self.dtype), 1e-6, bias)
            x = 5 * x
        with mx.config.scoped_update(MLX_ENABLE_TF32=1):  # without it, float32 does not get the tensor operations
            layer = (backend.gated_linear if self.has("swiglu") else backend.linear)(*self.matrices())
        if self.has("logits"):
            return lambda rows: layer.logits(x[rows], norm)
        return lambda rows: layer(x[rows], norm, residuals[rows] if self.has("residual") else None)


def check_matmul(chip, rows, layer, variant, sources):
    """Compare the kernel with the reference implementation in float32, and with what `pytest --mac` runs for it."""
    backend = metal_backend(layer.dtype, chip, variant=variant)
    actual = layer.build(backend)(slice(rows))
    assert actual.dtype == (F32 if layer.has("logits") else layer.dtype)
    assert_near(actual, layer.build(Backend())(slice(rows)), layer.dtype)
    assert list(backend._library._kernels) == sources
    assert backend._library.launches == len(sources)
    stand_in = layer.build(metal_backend(layer.dtype, chip, stand_in_compiler, variant))(slice(rows))
    assert_near(stand_in, actual, F16 if layer.dtype == F32 else layer.dtype)  # It rounds float32 as an M5 does.


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("rows", "layer", "variant"),
    [
        (16, Layer(64, 4104, BF16, "norm swiglu"), WIDE),
        (9, Layer(12288, 40, BF16, "residual"), NARROW),
        (8, Layer(2208, 41, F16, "norm bias swiglu", bits=6, group=32), WIDE),
        (29, Layer(640, 96, F32, "biased_norm rotations zero_points bias swiglu residual", group=128), WIDE),
        (4, Layer(64, 33, F32, "bias residual", bits=8, group=32), NARROW),
        slow(16, Layer(1088, 4104, BF16, "norm swiglu"), WIDE),
        slow(16, Layer(4096, 4096, BF16, "residual"), WIDE),
        slow(32, Layer(1024, 8200, BF16, "norm logits", bits=8), WIDE),
        slow(17, Layer(352, 9, F32, "norm bias swiglu", bits=6, group=32), NARROW),
        slow(3, Layer(2048, 64, BF16, "rotations zero_points residual", bits=8), WIDE),
        slow(13, Layer(32, 8, F16, "biased_norm bias", group=32), WIDE),
    ],
    ids=str,
)
def test_matmul(chip, rows, layer, variant):
    check_matmul(chip, rows, layer, variant, ["matmul_tensor" if chip.has_tensor_operations else "matmul_simd"])


@pytest.mark.parametrize(
    "layer",
    [
        Layer(4288, 96, BF16, "biased_norm rotations zero_points bias swiglu residual"),
        Layer(1120, 41, F32, "norm logits", bits=6, group=32),
        slow(Layer(12288, 70, F16, "residual", bits=8)),
        slow(Layer(4096, 70, BF16, "norm swiglu")),
    ],
    ids=str,
)
def test_one_row(layer):
    check_matmul(M2, 1, layer, WIDE, ["matmul_vector"])


@needs_packed_tensors
@pytest.mark.parametrize(
    ("rows", "layer"),
    [
        (11, Layer(448, 96, BF16, "norm rotations zero_points bias swiglu")),
        (19, Layer(96, 96, F16, "logits", group=32)),
        slow(16, Layer(12288, 64, BF16, "residual")),
        slow(4, Layer(256, 8224, BF16, "norm", group=128)),
    ],
    ids=str,
)
def test_the_packed_tensor_matmul(rows, layer):
    sources = ["rotate_in", "matmul_packed"] if layer.has("rotations") else ["matmul_packed"]
    check_matmul(NEWER_M5, rows, layer, PACKED, sources)


@pytest.mark.parametrize(
    ("chip", "rows", "layer"),
    [
        (M5, 16, Layer(64, 64)),
        (NEWER_M5, 16, Layer(64, 64, F32)),
        (NEWER_M5, 16, Layer(64, 64, bits=8)),
        (NEWER_M5, 16, Layer(64, 48, steps="swiglu")),
        (NEWER_M5, 32, Layer(12288, 32)),
    ],
)
def test_the_packed_variant_is_not_offered_where_it_cannot_run(chip, rows, layer):
    backend = metal_backend(layer.dtype, chip, stand_in_compiler, PACKED)
    layer.build(backend)(slice(rows))
    assert list(backend._library._kernels) == ["matmul_tensor"]


@pytest.mark.parametrize(
    ("rows", "layer"),
    [
        (33, Layer(8256, 32, BF16, "biased_norm rotations bias swiglu residual")),
        (34, Layer(64, 96, F32, "rotations")),
    ],
    ids=str,
)
def test_the_rotations_around_the_built_in_matmul(rows, layer, monkeypatch):
    backend = metal_backend(layer.dtype)
    monkeypatch.setattr(mx, "quantized_matmul", quantized_matmul_as_on_a_gpu)
    assert_near(layer.build(backend)(slice(rows)), layer.build(Backend())(slice(rows)), layer.dtype)
    assert list(backend._library._kernels) == ["rotate_in", "rotate_out"]


@pytest.mark.parametrize("compile_kernel", [stand_in_compiler, slow(None)], ids=["stand-in", "kernels"])
def test_uzus_drafter_in_bfloat16_stays_near_its_golden_values(compile_kernel, empty_cache):
    backend = FixedAutotuner(compile_kernel or compiler(), M2, lambda case: "matmul" in case.kernel).backend(BF16)
    for hidden, values in run_blocks(load_dflash(folder("uzu_bundle"), backend), "uzu_bundle"):
        expected = values["draft_hidden"]
        assert mx.abs(hidden - expected).mean() < 0.03 * mx.abs(expected).mean()
    assert "matmul_simd" in backend._library._kernels


def test_layers_of_one_shape_share_a_trace_only_if_their_rows_and_norms_agree():
    backends = metal_backend(BF16), Backend()
    for seed, (rows, eps) in enumerate([(5, 1e-6), (5, 1e-6), (5, 1e-6), (6, 1e-6), (5, 4.0), (5, 4.0)]):
        weights = matrix(32, 64, 4, 64, BF16, seed)
        x = normal(rows, 64, seed=seed).astype(BF16)
        results = [backend.linear(weights)(x, backend.norm(mx.ones(64), eps)) for backend in backends]
        assert_near(*results, BF16)
    assert len(backends[0]._library._traced_launches) == 3


def test_a_heads_logits_are_never_rounded_to_16_bits():
    layer = Layer(64, 33, BF16, "logits")
    assert_close(layer.build(metal_backend(BF16))(slice(5)), layer.build(Backend())(slice(5)), 1e-4)


def test_a_fused_norm_does_not_overflow_float16():
    weights = matrix(32, 64, dtype=F16)
    x = (1e4 * normal(2, 64)).astype(F16)
    actual, expected = (
        backend.linear(weights)(x, backend.norm(mx.full(64, 20), 1e-6)) for backend in (metal_backend(F16), Backend())
    )
    assert_near(actual, expected, F16)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(1120, 40, BF16, "norm bias logits", group=32),  # In float32, any change in the order of the sums shows.
        Layer(160, 41, F16, "norm bias swiglu residual", bits=0),
        slow(Layer(2048, 40, BF16, "biased_norm bias swiglu residual", bits=6)),
        slow(Layer(1056, 40, BF16, "logits", bits=0)),
        slow(Layer(1088, 40, F32, "norm residual", bits=8)),
    ],
    ids=str,
)
def test_in_the_exact_mode_a_row_does_not_depend_on_the_others(chip, layer):
    backend = metal_backend(layer.dtype, chip, exact=True)
    run = layer.build(backend)
    together = run(slice(70))
    assert_near(together, layer.build(Backend())(slice(70)), layer.dtype)
    for rows in (slice(0, 1), slice(69, 70), slice(5, 8), slice(13, 29), slice(30, 63)):
        assert_same_bits(run(rows).astype(F32), together[rows].astype(F32))
    assert backend._library.compilations == 1


@pytest.mark.parametrize(
    ("chip", "build", "message"),
    [
        (M2, lambda backend: backend.linear(matrix(32, 64, bits=3)), "a 3-bit affine matrix of 32 x 64"),
        (M2, lambda backend: backend.gated_linear(matrix(32, 64), matrix(32, 64, bits=5)), "a 5-bit affine"),
        (M2, lambda backend: backend.linear(Matrix(normal(32, 40))), "an unquantized matrix of 32 x 40"),
        (M2, lambda backend: backend.experts(*[matrix(64, 64, experts=[2])] * 3), "a mixture of experts"),
        (replace(M5, macos="26.1"), lambda backend: backend.linear(matrix(32, 64)), "needs macOS 26.2"),
    ],
)
def test_the_exact_mode_refuses_a_layer_that_it_has_no_kernel_for(chip, build, message):
    with pytest.raises(MlxSpecError, match=message):
        build(metal_backend(BF16, chip, exact=True))


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("rows", "layer", "exact"),
    [
        (16, Layer(128, 64, BF16, "biased_norm rotations zero_points bias swiglu residual"), False),
        (1, Layer(128, 64, F16, "norm logits", bits=6), False),
        (40, Layer(128, 64, BF16, "norm residual", bits=0), True),
    ],
    ids=str,
)
def test_autotuning_checks_the_same_specializations_that_the_layer_launches(rows, layer, exact):
    autotuner = make_autotuner(chip=NEWER_M5, compile_kernel=stand_in_compiler)
    layer.build(autotuner.backend(layer.dtype, exact=exact))(slice(rows))
    assert {result.outcome for result in autotuner.results().values()} == {"admitted"}
    checked = set(autotuner.library._largest_threadgroups)
    launched = set()
    for case in autotuner.results():
        backend = metal_backend(layer.dtype, NEWER_M5, stand_in_compiler, case.variant, exact)
        layer.build(backend)(slice(rows))
        launched |= set(backend._library._largest_threadgroups)
    assert launched == checked


@pytest.mark.usefixtures("empty_cache")
def test_each_shape_is_autotuned_on_its_own():
    """By this timer our matmul takes 3.5 seconds for any number of rows, and MLX's takes one for each row."""
    timed_shapes = []

    def timer(workload):
        timed_shapes.append(workload()[0].shape)
        is_kernel = len(timed_shapes) % 2 == 1
        rows = timed_shapes[-1][0]
        return 3.5 if is_kernel else rows

    autotuner = Autotuner(MetalLibrary(stand_in_compiler), M2, SMALL_WORKLOADS, timer)
    layer = autotuner.backend(mx.bfloat16).linear(matrix(96, 128, dtype=mx.bfloat16))
    layer(normal(3, 128))
    layer(normal(5, 128))
    assert set(timed_shapes) == {(3, 96), (8, 96)}
    launched = []
    for rows in (3, 5, 8):
        before = autotuner.library.launches
        layer(normal(rows, 128))
        launched.append(autotuner.library.launches > before)
    assert launched == [False, True, True]


@pytest.mark.parametrize(
    ("architecture", "macos", "source"),
    [
        ("applegpu_g17g", "26.2", "matmul_tensor"),
        ("applegpu_g18s", "27.0", "matmul_tensor"),
        ("applegpu_g17g", "26.1.1", None),
        ("applegpu_g16s", "26.2", "matmul_simd"),
        ("air64_v27", "26.2", "matmul_simd"),
    ],
)
def test_tensor_operations_need_m5_and_a_recent_macos(monkeypatch, architecture, macos, source):
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple", "architecture": architecture})
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    backend = make_autotuner(chip=Chip.detect()).backend(mx.bfloat16)
    assert matmul_source(backend.dispatcher) == source
    assert backend.first_draft_budget == (16 if source == "matmul_tensor" else 8)


def test_precise_on_an_m5_keeps_float32_away_from_the_tensor_operations():
    autotuner = make_autotuner(chip=M5)
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        assert matmul_source(autotuner.backend(mx.float32).dispatcher) == "matmul_tensor"
        precise = autotuner.backend(mx.bfloat16, precise=True)
        assert matmul_source(precise.dispatcher) is None
        with precise.running_round(lambda: 1):
            assert not mx.config.get("MLX_ENABLE_TF32", 1)  # which MLX's own operations obey
    assert (
        matmul_source(autotuner.backend(mx.float32).dispatcher) is None
    )  # conftest.py has switched it off, as a user may


SMALL_MATMUL = {"outputs": 128, "inputs": 128, "group_size": 64, "gated": True, "normed": True}
SHAPES = {
    "matmul_1": {"rows": 1, **SMALL_MATMUL},
    "matmul_4": {"rows": 4, **SMALL_MATMUL},
    "matmul_8": {"rows": 8, **SMALL_MATMUL},
    "matmul_16": {"rows": 16, **SMALL_MATMUL},
    "matmul_32": {"rows": 32, **SMALL_MATMUL},
    "rotate": {"rows": 1, "inputs": 128, "outputs": 256, "gated": True},
}
FAULTS = [("matmul_8", "16 + i", "i"), ("rotate", "* float(signs[width + i])", "")]
BARRIER_CHECKS = {
    "matmul.metal": lambda: test_matmul(M2, 2, Layer(1088, 33, BF16, "norm"), WIDE),
    "matmul_inputs.metal": lambda: test_one_row(Layer(64, 33, F16, "norm")),
    "matmul_packed.metal": lambda: test_the_packed_tensor_matmul(4, Layer(256, 64)),
}
