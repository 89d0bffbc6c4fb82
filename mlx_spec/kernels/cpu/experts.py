"""Packs experts for experts.h, and launches it."""

import mlx.core as mx

from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.cpu.linear import TILE, PackedLinear, can_gate, can_pack, interleave
from mlx_spec.kernels.matrix import Matrix


def can_mix(gate: Matrix, up: Matrix, down: Matrix) -> bool:
    return can_gate(gate, up) and can_pack(down) and down.shape[0] % TILE == 0


def _flatten(matrix: Matrix) -> Matrix:
    return matrix.with_arrays({name: array.flatten(0, 1) for name, array in matrix.arrays.items()})


class CpuExperts:
    def __init__(self, library: CpuLibrary, gate: Matrix, up: Matrix, down: Matrix, precise: bool) -> None:
        first = PackedLinear(library, interleave(_flatten(gate), _flatten(up)), precise, gated=True)
        second = PackedLinear(library, _flatten(down), precise)
        self._launch, self._packed = library["experts"], [first.packed, second.packed]
        self._numbers = (*first.format, *second.format, first.int8, second.int8, gate.weight.shape[0])

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        numbers = (*self._numbers, *chosen.shape)
        return self._launch([*self._packed, x, chosen, weights], [(x.shape, mx.float32)], numbers, 0)[0]
