"""The linear layers of the `metal` backend whose matrix lies between two Hadamard rotations."""

from functools import partial

import mlx.core as mx

from mlx_spec.kernels.linear import Linear, ReferenceLinear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, Variants, coarse_row_bucket
from mlx_spec.kernels.metal.matmul import Matmul
from mlx_spec.kernels.metal.matmul_variants import supports_matmul
from mlx_spec.kernels.metal.steps import Step, launch_finish, launch_prepare, optional_input
from mlx_spec.kernels.rotation import RotatedLinear, between_rotations


class MetalRotatedLinear(RotatedLinear):
    """A rotated layer whose rotations are steps of our matmul. `Backend.rotated_linear` explains the arguments.

    Where MLX's built-in matmul runs instead, one kernel does all that comes before it, and one all that comes after.
    """

    def __init__(self, dispatcher: Dispatcher, matrix: Matrix, gated: bool, inner: Linear | None) -> None:
        matrix = matrix.astype(dispatcher.dtype)
        self._matmul = None
        if inner is None and supports_matmul(matrix, dispatcher.exact):
            self._matmul = Matmul(dispatcher, matrix, gated, may_tile=True)
            super().__init__(matrix, dispatcher.dtype, gated, self._matmul.built_in)
        else:
            inner = inner or ReferenceLinear(between_rotations(matrix), dispatcher.dtype)
            super().__init__(matrix, dispatcher.dtype, gated, inner)
        self._dispatcher = dispatcher
        self._steps_after = Step.ROTATE_OUTPUT
        if matrix.bias is not None:
            self._steps_after |= Step.BIAS
        if gated:
            self._steps_after |= Step.SWIGLU

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        unfused = partial(super().__call__, x, norm, residual)
        return unfused() if self._matmul is None else self._matmul(x, norm, residual, reference=unfused)

    def _cases(self, rows: int) -> Variants:
        shape = {"inputs": self._input_signs.size, "outputs": self._output_signs.size, "gated": self._gated}
        return (self._dispatcher.case("rotate", rows=coarse_row_bucket(rows), **shape),)

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        return self._dispatcher.run(
            self._cases(x.shape[0]),
            kernel=lambda _: launch_prepare(self._dispatcher.library, x, norm, self._input_signs)[0],
            reference=partial(super()._before, x, norm),
        )

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        return self._dispatcher.run(
            self._cases(y.shape[0]),
            kernel=lambda _: self._launch_finish(y, residual),
            reference=partial(super()._after, y, residual),
        )

    def _launch_finish(self, y: mx.array, residual: mx.array | None) -> mx.array:
        signs = self._output_signs
        steps = self._steps_after if residual is None else self._steps_after | Step.RESIDUAL
        step_inputs = [signs, optional_input(self._bias, signs), optional_input(residual, signs)]
        return launch_finish(self._dispatcher.library, y[None], steps, step_inputs, self._dtype)
