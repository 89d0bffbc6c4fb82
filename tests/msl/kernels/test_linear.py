"""The matmul and rotation kernels against the reference implementation, on awkward shapes and the 9B's."""

import platform
from dataclasses import dataclass, replace

import mlx.core as mx
import pytest
from hypothesis import given, strategies

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.experts import ExpertsSpec
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.matmul_variants import PACKED, SPLIT, WHOLE, matmul_source, matmul_variants
from mlx_spec.kernels.metal.tiles import TiledMatrix
from tests.drafters.test_golden import folder, load_dflash, run_blocks
from tests.msl.kernels.common import BF16, F16, F32, assert_near, slow
from tests.support.arrays import matrix, normal
from tests.support.mac import (
    EARLY_M5,
    M2,
    M3_MAX,
    M5,
    ON_MAC,
    quantized_matmul_as_on_a_gpu,
    stand_in_compiler,
    stop_tracing_launches,
)
from tests.support.metal import CHIPS, UseEveryKernel, compiler, make_autotuner, metal_backend
from tests.support.models import assert_close, assert_same_bits

pytestmark = pytest.mark.metal

needs_tiles = pytest.mark.skipif(M5 not in CHIPS, reason="it needs an M5 with macOS 26.4")
needs_m3 = pytest.mark.skipif(ON_MAC and not Chip.detect().has_bfloat16_matrices, reason="it needs an M3 or later")
UNTILED_CHIPS = [M2, EARLY_M5][: len(CHIPS)]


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
            make = backend.gated_linear if self.has("swiglu") else backend.linear
            layer = (backend.embedding_table if self.has("logits") else make)(*self.matrices())

        def run(rows):
            with mx.config.scoped_update(MLX_ENABLE_TF32=1):
                if self.has("logits"):
                    return layer.logits(x[rows], norm)
                return layer(x[rows], norm, residuals[rows] if self.has("residual") else None)

        return run


def check_matmul(chip, rows, layer, variant, source):
    """Compare the kernel with the reference implementation in float32, and with what `pytest --mac` runs for it."""
    backend = metal_backend(layer.dtype, chip, variant=variant)
    actual = layer.build(backend)(slice(rows))
    assert actual.dtype == (F32 if layer.has("logits") else layer.dtype)
    assert_near(actual, layer.build(Backend())(slice(rows)), layer.dtype)
    sources = ["prepare"] * (source != "vector") + [source] + ["finish"] * (variant == SPLIT)
    assert list(backend._library._kernels) == [f"matmul_{name}" for name in sources]
    assert backend._library.launches == len(sources)
    stand_in = layer.build(metal_backend(layer.dtype, chip, stand_in_compiler, variant))(slice(rows))
    assert_near(stand_in, actual, F16 if layer.dtype == F32 else layer.dtype)  # It rounds float32 as an M5 does.


@pytest.mark.parametrize("chip", UNTILED_CHIPS, ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("rows", "layer", "variant"),
    [
        (16, Layer(64, 264, BF16, "norm swiglu"), WHOLE),
        (9, Layer(12288, 40, BF16, "residual"), SPLIT),
        (8, Layer(2208, 41, F16, "norm bias swiglu", bits=6, group=32), SPLIT),
        (5, Layer(192, 70, F16, "norm"), WHOLE),
        (29, Layer(640, 96, F32, "biased_norm rotations bias swiglu residual", group=128), WHOLE),
        (4, Layer(64, 33, F32, "bias residual", bits=8, group=32), WHOLE),
        slow(16, Layer(1088, 4104, BF16, "norm swiglu"), WHOLE),
        slow(16, Layer(4096, 4096, BF16, "residual"), SPLIT),
        slow(32, Layer(1024, 8200, BF16, "norm logits", bits=8), SPLIT),
        slow(17, Layer(384, 9, F32, "norm bias swiglu", bits=6), WHOLE),
        slow(7, Layer(384, 9, F16, "bias", bits=6, group=128), WHOLE),
        slow(3, Layer(2048, 64, BF16, "rotations swiglu residual", bits=8, group=128), SPLIT),
        slow(13, Layer(32, 8, F16, "biased_norm bias", group=32), WHOLE),
    ],
    ids=str,
)
def test_matmul(chip, rows, layer, variant):
    check_matmul(chip, rows, layer, variant, "tensor" if chip.has_tensor_operations else "simd")


@needs_m3
def test_from_the_m3_on_the_codes_are_multiplied_as_bfloat16():
    layer = Layer(1152, 70, BF16, "norm logits")
    check_matmul(M3_MAX, 7, layer, WHOLE, "simd")
    variants = matmul_variants(metal_backend(BF16, M3_MAX).dispatcher, (70, 1152), bits=4, is_tiled=False, rows=8)
    assert dict(variants[WHOLE].template)["OPERAND"] == BF16
    # The operands hold the same values in both types, so only the offset of the codes can round differently.
    on_m3, on_m2 = (layer.build(metal_backend(BF16, chip, variant=WHOLE))(slice(7)) for chip in (M3_MAX, M2))
    assert_close(on_m3, on_m2, 2e-3)


@pytest.mark.parametrize(
    ("chip", "layer"),
    [
        (M2, Layer(4288, 96, BF16, "norm bias swiglu residual")),
        (M2, Layer(1120, 41, F32, "norm logits", bits=6, group=32)),
        (M5, Layer(1152, 41, BF16, "norm bias swiglu")),
        (M5, Layer(96, 130, F16, "residual", group=32)),
        slow(M5, Layer(2176, 70, BF16, "norm", group=128)),
        slow(M2, Layer(12288, 70, F16, "residual", bits=8)),
    ],
    ids=str,
)
def test_one_row(chip, layer):
    check_matmul(chip, 1, layer, WHOLE, "vector")


def test_one_row_of_a_rotated_matrix_takes_the_kernel_for_several():
    check_matmul(M2, 1, Layer(64, 64, BF16, "biased_norm rotations swiglu"), WHOLE, "simd")


@needs_tiles
@pytest.mark.parametrize(
    ("rows", "layer", "variant"),
    [
        (11, Layer(448, 96, BF16, "norm rotations bias swiglu"), WHOLE),
        (19, Layer(96, 100, F16, "residual", group=32), WHOLE),
        (2, Layer(1088, 41, BF16, "norm bias swiglu residual"), SPLIT),
        (70, Layer(64, 64, BF16, "norm"), WHOLE),
        slow(16, Layer(12288, 64, BF16, "residual"), SPLIT),
        slow(32, Layer(2048, 96, BF16, "biased_norm rotations bias swiglu"), SPLIT),
        slow(4, Layer(256, 8224, BF16, "norm", group=128), WHOLE),
    ],
    ids=str,
)
def test_the_tiled_matmul(rows, layer, variant):
    check_matmul(M5, rows, layer, variant, "packed")


@needs_tiles
@pytest.mark.parametrize(
    ("rows", "layer"),
    [
        (11, Layer(448, 192, BF16, "norm logits")),
        (19, Layer(96, 128, F16, "rotations bias residual", group=32)),
        slow(32, Layer(4096, 320, BF16, "norm logits", group=128)),
    ],
    ids=str,
)
def test_the_packed_matmul_in_mlxs_layout(rows, layer, monkeypatch):
    monkeypatch.setattr(UseEveryKernel, "allows_tiles", False)
    check_matmul(M5, rows, layer, PACKED, "packed")


@pytest.mark.parametrize(
    ("chip", "layer"),
    [
        (EARLY_M5, Layer(64, 64)),
        (M5, Layer(64, 64, F32)),
        (M5, Layer(64, 64, bits=8)),
        (M5, Layer(64, 72, steps="logits")),
    ],
)
def test_other_formats_and_a_head_with_a_partial_tile_are_dequantized_in_registers(chip, layer):
    backend = metal_backend(layer.dtype, chip, stand_in_compiler)
    layer.build(backend)(slice(16))
    assert list(backend._library._kernels) == ["matmul_prepare", "matmul_tensor"]


@given(
    strategies.integers(8, 150),
    strategies.integers(1, 3),
    strategies.sampled_from([32, 64, 128]),
    strategies.booleans(),
)
def test_tiles_give_back_the_same_matrix(width, groups, group_size, gated):
    original = matrix(width * (1 + gated), groups * group_size, group=group_size)
    restored = TiledMatrix(original, gated).in_mlx_layout()
    assert restored.format == original.format
    for name, array in original.arrays.items():
        assert mx.array_equal(restored.arrays[name], array)


@pytest.mark.parametrize("steps", ["norm bias swiglu residual", "rotations"])
def test_a_prefill_through_tiles_gives_what_mlxs_matmul_gives_in_its_own_layout(steps, monkeypatch):
    monkeypatch.setattr(mx, "quantized_matmul", quantized_matmul_as_on_a_gpu)
    layer = Layer(128, 96, BF16, steps)
    results = [layer.build(metal_backend(BF16, chip, stand_in_compiler))(slice(150)) for chip in (M5, M2)]
    assert_same_bits(*(result.astype(F32) for result in results))


@pytest.mark.parametrize("gated", [False, True])
def test_a_tiled_layer_holds_its_weights_once(gated):
    backend = metal_backend(BF16, M5, stand_in_compiler)
    mx.synchronize()
    before = mx.get_active_memory()
    matrices = [matrix(512, 2048, seed=seed) for seed in range(1 + gated)]
    size = sum(array.nbytes for weights in matrices for array in weights.arrays.values())
    layer = (backend.gated_linear if gated else backend.linear)(*matrices)
    del matrices
    for step in (lambda: None, lambda: mx.eval(layer(normal(150, 2048))), layer._matmul.leave_tiles):
        step()
        mx.synchronize()
        assert mx.get_active_memory() - before == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("chip", "outputs", "threadgroups"), [(M2, 4096, 256), (M2, 24576, 384), (M3_MAX, 4096, 512), (M3_MAX, 24576, 768)]
)
def test_a_larger_gpu_gets_more_threadgroups(chip, outputs, threadgroups):
    variants = matmul_variants(metal_backend(BF16, chip).dispatcher, (outputs, 4096), bits=4, is_tiled=False, rows=8)
    default = next(iter(variants.values()))
    assert outputs // default.columns * default.splits == threadgroups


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
    assert list(backend._library._kernels) == ["matmul_prepare", "matmul_finish"]


@pytest.mark.parametrize("compile_kernel", [stand_in_compiler, slow(None)], ids=["stand-in", "kernels"])
def test_uzus_drafter_in_bfloat16_stays_near_its_golden_values(compile_kernel, monkeypatch):
    if compile_kernel:
        stop_tracing_launches(monkeypatch.setattr)

    def compile_any(name, **source):
        return (compile_kernel if compile_kernel and "matmul" in name else compiler())(name=name, **source)

    backend = metal_backend(BF16, M2, compile_any)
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
    assert len(backends[0]._library._traced_launches) == 6  # Each has one of `matmul_prepare` too.


def test_a_heads_logits_are_never_rounded_to_16_bits():
    layer = Layer(64, 33, BF16, "logits")
    assert_close(layer.build(metal_backend(BF16))(slice(5)), layer.build(Backend())(slice(5)), 1e-3)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_fused_norm_does_not_overflow_float16(rows):
    weights = matrix(32, 64, dtype=F16)
    x = (1e4 * normal(rows, 64)).astype(F16)
    actual, expected = (
        backend.linear(weights)(x, backend.norm(mx.full(64, 20), 1e-6)) for backend in (metal_backend(F16), Backend())
    )
    assert_near(actual, expected, F16)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(1120, 40, BF16, "norm bias logits", group=32),  # In float32, any change in the order of the sums shows.
        Layer(1088, 40, BF16, "norm swiglu"),
        Layer(192, 64, BF16, "norm logits"),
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
    compilations = backend._library.compilations
    for rows in (slice(0, 1), slice(69, 70), slice(5, 8), slice(13, 29), slice(30, 63)):
        assert_same_bits(run(rows).astype(F32), together[rows].astype(F32))
    assert backend._library.compilations == compilations


THREE_BIT_EXPERTS = ExpertsSpec(matrix(128, 64, bits=3, experts=[2]), matrix(64, 64, bits=3, experts=[2]), top_k=1)


@pytest.mark.parametrize(
    ("chip", "build", "message"),
    [
        (M2, lambda backend: backend.linear(matrix(32, 64, bits=3)), "a 3-bit affine matrix of 32 x 64"),
        (M2, lambda backend: backend.gated_linear(matrix(32, 64), matrix(32, 64, bits=5)), "a 5-bit affine"),
        (M2, lambda backend: backend.linear(Matrix(normal(32, 40))), "an unquantized matrix of 32 x 40"),
        (M2, lambda backend: backend.experts(THREE_BIT_EXPERTS), "exact mode needs experts"),
        (replace(M5, macos="26.1"), lambda backend: backend.linear(matrix(32, 64)), "needs macOS 26.2"),
    ],
)
def test_the_exact_mode_refuses_a_layer_that_it_has_no_kernel_for(chip, build, message):
    with pytest.raises(MlxSpecError, match=message):
        build(metal_backend(BF16, chip, exact=True))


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


SHAPES = {"rotate": {"rows": 1, "inputs": 128, "outputs": 256, "gated": True}}
FAULTS = [("rotate", "up += float(y[at + size_t(output_width(outputs))])", "up += float(y[at])")]
BARRIER_CHECKS = {
    "matmul_prepare.metal": lambda: test_matmul(M2, 2, Layer(1088, 33, BF16, "norm"), WHOLE),
    "matmul_simd.metal": lambda: test_matmul(M2, 2, Layer(128, 33), WHOLE),
    "matmul_tensor.metal": lambda: test_matmul(EARLY_M5, 2, Layer(256, 33), WHOLE),
    "matmul_packed.metal": lambda: test_the_tiled_matmul(4, Layer(64, 64), WHOLE),
    "matmul_vector.metal": lambda: test_one_row(M2, Layer(64, 33, F16, "norm")),
}
