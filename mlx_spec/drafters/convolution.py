"""DFlash 2's convolutions along the block, one before a sublayer and one after it."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix


class ConvolutionWeights(NamedTuple):
    base: mx.array  # [2, taps, H]; tap `t` multiplies the row `t` before
    projection: Matrix  # [2 * taps * groups, H]: what each row adds to the kernel of each group of channels


class Convolution:
    def __init__(self, weights: ConvolutionWeights, backend: Backend) -> None:
        _, self._taps, hidden = weights.base.shape
        self._groups = weights.projection.shape[0] // (2 * self._taps)
        self._base = weights.base.astype(backend.dtype).reshape(2, self._taps, self._groups, hidden // self._groups)
        self._projection = backend.linear(weights.projection)
        mx.eval(self._base)

    def around(self, sublayer: Callable[[mx.array], mx.array], normed: mx.array) -> mx.array:
        kernels = self._base + self._projection(normed).reshape(-1, 2, self._taps, self._groups, 1)
        return self._convolve(sublayer(self._convolve(normed, kernels[:, 0])), kernels[:, 1])

    def _convolve(self, x: mx.array, kernels: mx.array) -> mx.array:
        rows, padded = x.shape[0], mx.pad(x, [(self._taps - 1, 0), (0, 0)])
        earlier = mx.stack([padded[self._taps - 1 - tap :][:rows] for tap in range(self._taps)], axis=1)
        return (earlier * kernels.flatten(2)).sum(axis=1)
