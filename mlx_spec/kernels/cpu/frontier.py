"""Launches frontier.h, which updates the table in place."""

import mlx.core as mx

from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.frontier import ExpansionStep, TableFrontier


class CpuFrontier(TableFrontier):
    def __init__(self, library: CpuLibrary, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        super().__init__(root, pool_ids, children, capacity)
        self._grow, self._children = library["grow"], children

    def grow(self, logprobs: mx.array, width: int) -> None:
        first, count = self._known, logprobs.shape[0]
        self._known += count
        outputs = [((width,), mx.int32), ((width,), mx.int32), ((width, self._known + width), mx.bool_)]
        numbers = (first, count, width, self._children, *self._pool_ids.shape)
        *wave, self._table = self._grow([logprobs, self._pool_ids, self._table], outputs if width else [], numbers, 1)
        if width:
            self.step = ExpansionStep(*wave)
