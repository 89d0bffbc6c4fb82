"""The linear layers of the `metal` backend whose matrix lies between two Hadamard rotations."""

from functools import partial

import mlx.core as mx

from mlx_spec.kernels.linear import Linear, ReferenceLinear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, coarse_row_bucket
from mlx_spec.kernels.metal.library import SIMD_WIDTH
from mlx_spec.kernels.metal.matmul import Matmul
from mlx_spec.kernels.metal.matmul_variants import supports_matmul
from mlx_spec.kernels.metal.steps import launch_rotate_in
from mlx_spec.kernels.rotation import RotatedLinear, between_rotations


class MetalRotatedLinear(RotatedLinear):
    """A rotated layer whose rotations are fused into our matmul. `Backend.rotated_linear` explains the arguments.

    Where MLX's built-in matmul runs instead, one kernel does all that comes before it, and one all that comes after.
    """

    def __init__(self, dispatcher: Dispatcher, matrix: Matrix, gated: bool, inner: Linear | None) -> None:
        matrix = matrix.astype(dispatcher.dtype)
        self._matmul = None
        if inner is None:
            inner = ReferenceLinear(between_rotations(matrix), dispatcher.dtype)
            if supports_matmul(matrix, dispatcher.exact):
                self._matmul = Matmul(dispatcher, matrix, gated)
        super().__init__(matrix, dispatcher.dtype, gated, inner)
        self._dispatcher = dispatcher
        self._cases_by_rows: dict[int, KernelCase] = {}

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        unfused = partial(super().__call__, x, norm, residual)
        return unfused() if self._matmul is None else self._matmul(x, norm, residual, reference=unfused)

    def _case(self, rows: int) -> KernelCase:
        if rows not in self._cases_by_rows:
            shape = {"inputs": self._input_signs.size, "outputs": self._output_signs.size, "gated": self._gated}
            self._cases_by_rows[rows] = self._dispatcher.case("rotate", rows=coarse_row_bucket(rows), **shape)
        return self._cases_by_rows[rows]

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        return self._dispatcher.run(
            self._case(x.shape[0]),
            kernel=partial(launch_rotate_in, self._dispatcher.library, x, norm, self._input_signs),
            reference=partial(super()._before, x, norm),
        )

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        return self._dispatcher.run(
            self._case(y.shape[0]),
            kernel=partial(self._launch_rotate_out, y, residual),
            reference=partial(super()._after, y, residual),
        )

    def _launch_rotate_out(self, y: mx.array, residual: mx.array | None) -> mx.array:
        rows, size = y.shape
        output_size = size // 2 if self._gated else size
        signs = self._output_signs  # also the placeholder for an absent input
        (rotated,) = self._dispatcher.library.launch(
            "rotate_out",
            inputs=[y, signs, signs if self._bias is None else self._bias, signs if residual is None else residual],
            template=[
                ("T", self._dispatcher.dtype),
                ("GATED", self._gated),
                ("BIASED", self._bias is not None),
                ("RESIDUAL", residual is not None),
            ],
            grid=(output_size, rows, 1),
            threadgroup=(SIMD_WIDTH, 1, 1),
            outputs=[((rows, output_size), self._dispatcher.dtype)],
        )
        return rotated
