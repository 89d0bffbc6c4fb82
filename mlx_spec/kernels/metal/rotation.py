"""Launches the kernels that run before and after a Hadamard-rotated matrix.

With MLX's built-in operations, these steps make up most of the GPU dispatches in one of Weaver's expansion steps.
"""

from functools import partial

import mlx.core as mx

from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, coarse_row_bucket
from mlx_spec.kernels.metal.library import SIMD_WIDTH
from mlx_spec.kernels.rotation import RotatedLinear, RotationOps


class MetalRotatedLinear(RotatedLinear):
    """A rotated layer with one kernel for all that comes before its matmul, and one for all that comes after."""

    def __init__(
        self, dispatcher: Dispatcher, steps: RotationOps, matrix: Matrix, gated: bool, inner: Linear | None = None
    ) -> None:
        super().__init__(steps, matrix, gated, inner)
        self._dispatcher = dispatcher
        self._cases_by_rows: dict[int, KernelCase] = {}

    def _case(self, rows: int) -> KernelCase:
        if rows not in self._cases_by_rows:
            shape = {"inputs": self._input_signs.size, "outputs": self._output_signs.size, "gated": self._gated}
            self._cases_by_rows[rows] = self._dispatcher.case("rotate", rows=coarse_row_bucket(rows), **shape)
        return self._cases_by_rows[rows]

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        return self._dispatcher.run(
            self._case(x.shape[0]),
            kernel=partial(self._launch_rotate_in, x, norm),
            reference=partial(super()._before, x, norm),
        )

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        return self._dispatcher.run(
            self._case(y.shape[0]),
            kernel=partial(self._launch_rotate_out, y, residual),
            reference=partial(super()._after, y, residual),
        )

    def _launch_rotate_in(self, x: mx.array, norm: Norm | None) -> mx.array:
        rows, size = x.shape
        signs = self._input_signs  # also the placeholder for an absent input
        weight, eps, bias = (signs, 0.0, None) if norm is None else norm
        (rotated,) = self._dispatcher.library.launch(
            "rotate_in",
            inputs=[x, signs, weight, signs if bias is None else bias, float(eps)],
            template=[("NORMED", norm is not None), ("BIASED", bias is not None)],
            grid=(size, rows, 1),
            threadgroup=(SIMD_WIDTH, 1, 1),
            outputs=[(x.shape, mx.float32)],
        )
        return rotated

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
