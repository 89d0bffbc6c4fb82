"""The matmul and rotation kernels against the reference implementation, on awkward shapes and the 9B's."""

import platform

import mlx.core as mx
import pytest

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.linear import matmul_source
from tests.msl.kernels.common import BF16, F16, F32, assert_near
from tests.support.arrays import matrix, normal
from tests.support.mac import M2, M5, SMALL_WORKLOADS, stand_in_compiler
from tests.support.metal import CHIPS, compiler, make_autotuner, metal_backend

pytestmark = pytest.mark.metal


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group", "dtype", "gated"),
    [
        (16, 4096, 4096, 64, BF16, False),
        (9, 12288, 128, 64, BF16, False),
        (8, 4096, 96, 64, F16, True),
        (2, 64, 33, 32, F32, False),
        (13, 640, 41, 128, F32, True),
        (1, 64, 32, 64, F32, True),
        (17, 64, 32, 64, F32, False),
    ],
    ids=str,
)
def test_matmul(chip, rows, inputs, outputs, group, dtype, gated):
    matrices = [matrix(outputs, inputs, 4, group, dtype, seed) for seed in range(2 if gated else 1)]
    x = normal(rows, inputs).astype(dtype)
    residual = normal(rows, outputs).astype(dtype)
    backends = metal_backend(dtype, chip), metal_backend(dtype, chip, stand_in_compiler), Backend()
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):  # without it, float32 does not get the tensor operations
        layers = [(backend.gated_linear if gated else backend.linear)(*matrices) for backend in backends]
    actual, stand_in, reference = (layer(x, residual=residual) for layer in layers)
    assert_near(actual, reference, dtype)
    assert backends[0]._library.launches == (1 if 2 <= rows <= 16 else 0)
    assert_near(stand_in, actual, F16 if dtype == F32 else dtype)  # what --mac runs; it rounds float32 as an M5 does


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"), [(16, 4096, 64, BF16), (1, 64, 96, F16), (3, 192, 32, F32)], ids=str
)
def test_rotations(rows, inputs, outputs, dtype):
    signs = {"input_signs": mx.sign(normal(inputs)), "output_signs": mx.sign(normal(outputs, seed=1))}
    gate, up = (matrix(outputs, inputs, dtype=F32, seed=seed).with_arrays(signs) for seed in (0, 1))
    x = normal(rows, inputs).astype(dtype)
    residual = normal(rows, outputs).astype(dtype)
    results = []
    for backend in (metal_backend(dtype), Backend()):
        norm = backend.norm(1 + 0.1 * normal(inputs), 1e-6, 0.1 * normal(inputs))
        results.append(mx.stack([backend.gated_linear(gate, up)(x, norm), backend.linear(up)(x, residual=residual)]))
    assert_near(*results, dtype)


@pytest.mark.usefixtures("empty_cache")
def test_each_shape_is_autotuned_on_its_own():
    """By this timer our matmul takes 3.5 seconds for any number of rows, and MLX's takes one for each row."""
    timed_shapes = []

    def timer(workload):
        timed_shapes.append(workload()[0].shape)
        is_kernel = len(timed_shapes) % 2 == 1
        rows = timed_shapes[-1][0]
        return 3.5 if is_kernel else rows

    autotuner = Autotuner(MetalLibrary(compiler()), M2, SMALL_WORKLOADS, timer)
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


SHAPES = {
    "matmul_4": {"rows": 4, "outputs": 128, "inputs": 128, "group_size": 64, "gated": True},
    "matmul_8": {"rows": 8, "outputs": 128, "inputs": 128, "group_size": 64, "gated": True},
    "matmul_16": {"rows": 16, "outputs": 128, "inputs": 128, "group_size": 64, "gated": True},
    "rotate": {"rows": 1, "inputs": 128, "outputs": 256, "gated": True},
}
FAULTS = [("matmul_8", "& 15u", "& 7u"), ("rotate", "* signs[up]", "")]
BARRIER_CHECKS = {
    "matmul_simd.metal": lambda: test_matmul(M2, 2, 64, 33, 32, F32, gated=False),
    "matmul_tensor.metal": lambda: test_matmul(M5, 2, 64, 33, 32, F32, gated=False),
}
