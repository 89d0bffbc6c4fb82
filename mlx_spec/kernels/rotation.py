"""Matrices that were quantised between two Hadamard rotations, as uzu's are."""

from collections.abc import Callable

import mlx.core as mx

from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm

RUN = 32  # channels that one Hadamard matrix mixes


def rotate(x: mx.array, signs: mx.array, signs_first: bool) -> mx.array:
    """`Had(signs * x)` or `signs * Had(x)`, in float32."""
    x = x.astype(mx.float32)
    y = mx.hadamard_transform((x * signs if signs_first else x).reshape(-1, RUN)).reshape(x.shape)
    return y if signs_first else y * signs


class RotatedLinear:
    """`output_signs * Had(inner(Had(input_signs * x))) + bias`: the stored codes are used as they are."""

    def __init__(
        self,
        inner: Linear,
        matrix: Matrix,
        dtype: mx.Dtype,
        normalize: Callable[[mx.array, Norm], mx.array],
        rotate: Callable[[mx.array, mx.array, bool], mx.array],
    ) -> None:
        assert matrix.input_signs is not None and matrix.output_signs is not None
        self._inner, self._dtype, self._normalize, self._rotate = inner, dtype, normalize, rotate
        self._signs = matrix.input_signs.astype(mx.float32), matrix.output_signs.astype(mx.float32)
        self._bias = None if matrix.bias is None else matrix.bias.astype(mx.float32)
        mx.eval(self._signs, self._bias)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        x = x if norm is None else self._normalize(x, norm)
        y = self._rotate(self._inner(self._rotate(x, self._signs[0], True)), self._signs[1], False)
        y = (y if self._bias is None else y + self._bias).astype(self._dtype)
        return y if residual is None else residual + y
