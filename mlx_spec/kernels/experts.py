"""The experts of a mixture-of-experts layer: their interface, and its reference implementation."""

from typing import Protocol

import mlx.core as mx

from mlx_spec.kernels.linear import swiglu
from mlx_spec.kernels.matrix import Matrix

# From this many pairs of a row and an expert, it pays to sort the pairs so that the experts are visited in order.
MIN_CHOICES_TO_SORT = 64


class Experts(Protocol):
    """A set of SwiGLU MLPs, of which a router has chosen `k` for each row."""

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        """Run each row through its experts, and sum their outputs.

        Args:
            x: `[rows, hidden]`.
            chosen: `[rows, k]`, the indices of each row's experts.
            weights: `[rows, k]`, the weight of each of those experts in the sum.

        Returns:
            `[rows, hidden]`.
        """


def _gather_matmul(x: mx.array, matrix: Matrix, experts: mx.array, is_sorted: bool) -> mx.array:
    """Multiply each entry of `x [choices, 1, inputs]` by the matrix of its expert in `experts [choices]`."""
    if matrix.scales is None:
        return mx.gather_mm(x, matrix.weight.swapaxes(1, 2), rhs_indices=experts, sorted_indices=is_sorted)
    return mx.gather_qmm(
        x,
        matrix.weight,
        matrix.scales,
        matrix.biases,
        rhs_indices=experts,
        group_size=matrix.group_size,
        bits=matrix.bits,
        mode=matrix.mode,
        sorted_indices=is_sorted,
    )


class ReferenceExperts:
    """The reference implementation of `Experts`. Each matrix has a leading axis with one entry for each expert."""

    def __init__(self, gate: Matrix, up: Matrix, down: Matrix, dtype: mx.Dtype) -> None:
        self._gate = gate.astype(dtype)
        self._up = up.astype(dtype)
        self._down = down.astype(dtype)
        mx.eval(self._gate.arrays, self._up.arrays, self._down.arrays)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        is_sorted = chosen.size >= MIN_CHOICES_TO_SORT
        order = mx.argsort(chosen.flatten()) if is_sorted else mx.arange(chosen.size)
        experts = chosen.flatten()[order].astype(mx.uint32)
        inputs = x[order // chosen.shape[1]][:, None]

        gate = _gather_matmul(inputs, self._gate, experts, is_sorted)
        up = _gather_matmul(inputs, self._up, experts, is_sorted)
        outputs = _gather_matmul(swiglu(gate, up), self._down, experts, is_sorted)
        if is_sorted:
            outputs = outputs[mx.argsort(order)]
        weighted = outputs.reshape(*chosen.shape, -1) * weights[..., None]
        return weighted.sum(axis=1).astype(x.dtype)
