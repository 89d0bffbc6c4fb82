"""Matrices that were quantised between two Hadamard rotations, as uzu's are."""

from typing import Protocol

import mlx.core as mx

from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm

RUN = 32  # channels that one Hadamard matrix mixes


def rotate(x: mx.array, signs: mx.array, signs_first: bool) -> mx.array:
    """`Had(signs * x)` or `signs * Had(x)`, in float32."""
    x = x.astype(mx.float32)
    y = mx.hadamard_transform((x * signs if signs_first else x).reshape(-1, RUN)).reshape(x.shape)
    return y if signs_first else y * signs


class Steps(Protocol):
    """What a rotated layer needs of its back end."""

    dtype: mx.Dtype

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array: ...

    def rotate(self, x: mx.array, signs: mx.array, signs_first: bool) -> mx.array: ...

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array: ...


class RotatedLinear:
    """`output_signs * Had(inner(Had(input_signs * x))) + bias`: the stored codes are used as they are."""

    def __init__(self, steps: Steps, inner: Linear, matrix: Matrix, gated: bool) -> None:
        assert matrix.input_signs is not None and matrix.output_signs is not None
        self._steps, self._inner, self._gated = steps, inner, gated
        self._input_signs = matrix.input_signs.astype(mx.float32)
        self._output_signs = matrix.output_signs.astype(mx.float32)
        self._bias = None if matrix.bias is None else matrix.bias.astype(mx.float32)
        mx.eval(self._input_signs, self._output_signs, self._bias)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        return self._after(self._inner(self._before(x, norm)), residual)

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        return self._steps.rotate(x if norm is None else self._steps.rms_norm(x, norm), self._input_signs, True)

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        y = self._steps.rotate(y, self._output_signs, False)
        if self._bias is not None:
            y = y + self._bias
        y = (self._steps.swiglu(*mx.split(y, 2, axis=-1)) if self._gated else y).astype(self._steps.dtype)
        return y if residual is None else residual + y
