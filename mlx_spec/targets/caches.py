"""What the caches of the tuned decoder and of the wrapper share: a state for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mlx_spec.engine.protocols import CacheCheckpoint
from mlx_spec.kernels.memory import held_bytes


@dataclass
class PerLayerCache:
    states: list[Any]
    length: int = 0

    @property
    def can_rewind(self) -> bool:
        return all(state.can_rewind for state in self.states)

    @property
    def nbytes(self) -> int:
        return held_bytes(self.states)

    def commit(self, path: Sequence[int]) -> None:
        for state in self.states:
            state.commit(path)
        self.length += len(path)

    def fork(self) -> Self:
        return replace(self, states=[state.fork() for state in self.states])

    def checkpoint(self) -> CacheCheckpoint:
        return CacheCheckpoint(
            self.length, {i: state.fork() for i, state in enumerate(self.states) if not state.can_rewind}
        )

    def rewind(self, mark: CacheCheckpoint) -> None:
        for index, state in enumerate(self.states):
            if index in mark.states:
                self.states[index] = mark.states[index].fork()
            else:
                state.rewind(mark.length)
        self.length = mark.length
