"""The workloads of the matmul and rotation kernels."""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase
from mlx_spec.kernels.metal.linear import matmul_source
from mlx_spec.kernels.metal.workloads.base import (
    NORM_EPS,
    Workload,
    WorkloadLimits,
    normal,
    one_after_another,
    random_matrix,
)

MIN_MATRIX_OUTPUTS = 64


def _matmul(
    backend: Backend, limits: WorkloadLimits, rows: int, outputs: int, inputs: int, group_size: int, gated: bool
) -> Workload:
    outputs = min(outputs, max(MIN_MATRIX_OUTPUTS, limits.matrix_weights // inputs))

    def make_layer(seed: int) -> Linear:
        if not gated:
            return backend.linear(random_matrix(outputs, inputs, group_size, seed))
        gate = random_matrix(outputs // 2, inputs, group_size, seed=2 * seed)
        up = random_matrix(outputs // 2, inputs, group_size, seed=2 * seed + 1)
        return backend.gated_linear(gate, up)

    layers = [make_layer(seed) for seed in range(limits.layers)]
    return one_after_another(layers, normal(rows, inputs).astype(backend.dtype))


def _rotate(backend: Backend, limits: WorkloadLimits, rows: int, inputs: int, outputs: int, gated: bool) -> Workload:
    def repeat_inputs(x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        """Take the place of the matmul, whose time would hide that of the rotations."""
        return mx.tile(x, (1, math.ceil(outputs / inputs)))[:, :outputs]

    signs = {"input_signs": mx.sign(normal(inputs)), "output_signs": mx.sign(normal(outputs, seed=1))}
    matrix = Matrix(mx.zeros((outputs, 0)), bias=normal(outputs)).with_arrays(signs)
    layer = backend.rotated_linear(matrix, gated, repeat_inputs)
    norm = backend.norm(1 + 0.1 * normal(inputs), NORM_EPS, bias=0.1 * normal(inputs, seed=2))
    return one_after_another([lambda x: layer(x, norm)] * limits.layers, normal(rows, inputs).astype(backend.dtype))


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "matmul_4": _matmul,
    "matmul_8": _matmul,
    "matmul_16": _matmul,
    "rotate": _rotate,
}


def survey(dispatcher: Dispatcher) -> list[KernelCase]:
    """Return the cases that `mlx-spec doctor` autotunes: some shapes of Qwen3.5-9B and its drafter."""
    gate_up = {"outputs": 24576, "inputs": 4096, "group_size": 64, "gated": True}
    down = {"outputs": 4096, "inputs": 12288, "group_size": 64, "gated": False}
    cases = [dispatcher.case("rotate", rows=1, inputs=2048, outputs=4096, gated=True)]
    if matmul_source(dispatcher) is not None:
        cases.append(dispatcher.case("matmul_4", rows=4, **gate_up))
        cases.append(dispatcher.case("matmul_8", rows=8, **down))
        cases.append(dispatcher.case("matmul_16", rows=16, **gate_up))
    return cases
