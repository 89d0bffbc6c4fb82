"""Linear layers with the steps around them, and their plain-MLX twin."""

from collections.abc import Callable, Sequence
from typing import Protocol

import mlx.core as mx

from mlx_spec.kernels.matrix import Matrix, Norm


class Linear(Protocol):
    """Packed weights. A gated layer's outputs are `silu(first half) * second half`."""

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        """`residual + layer(norm(x))`, for `x` of `[rows, inputs]`."""


class EmbeddingTable(Linear, Protocol):
    """A layer whose rows can be read back: an embedding or an output head."""

    def rows(self, ids: mx.array) -> mx.array:
        """The weights of the outputs `ids`, as `[len(ids), inputs]`."""


def rms_norm(x: mx.array, norm: Norm) -> mx.array:
    y = mx.fast.rms_norm(x.astype(norm.weight.dtype), norm.weight, norm.eps)
    return y if norm.bias is None else y + norm.bias


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


class ReferenceLinear:
    """The twin of the matmul kernels: one matrix through MLX's own operations."""

    def __init__(self, matrix: Matrix, dtype: mx.Dtype) -> None:
        self._matrix, self._dtype = matrix.astype(dtype), dtype
        mx.eval(self._matrix.arrays)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        m = self._matrix
        x = (x if norm is None else rms_norm(x, norm)).astype(self._dtype)
        if m.scales is None:
            y = x @ m.weight.T
        else:
            y = mx.quantized_matmul(x, m.weight, m.scales, m.biases, True, m.group_size, m.bits, m.mode)
        if m.bias is not None:
            y = y + m.bias
        return y if residual is None else residual + y

    def rows(self, ids: mx.array) -> mx.array:
        return self._matrix.take(ids).dense(self._dtype)


class JoinedLinear:
    """Layers that share an input, with their outputs side by side and then gated if `gate` is given."""

    def __init__(self, parts: Sequence[Linear], gate: Callable[[mx.array, mx.array], mx.array] | None) -> None:
        self._parts, self._gate = parts, gate

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        outputs = [part(x, norm) for part in self._parts]
        y = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=-1)
        if self._gate is not None:
            y = self._gate(*mx.split(y, 2, axis=-1))
        return y if residual is None else residual + y
