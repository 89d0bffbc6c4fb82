"""DFlash 2's causal convolutions along the block: one before a sublayer, and one after it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.rows import split_rows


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

    def around(self, sublayer: Callable[[mx.array], mx.array], normed: mx.array, block_rows: Sequence[int]) -> mx.array:
        """Apply the first convolution, `sublayer` and the second convolution to `normed [rows, H]`.

        The rows are the blocks of several sequences, whose lengths are `block_rows`.
        """
        kernels = self._base + self._projection(normed).reshape(-1, 2, self._kernel_size, self._groups, 1)
        x = self._convolve_blocks(normed, kernels[:, 0], block_rows)
        x = sublayer(x)
        return self._convolve_blocks(x, kernels[:, 1], block_rows)

    def _convolve_blocks(self, x: mx.array, kernels: mx.array, block_rows: Sequence[int]) -> mx.array:
        return mx.concatenate(list(map(self._convolve, split_rows(x, block_rows), split_rows(kernels, block_rows))))

    def _convolve(self, x: mx.array, kernels: mx.array) -> mx.array:
        rows = x.shape[0]
        padding = self._kernel_size - 1
        padded = mx.pad(x, [(padding, 0), (0, 0)])
        shifted = [padded[padding - shift :][:rows] for shift in range(self._kernel_size)]
        return (mx.stack(shifted, axis=1) * kernels.flatten(2)).sum(axis=1)
