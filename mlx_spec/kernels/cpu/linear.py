"""Packs matrices for linear.h, and launches it."""

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.matrix import Matrix, Norm, stack

TILE = 32
FLOAT_KINDS = (mx.bfloat16, mx.float16, mx.float32)
PACKING_ROWS = 8192  # outputs packed at a time, which bounds the temporary copies


def can_pack(matrix: Matrix) -> bool:
    if matrix.scales is None:
        return matrix.shape[1] % 32 == 0 and matrix.weight.dtype in FLOAT_KINDS
    return matrix.mode == "affine" and matrix.bits in (4, 8)


def can_gate(gate: Matrix, up: Matrix) -> bool:
    return gate.format == up.format and can_pack(gate) and gate.input_signs is None and gate.shape[0] % (TILE // 2) == 0


def interleave(gate: Matrix, up: Matrix) -> Matrix:
    """Each tile gets half a tile of gate outputs, and then their up outputs."""
    order = np.arange(2 * gate.shape[0]).reshape(2, -1, TILE // 2).swapaxes(0, 1).flatten()
    return stack([gate, up]).take(mx.array(order))


def _words(array: mx.array) -> np.ndarray:
    return np.asarray(mx.contiguous(array).view(mx.uint32))


def _blocks(matrix: Matrix, group: int) -> np.ndarray:
    """Up to `PACKING_ROWS` outputs in the layout of packed.h."""
    outputs, inputs = matrix.shape
    words = _words(matrix.weight).reshape(outputs, inputs // group, -1)
    if matrix.scales is not None and matrix.biases is not None:
        affine = _words(mx.stack([matrix.scales, matrix.biases], axis=-1))
        words = np.concatenate([words, affine.repeat(matrix.group_size // group, axis=1)], axis=-1)
    if outputs % TILE:
        words = np.pad(words, [(0, -outputs % TILE), (0, 0), (0, 0)])
    return words.reshape(-1, TILE, *words.shape[1:]).transpose(0, 2, 3, 1)


def _pack(matrix: Matrix, group: int) -> mx.array:
    starts = range(0, matrix.shape[0], PACKING_ROWS)
    parts = (_blocks(matrix.take(slice(start, start + PACKING_ROWS)), group) for start in starts)
    first = next(parts)
    packed = mx.zeros((-(-matrix.shape[0] // TILE), *first.shape[1:]), mx.uint32)
    view = np.asarray(packed)
    view[: len(first)] = first
    for start, part in zip(starts[1:], parts, strict=True):
        view[start // TILE : start // TILE + len(part)] = part
    return packed


class PackedLinear:
    def __init__(self, library: CpuLibrary, matrix: Matrix, precise: bool, gated: bool = False) -> None:
        """A gated `matrix` comes from `interleave`."""
        outputs, self._inputs = matrix.shape
        floats = matrix.weight if matrix.scales is None else matrix.scales
        bits, group = matrix.bits or 8 * floats.itemsize, min(matrix.group_size or 32, 64)
        self._linear, self._embed = library["linear"], library["embed"]
        self.packed = _pack(matrix, group)
        self.format = (outputs, self._inputs, bits, group, FLOAT_KINDS.index(floats.dtype))
        self.int8, self._gated = bits == 4 and not precise, gated
        self._width = outputs // 2 if gated else outputs
        self._bias = [] if matrix.bias is None else [mx.pad(matrix.bias.astype(mx.float32), (0, -outputs % TILE))]
        mx.eval(self._bias)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        rows, inputs = x.shape
        if inputs != self._inputs or x.dtype != mx.float32:
            raise TypeError(f"Expected float32 rows of {self._inputs}, not {x.dtype} {x.shape}.")
        weight, eps, bias = norm or (None, 0.0, None)
        arrays = [self.packed, x, *self._bias]
        if weight is not None:
            arrays.append(weight)
        if bias is not None:
            arrays.append(bias)
        if residual is not None:
            arrays.append(residual)
        present = (len(self._bias), weight is not None, bias is not None, residual is not None)
        numbers = (*self.format, rows, self.int8, self._gated, eps, *present)
        return self._linear(arrays, [((rows, self._width), mx.float32)], numbers, 0)[0]

    def rows(self, ids: mx.array) -> mx.array:
        output = ((ids.size, self._inputs), mx.float32)
        return self._embed([self.packed, ids.astype(mx.int32)], [output], (*self.format, ids.size), 0)[0]
