"""How the rows of one sequence in a pass relate to each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class Layout:
    """Rows are *pending* until they are committed. A pass adds its rows after those already pending."""

    start: int  # the position at depth 0
    depths: mx.array  # [rows] int32
    visible: mx.array  # [rows, pending] bool: which pending rows each row attends to
    is_chain: bool = False  # no row was pending before, and each row follows the one before it

    @classmethod
    def tree(cls, start: int, parents: Sequence[int]) -> "Layout":
        """Each row sees itself and its ancestors. Parents come first, and the root's is -1."""
        visible = np.eye(len(parents), dtype=bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                visible[node] |= visible[parent]
        depths = visible.sum(axis=1, dtype=np.int32) - 1
        return cls(start, mx.array(depths), mx.array(visible), bool(visible[-1].all()))

    @classmethod
    def chain(cls, start: int, rows: int) -> "Layout":
        return cls(start, mx.array(np.arange(rows, dtype=np.int32)), mx.array(np.tri(rows, dtype=bool)), True)

    @classmethod
    def block(cls, start: int, rows: int) -> "Layout":
        """Consecutive positions that all see each other."""
        return cls(start, mx.array(np.arange(rows, dtype=np.int32)), mx.array(np.ones((rows, rows), dtype=bool)))
