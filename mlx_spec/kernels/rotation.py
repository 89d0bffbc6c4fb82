"""Linear layers whose matrix was quantized between two Hadamard rotations, as in checkpoints for the uzu engine.

A rotation flips the signs of some channels and mixes each block of 32, which spreads out the large values that would
quantize badly. The activations are rotated at run time, so that the checkpoint's codes can be used as they are.
"""

import copy
from dataclasses import replace
from typing import Protocol

import mlx.core as mx

from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Matrix, Norm

HADAMARD_SIZE = 32  # The number of consecutive channels that one Hadamard matrix mixes.


def rotate(x: mx.array, signs: mx.array, signs_first: bool) -> mx.array:
    """Return `hadamard(signs * x)` if `signs_first` is set, and otherwise `signs * hadamard(x)`, in float32."""
    x = x.astype(mx.float32)
    if signs_first:
        x = x * signs
    y = mx.hadamard_transform(x.reshape(-1, HADAMARD_SIZE)).reshape(x.shape)
    return y if signs_first else y * signs


class RotationOps(Protocol):
    """The part of `Backend` that a rotated layer uses."""

    dtype: mx.Dtype

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable: ...

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array: ...

    def rotate(self, x: mx.array, signs: mx.array, signs_first: bool) -> mx.array: ...

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array: ...


class RotatedLinear:
    """A `Linear` that computes `output_signs * hadamard(inner(hadamard(input_signs * x))) + bias`.

    Args:
        backend: Runs the steps.
        matrix: The weights, with the signs of both rotations and the bias.
        gated: Whether SwiGLU then combines the two halves of the outputs.
        inner: Takes the place of the matmul, if it is given.
    """

    def __init__(self, backend: RotationOps, matrix: Matrix, gated: bool, inner: Linear | None = None) -> None:
        assert matrix.input_signs is not None and matrix.output_signs is not None
        self._backend = backend
        if inner is None:
            float32_backend = copy.copy(backend)
            float32_backend.dtype = mx.float32  # A 16-bit type would round the biases of the quantization groups.
            inner = float32_backend.embedding_table(replace(matrix, bias=None, input_signs=None, output_signs=None))
        self._inner = inner
        self._gated = gated
        self._input_signs = matrix.input_signs.astype(mx.float32)
        self._output_signs = matrix.output_signs.astype(mx.float32)
        self._bias = None if matrix.bias is None else matrix.bias.astype(mx.float32)
        mx.eval(self._input_signs, self._output_signs, self._bias)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        rotated = self._before(x, norm)
        return self._after(self._inner(rotated), residual)

    def _before(self, x: mx.array, norm: Norm | None) -> mx.array:
        """Apply the steps before the matmul: the norm and the input rotation."""
        if norm is not None:
            x = self._backend.rms_norm(x, norm)
        return self._backend.rotate(x, self._input_signs, signs_first=True)

    def _after(self, y: mx.array, residual: mx.array | None) -> mx.array:
        """Apply the steps after the matmul: the output rotation, the bias, SwiGLU and the residual."""
        y = self._backend.rotate(y, self._output_signs, signs_first=False)
        if self._bias is not None:
            y = y + self._bias
        if self._gated:
            gate, up = mx.split(y, 2, axis=-1)
            y = self._backend.swiglu(gate, up)
        y = y.astype(self._backend.dtype)
        return y if residual is None else residual + y
