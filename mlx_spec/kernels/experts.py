"""A mixture of gated experts, and its plain-MLX twin."""

from typing import Protocol

import mlx.core as mx

from mlx_spec.kernels.linear import swiglu
from mlx_spec.kernels.matrix import Matrix

SORT_FROM = 64  # choices from which it pays to visit the experts in order


class Experts(Protocol):
    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        """For each row of `x`, the outputs of the experts `chosen [rows, k]` summed with `weights [rows, k]`."""


class ReferenceExperts:
    def __init__(self, gate: Matrix, up: Matrix, down: Matrix, dtype: mx.Dtype) -> None:
        """Each matrix has a leading axis of experts."""
        self._gate, self._up, self._down = (matrix.astype(dtype) for matrix in (gate, up, down))
        mx.eval([matrix.arrays for matrix in (self._gate, self._up, self._down)])

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        in_order = chosen.size >= SORT_FROM
        order = mx.argsort(chosen.flatten()) if in_order else mx.arange(chosen.size)
        experts = chosen.flatten()[order].astype(mx.uint32)

        def apply(m: Matrix, rows: mx.array) -> mx.array:
            if m.scales is None:
                return mx.gather_mm(rows, m.weight.swapaxes(1, 2), rhs_indices=experts, sorted_indices=in_order)
            options = {"group_size": m.group_size, "bits": m.bits, "mode": m.mode, "sorted_indices": in_order}
            return mx.gather_qmm(rows, m.weight, m.scales, m.biases, rhs_indices=experts, **options)  # type: ignore[arg-type]

        rows = x[order // chosen.shape[1]][:, None]
        y = apply(self._down, swiglu(apply(self._gate, rows), apply(self._up, rows)))
        y = y[mx.argsort(order)] if in_order else y
        return (y.reshape(*chosen.shape, -1) * weights[..., None]).sum(axis=1).astype(x.dtype)
