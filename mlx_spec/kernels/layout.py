"""How the rows of one sequence in a pass relate to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import mlx.core as mx
import numpy as np

MAX_NODES = 64  # in a tree; a chain may be longer


@dataclass(frozen=True)
class TreeLayout:
    """Rows are *pending* until they are committed. A pass adds its rows after those already pending."""

    start: int  # the position at depth 0
    depths: mx.array  # [rows] int32
    mask: mx.array  # [rows, pending] bool: which pending rows each row attends to
    parents: Sequence[int] = ()  # if the rows are a tree that the host knows, and none was pending before
    height: int = 0  # that tree's greatest depth
    _windows: dict[int, mx.array] = field(default_factory=dict)

    @classmethod
    def tree(cls, start: int, parents: Sequence[int]) -> "TreeLayout":
        """Each row sees itself and its ancestors. Parents come first, and the root's is -1."""
        parents = tuple(parents)
        if len(parents) > MAX_NODES and parents == tuple(range(-1, len(parents) - 1)):
            depths, visible = np.arange(len(parents), dtype=np.int32), np.tri(len(parents), dtype=bool)
            return cls(start, mx.array(depths), mx.array(visible), parents, len(parents) - 1)
        return cls(start, *_tree_shape(parents))

    @classmethod
    def chain(cls, start: int, rows: int) -> "TreeLayout":
        return cls.tree(start, range(-1, rows - 1))

    @classmethod
    def block(cls, start: int, rows: int) -> "TreeLayout":
        """Consecutive positions that all see each other."""
        return cls(start, *_block_shape(rows))

    @property
    def is_chain(self) -> bool:
        return len(self.parents) == self.height + 1

    def windows(self, taps: int) -> mx.array:
        """`[rows, taps]`: each node's nearest ancestors and itself, among `taps - 1` saved rows and then the nodes."""
        if taps not in self._windows:
            table: list[list[int]] = []
            for node, parent in enumerate(self.parents):
                table.append([*(range(taps - 1) if parent < 0 else table[parent][1:]), taps - 1 + node])
            self._windows[taps] = mx.array(table)
        return self._windows[taps]


# The same few shapes come in round after round, and making their arrays would cost a hundredth of a pass.
@lru_cache(128)
def _tree_shape(parents: tuple[int, ...]) -> tuple[mx.array, mx.array, Sequence[int], int, dict[int, mx.array]]:
    visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    depths = visible.sum(axis=1, dtype=np.int32) - 1
    return mx.array(depths), mx.array(visible), parents, int(depths.max()), {}


@lru_cache(16)
def _block_shape(rows: int) -> tuple[mx.array, mx.array]:
    return mx.array(np.arange(rows, dtype=np.int32)), mx.array(np.ones((rows, rows), dtype=bool))
