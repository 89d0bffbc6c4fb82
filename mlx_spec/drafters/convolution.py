"""DFlash 2's causal convolutions along the block: one before a sublayer, and one after it."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix


class ConvolutionWeights(NamedTuple):
    """The weights of both convolutions. Each row has kernels of its own: `base`, plus a projection of the row."""

    base: mx.array  # [2, kernel_size, H]; entry `t` multiplies the row that is `t` rows earlier
    projection: Matrix  # [2 * kernel_size * groups, H]; the channels of a group share what is added


class Convolution:
    """The pair of convolutions around one sublayer."""

    def __init__(self, weights: ConvolutionWeights, backend: Backend) -> None:
        _, self._kernel_size, hidden_size = weights.base.shape
        self._groups = weights.projection.shape[0] // (2 * self._kernel_size)
        shape = (2, self._kernel_size, self._groups, hidden_size // self._groups)
        self._base = weights.base.astype(backend.dtype).reshape(shape)
        self._projection = backend.linear(weights.projection)
        mx.eval(self._base)

    def around(self, sublayer: Callable[[mx.array], mx.array], normed: mx.array) -> mx.array:
        """Apply the first convolution, `sublayer` and the second convolution to `normed [rows, H]`."""
        kernels = self._base + self._projection(normed).reshape(-1, 2, self._kernel_size, self._groups, 1)
        x = self._convolve(normed, kernels[:, 0])
        x = sublayer(x)
        return self._convolve(x, kernels[:, 1])

    def _convolve(self, x: mx.array, kernels: mx.array) -> mx.array:
        rows = x.shape[0]
        padding = self._kernel_size - 1
        padded = mx.pad(x, [(padding, 0), (0, 0)])
        shifted = [padded[padding - shift :][:rows] for shift in range(self._kernel_size)]
        return (mx.stack(shifted, axis=1) * kernels.flatten(2)).sum(axis=1)
