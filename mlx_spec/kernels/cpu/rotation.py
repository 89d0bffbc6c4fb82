"""Runs the steps around a Hadamard-rotated matrix with the CPU kernels."""

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.cpu.library import READS_INPUTS_ONLY, CpuLibrary
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.rotation import RotatedLinear


class CpuRotatedLinear(RotatedLinear):
    """A rotated layer whose rotations are one launch each. `backend` runs the norm and SwiGLU."""

    def __init__(self, library: CpuLibrary, backend: Backend, matrix: Matrix, gated: bool, inner: Linear) -> None:
        super().__init__(matrix, mx.float32, gated, inner)
        self._kernel = library["rotate"]
        self._backend = backend

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        if norm is not None:
            x = self._backend.rms_norm(x, norm)
        return self._rotate(x, self._input_signs, signs_first=True)

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        y = self._rotate(y, self._output_signs, signs_first=False)
        if self._bias is not None:
            y = y + self._bias
        if self._gated:
            gate, up = mx.split(y, 2, axis=-1)
            y = self._backend.swiglu(gate, up)
        return y if residual is None else residual + y

    def _rotate(self, x: mx.array, signs: mx.array, signs_first: bool) -> mx.array:
        """Return `hadamard(signs * x)` if `signs_first` is set, and otherwise `signs * hadamard(x)`."""
        return self._kernel([x, signs], [(x.shape, mx.float32)], (*x.shape, signs_first), READS_INPUTS_ONLY)[0]
