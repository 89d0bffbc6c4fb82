"""The frontier as one table that frontier.h updates in place."""

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.cpu.library import Library
from mlx_spec.kernels.frontier import Expansions, Wave


class CpuFrontier:
    def __init__(self, library: Library, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        self.wave = Wave(mx.array([root]), mx.array([0]), mx.array([[True]]))
        self._grow, self._pool_ids, self._children = library["grow"], pool_ids, children
        self._known = 0
        # For each node (origin, depth, score), then for each child (token, logprob, score while open).
        self._table = mx.array(np.zeros((capacity, 1 + children, 3), np.int32))

    def grow(self, logprobs: mx.array, width: int) -> None:
        first, count = self._known, logprobs.shape[0]
        self._known += count
        outputs = [((width,), mx.int32), ((width,), mx.int32), ((width, self._known + width), mx.bool_)]
        numbers = (first, count, width, self._children, *self._pool_ids.shape)
        *wave, self._table = self._grow([logprobs, self._pool_ids, self._table], outputs if width else [], numbers, 1)
        if width:
            self.wave = Wave(*wave)

    def read(self) -> Expansions:
        table = np.array(self._table)[: self._known]
        return Expansions(table[:, 0, 0], table[:, 1:, 0], table.view(np.float32)[:, 1:, 1])
