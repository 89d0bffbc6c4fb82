"""Packs the experts of a mixture-of-experts layer for the kernel in experts.h, and launches it."""

import mlx.core as mx

from mlx_spec.kernels.cpu.library import READS_INPUTS_ONLY, CpuLibrary
from mlx_spec.kernels.cpu.linear import TILE, PackedLinear, can_pack, can_pack_gated, interleave
from mlx_spec.kernels.matrix import Matrix


def can_pack_experts(gate: Matrix, up: Matrix, down: Matrix) -> bool:
    """Return whether the kernel supports these experts. Each expert's outputs must be a whole number of tiles."""
    return can_pack_gated(gate, up) and can_pack(down) and down.shape[0] % TILE == 0


def _flatten_experts(matrix: Matrix) -> Matrix:
    """Return one matrix with the outputs of all the experts, one expert after another."""
    return matrix.with_arrays({name: array.flatten(0, 1) for name, array in matrix.arrays.items()})


class CpuExperts:
    """An `Experts` that runs all three matmuls of all the chosen experts in one launch."""

    def __init__(self, library: CpuLibrary, gate: Matrix, up: Matrix, down: Matrix, precise: bool) -> None:
        # The interleaved copy has no name, so that it is freed before the next matrix is packed.
        packed_gate_up = PackedLinear(
            library, interleave(_flatten_experts(gate), _flatten_experts(up)), precise, gated=True
        )
        packed_down = PackedLinear(library, _flatten_experts(down), precise)
        self._kernel = library["experts"]
        self._weights = [packed_gate_up.packed, packed_down.packed]
        expert_count = gate.weight.shape[0]
        self._numbers = (
            *packed_gate_up.format,
            *packed_down.format,
            packed_gate_up.uses_int8,
            packed_down.uses_int8,
            expert_count,
        )

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        inputs = [*self._weights, x, chosen, weights]
        numbers = (*self._numbers, *chosen.shape)
        return self._kernel(inputs, [(x.shape, mx.float32)], numbers, READS_INPUTS_ONLY)[0]
