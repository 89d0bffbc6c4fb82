"""The workloads of the matmul and rotation kernels."""

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase
from mlx_spec.kernels.metal.matmul import KERNEL_NAMES
from mlx_spec.kernels.metal.matmul_variants import NARROW, PACKED, WIDE, has_packed_matmul, matmul_source
from mlx_spec.kernels.metal.workloads.base import (
    NORM_EPS,
    LayerFunction,
    Workload,
    WorkloadLimits,
    normal,
    one_after_another,
    random_matrix,
)

# A matrix is cut to a multiple of this many outputs, which every variant takes, with or without SwiGLU.
OUTPUTS_MULTIPLE = 64


def _matmul(
    backend: Backend,
    limits: WorkloadLimits,
    rows: int,
    outputs: int,
    inputs: int,
    group_size: int,
    gated: bool,
    bits: int = 4,
    normed: bool = False,
    norm_bias: bool = False,
    rotated: bool = False,
    biased: bool = False,
    residual: bool = False,
    zero_points: bool = False,
    float32_output: bool = False,
) -> Workload:
    most_outputs = max(1, limits.matrix_weights // inputs // OUTPUTS_MULTIPLE) * OUTPUTS_MULTIPLE
    width = min(outputs, most_outputs) // (2 if gated else 1)
    optional_arrays = {
        "bias": 0.5 * normal(width) if biased else None,
        "input_signs": mx.sign(normal(inputs, seed=1)) if rotated else None,
        "output_signs": mx.sign(normal(width, seed=2)) if rotated else None,
    }
    norm = None
    if normed:
        norm = backend.norm(1 + 0.1 * normal(inputs), NORM_EPS, 0.3 * normal(inputs, seed=3) if norm_bias else None)
    added = normal(rows, width, seed=4).astype(backend.dtype) if residual else None
    mx.eval(added)

    def make_matrix(seed: int) -> Matrix:
        return random_matrix(width, inputs, group_size, seed, bits, zero_points).with_arrays(optional_arrays)

    def make_layer(seed: int) -> LayerFunction:
        matrix = make_matrix(2 * seed)
        if float32_output:
            return partial(backend.embedding_table(matrix).logits, norm=norm)
        layer = backend.gated_linear(matrix, make_matrix(2 * seed + 1)) if gated else backend.linear(matrix)
        return partial(layer, norm=norm, residual=added)

    x = normal(rows, inputs)
    if normed:
        x = 3 * x  # so that a kernel cannot skip the norm unnoticed
    return one_after_another([make_layer(seed) for seed in range(limits.layers)], x.astype(backend.dtype))


def _rotate(backend: Backend, limits: WorkloadLimits, rows: int, inputs: int, outputs: int, gated: bool) -> Workload:
    def repeat_inputs(x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        """Take the place of the matmul, whose time would hide that of the rotations."""
        return mx.tile(x, (1, math.ceil(outputs / inputs)))[:, :outputs]

    signs = {"input_signs": mx.sign(normal(inputs)), "output_signs": mx.sign(normal(outputs, seed=1))}
    matrix = Matrix(mx.zeros((outputs, 0)), bias=normal(outputs)).with_arrays(signs)
    layer = backend.rotated_linear(matrix, gated, repeat_inputs)
    norm = backend.norm(1 + 0.1 * normal(inputs), NORM_EPS, bias=0.1 * normal(inputs, seed=2))
    return one_after_another([lambda x: layer(x, norm)] * limits.layers, normal(rows, inputs).astype(backend.dtype))


WORKLOADS: dict[str, Callable[..., Workload]] = dict.fromkeys(KERNEL_NAMES.values(), _matmul)
WORKLOADS["rotate"] = _rotate


def survey(dispatcher: Dispatcher) -> list[KernelCase]:
    """Return the cases that `mlx-spec doctor` autotunes: some shapes of Qwen3.5-9B and its drafter."""
    quantization = {"bits": 4, "group_size": 64}
    gate_up = {"outputs": 24576, "inputs": 4096, "gated": True, "normed": True, **quantization}
    down = {"outputs": 4096, "inputs": 12288, "gated": False, "residual": True, **quantization}
    cases = [
        dispatcher.case("rotate", rows=1, inputs=2048, outputs=4096, gated=True),
        dispatcher.case("matmul_1", rows=1, variant=WIDE, **gate_up),
    ]
    if matmul_source(dispatcher) is None:
        return cases
    cases.append(dispatcher.case("matmul_4", rows=4, variant=WIDE, **gate_up))
    cases.append(dispatcher.case("matmul_8", rows=8, variant=WIDE, **down))
    cases.append(dispatcher.case("matmul_16", rows=16, variant=WIDE, **gate_up))
    cases.append(dispatcher.case("matmul_16", rows=16, variant=NARROW, **gate_up))
    if has_packed_matmul(dispatcher):
        cases.append(dispatcher.case("matmul_16", rows=16, variant=PACKED, **gate_up))
    cases.append(dispatcher.case("matmul_32", rows=32, variant=WIDE, **down))
    return cases
