"""Launches the 4-bit matmul for 2 to 16 rows. Stock MLX takes every other number."""

import mlx.core as mx

from mlx_spec.kernels.linear import ReferenceLinear, rms_norm, swiglu
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, bucket

# The kernel's name for each number of rows. A user can switch each name off on its own.
MATMULS = {rows: f"matmul_{most}" for most in (16, 8, 4) for rows in range(2, most + 1)}


def can_multiply(matrix: Matrix) -> bool:
    outputs, inputs = matrix.shape
    return (matrix.bits, matrix.mode) == (4, "affine") and inputs % 64 == 0 and outputs >= 32


class MetalLinear(ReferenceLinear):
    def __init__(self, gate: Dispatcher, source: str, matrix: Matrix, gated: bool = False) -> None:
        """A gated `matrix` has its gate outputs first, and then its up outputs."""
        super().__init__(matrix, gate.dtype)
        self._gate, self._source, self._gated, self._outputs = gate, source, gated, matrix.shape[0]
        self._template = [
            ("T", gate.dtype),
            ("GROUP", matrix.group_size),
            ("GATED", gated),
            ("BIASED", matrix.bias is not None),
        ]
        outputs, inputs = matrix.shape
        shape = {"outputs": outputs, "inputs": inputs, "group_size": matrix.group_size, "gated": gated}
        self._cases = {rows: gate.case(name, rows=bucket(rows), **shape) for rows, name in MATMULS.items()}

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        x = (x if norm is None else rms_norm(x, norm)).astype(self._dtype)
        case = self._cases.get(x.shape[0])
        if case is None:
            return self._twin(x, residual)
        return self._gate.attempt(case, lambda: self._launch(x, residual), lambda: self._twin(x, residual))

    def _twin(self, x: mx.array, residual: mx.array | None) -> mx.array:
        y = super().__call__(x)
        if self._gated:
            y = swiglu(*mx.split(y, 2, axis=-1))
        return y if residual is None else residual + y

    def _launch(self, x: mx.array, residual: mx.array | None) -> mx.array:
        m, rows = self._matrix, x.shape[0]
        # `x` stands in for an absent input: it has the same type and address space.
        extras = x if m.bias is None else m.bias, x if residual is None else residual.astype(self._dtype)
        template = [*self._template, ("RESIDUAL", residual is not None)]
        if self._source == "matmul_simd":
            template.append(("ROW_TILES", (rows + 7) // 8))
        output = ((rows, self._outputs // 2 if self._gated else self._outputs), self._dtype)
        inputs, threads = [x, m.weight, m.scales, m.biases, *extras], (256, -(-self._outputs // 32), 1)
        return self._gate.library.launch(self._source, inputs, template, threads, (256, 1, 1), [output])[0]
