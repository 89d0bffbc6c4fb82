"""Linear layers, with the norm before them and the residual after: their interface and reference implementation."""

from collections.abc import Callable, Sequence
from typing import Protocol

import mlx.core as mx

from mlx_spec.kernels.matrix import Matrix, Norm


class Linear(Protocol):
    """A linear layer whose weights are in the form that its backend computes with.

    A *gated* layer, from `Backend.gated_linear`, returns `silu(first half) * second half` of its matmul's outputs.
    """

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        """Return `residual + layer(norm(x))`. The three steps are one call so that a kernel can fuse them.

        Args:
            x: `[rows, inputs]`.
            norm: The RMS norm to apply to `x` first, if any.
            residual: `[rows, outputs]` to add to the result, if any.

        Returns:
            `[rows, outputs]`.
        """


class EmbeddingTable(Linear, Protocol):
    """A linear layer whose weights can also be looked up by row: an embedding or an LM head."""

    def rows(self, ids: mx.array) -> mx.array:
        """Return the dequantized weights of the outputs `ids`, as `[len(ids), inputs]`."""

    def logits(self, x: mx.array, norm: Norm | None = None) -> mx.array:
        """Return `layer(norm(x))` in float32. In 16 bits, the likeliest tokens would often tie."""


def rms_norm(x: mx.array, norm: Norm) -> mx.array:
    """Normalize `x` along its last axis, in the type of the norm's weight."""
    y = mx.fast.rms_norm(x.astype(norm.weight.dtype), norm.weight, norm.eps)
    return y if norm.bias is None else y + norm.bias


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    """Return `silu(gate) * up`."""
    return gate * mx.sigmoid(gate) * up


class ReferenceLinear:
    """The reference implementation of `Linear` and `EmbeddingTable`, for one dense or quantized matrix."""

    def __init__(self, matrix: Matrix, dtype: mx.Dtype) -> None:
        self._matrix = matrix.astype(dtype)
        self._dtype = dtype
        mx.eval(self._matrix.arrays)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        matrix = self._matrix
        if norm is not None:
            x = rms_norm(x, norm)
        x = x.astype(self._dtype)
        if matrix.scales is None:
            y = x @ matrix.weight.T
        else:
            y = mx.quantized_matmul(
                x,
                matrix.weight,
                matrix.scales,
                matrix.biases,
                transpose=True,
                group_size=matrix.group_size,
                bits=matrix.bits,
                mode=matrix.mode,
            )
        if matrix.bias is not None:
            y = y + matrix.bias
        return y if residual is None else residual + y

    def logits(self, x: mx.array, norm: Norm | None = None) -> mx.array:
        return self(x, norm).astype(mx.float32)

    def rows(self, ids: mx.array) -> mx.array:
        return self._matrix.take(ids).dense(self._dtype)


class JoinedLinear:
    """A `Linear` made of layers that share an input, with their outputs concatenated.

    If `gate` is given, it combines the first half of those outputs with the second half, as SwiGLU does.
    """

    def __init__(self, parts: Sequence[Linear], gate: Callable[[mx.array, mx.array], mx.array] | None) -> None:
        self._parts = parts
        self._gate = gate

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        outputs = [part(x, norm) for part in self._parts]
        y = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=-1)
        if self._gate is not None:
            y = self._gate(*mx.split(y, 2, axis=-1))
        return y if residual is None else residual + y
