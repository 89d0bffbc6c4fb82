"""The operations of a vision tower, and their reference implementation.

A tower runs thousands of rows at once, which all attend to each other and need no KV cache. MLX's own operations suit
that on a GPU, so this class is also what the Metal backend uses.
"""

from collections.abc import Callable
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn

from mlx_spec.kernels.activation import Activation, activate
from mlx_spec.kernels.linear import ReferenceLinear, rms_norm
from mlx_spec.kernels.matrix import Matrix, Norm

FUSED_HEAD_DIMS = (64, 72, 80, 96, 128)  # On Metal, MLX's attention holds no scores in memory for these.
MAX_SCORES = 2**25  # Elsewhere, the queries are taken in chunks that have at most so many scores.

Layer = Callable[[mx.array], mx.array]


class TowerLinear(Protocol):
    def __call__(self, x: mx.array, *, residual: mx.array | None = None) -> mx.array:
        """Return `residual + layer(x)`, for `x [rows, inputs]`."""


class TowerOps:
    """Builds a tower's layers from dense weights, and runs the operations that have no weights.

    Attributes:
        dtype: The type of the activations. It is never float16, which the residual stream of a tower can overflow.
    """

    def __init__(self, dtype: mx.Dtype) -> None:
        self.dtype = mx.bfloat16 if dtype == mx.float16 else dtype

    def linear(self, matrix: Matrix) -> TowerLinear:
        return ReferenceLinear(matrix, self.dtype)

    def layer_norm(self, weight: mx.array, bias: mx.array, eps: float) -> Layer:
        weight = weight.astype(self.dtype)
        bias = bias.astype(self.dtype)
        mx.eval(weight, bias)
        return lambda x: mx.fast.layer_norm(x, weight, bias, eps)

    def rms_norm(self, weight: mx.array, eps: float) -> Layer:
        norm = Norm(weight.astype(self.dtype), eps)
        mx.eval(norm)
        return lambda x: rms_norm(x, norm)

    def gelu(self, x: mx.array, up: mx.array | None = None) -> mx.array:
        """Return the tanh form of GELU of `x`, times `up` if that is given."""
        return nn.gelu_approx(x) if up is None else activate(x, up, Activation.GEGLU)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
        """Attend from every row to every row. The inputs are `[rows, heads, dim]`, and the result `[rows, width]`."""
        rows, heads, dim = queries.shape
        queries, keys, values = (x.swapaxes(0, 1)[None] for x in (queries, keys, values))
        is_fused = mx.metal.is_available() and mx.default_device().type == mx.gpu and dim in FUSED_HEAD_DIMS
        step = rows if is_fused else max(1, MAX_SCORES // (heads * rows))
        chunks = []
        for start in range(0, rows, step):
            chunk = queries[:, :, start : start + step]
            chunks.append(mx.fast.scaled_dot_product_attention(chunk, keys, values, scale=scale)[0].swapaxes(0, 1))
            if step < rows:
                mx.eval(chunks[-1])
        return mx.concatenate(chunks).reshape(rows, -1)
