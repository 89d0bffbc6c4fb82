"""Launches the steps around a rotated matrix. As stock operations they are most of a Weaver wave's dispatches."""

from functools import partial

import mlx.core as mx

from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, coarse_rows
from mlx_spec.kernels.rotation import RotatedLinear, Steps


class MetalRotatedLinear(RotatedLinear):
    def __init__(self, gate: Dispatcher, steps: Steps, inner: Linear, matrix: Matrix, gated: bool) -> None:
        super().__init__(steps, inner, matrix, gated)
        self._gate = gate
        self._cases: dict[int, KernelCase] = {}  # by the number of rows

    def _case(self, rows: int) -> KernelCase:
        if rows not in self._cases:
            shape = {"inputs": self._input_signs.size, "outputs": self._output_signs.size, "gated": self._gated}
            self._cases[rows] = self._gate.case("rotate", rows=coarse_rows(rows), **shape)
        return self._cases[rows]

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        def ours() -> mx.array:
            signs = self._input_signs  # it also stands in for an absent input
            weight, eps, bias = norm or (signs, 0.0, None)
            inputs = [x, signs, weight, signs if bias is None else bias, float(eps)]
            template = [("NORMED", norm is not None), ("BIASED", bias is not None)]
            return self._launch("rotate_in", inputs, template, x.shape, mx.float32)

        return self._gate.attempt(self._case(x.shape[0]), ours, partial(super()._before, x, norm))

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        def ours() -> mx.array:
            signs, bias, dtype = self._output_signs, self._bias, self._gate.dtype
            inputs = [y, signs, signs if bias is None else bias, signs if residual is None else residual]
            flags = [("GATED", self._gated), ("BIASED", bias is not None), ("RESIDUAL", residual is not None)]
            shape = y.shape[0], y.shape[1] // 2 if self._gated else y.shape[1]
            return self._launch("rotate_out", inputs, [("T", dtype), *flags], shape, dtype)

        return self._gate.attempt(self._case(y.shape[0]), ours, partial(super()._after, y, residual))

    def _launch(self, name: str, inputs: list, template: list, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return self._gate.library.launch(name, inputs, template, (shape[1], shape[0], 1), (32, 1, 1), [(shape, dtype)])[
            0
        ]
