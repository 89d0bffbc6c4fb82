"""Launches the frontier's kernel."""

import mlx.core as mx

from mlx_spec.kernels.frontier import Expansions, ExpansionStep, ReferenceFrontier, TableFrontier
from mlx_spec.kernels.metal.dispatcher import Dispatcher, power_of_two


class MetalFrontier(TableFrontier):
    def __init__(self, gate: Dispatcher, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        super().__init__(root, pool_ids, children, capacity)
        self._gate, self._arguments = gate, (root, pool_ids, children, capacity)
        self._history: list[tuple[mx.array, int]] = []  # to bring the twin up to date if the kernel fails
        self._twin: ReferenceFrontier | None = None
        self._case = gate.case("frontier", pool=power_of_two(pool_ids.shape[1]))

    def grow(self, logprobs: mx.array, width: int) -> None:
        self._history.append((logprobs, width))
        if self._twin is None:
            self._gate.attempt(self._case, lambda: self._launch(logprobs, width), self._grow_twin)
        else:  # the kernel's table has fallen behind, so it cannot take over again
            self._grow_twin()

    def read(self) -> Expansions:
        return super().read() if self._twin is None else self._twin.read()

    def _launch(self, logprobs: mx.array, width: int) -> None:
        known, rows = self._known + logprobs.shape[0], max(width, 1)
        outputs = [
            (self._table.shape, mx.int32),
            ((rows,), mx.int32),
            ((rows,), mx.int32),
            ((rows, known + width), mx.bool_),
        ]
        inputs = [logprobs, self._pool_ids, self._table, mx.array([self._known, width])]
        self._table, *wave = self._gate.library.launch("grow", inputs, [], (32, 1, 1), (32, 1, 1), outputs)
        self._known, self.step = known, ExpansionStep(*wave)

    def _grow_twin(self) -> None:
        self._twin = self._twin or ReferenceFrontier(*self._arguments)
        while self._history:
            self._twin.grow(*self._history.pop(0))
        self.step = self._twin.step
