"""The rows of a pass: which sequence each belongs to, its position, and which rows it attends to.

A pass has no batch axis. The rows of all its sequences follow one another.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.mrope import MRope

MAX_NODES = 64  # The most nodes in a tree that branches. A chain may be longer.


@dataclass(frozen=True)
class TreeLayout:
    """The positions and the tree mask of one sequence's rows in a pass.

    Rows are *pending* from their pass until they are committed or discarded. If the mask has `n` more columns than
    rows, the pass keeps the first `n` pending rows, drops any others, and adds its own. That is how a drafter's
    expansion steps build on each other, and why it need not discard its rows after a draft.

    Attributes:
        start: The position of a row at depth 0.
        depths: `[rows]` int32. A row's position is `start` plus its depth.
        mask: `[rows, pending]` bool, which says which pending rows each row attends to. The last columns are the rows
            of this pass.
        parents: The index of each row's parent. It is empty unless the rows are a tree whose shape the host knows,
            and no row was pending before them.
        height: The greatest depth in that tree.
        selected: In sparse attention, `[rows, n]` int32: the positions that each row attends to, in ascending order.
            Those beyond the row's own position are padding. The cache must not have dropped any position.
        attention_inputs: The arrays that attention has made from this layout, which all layers share.
        mrope: The sequence's positions, if it has images that take fewer positions than tokens.
        position_offset: What those images have added to `start`.
        is_image: Whether the rows are an image's. They then have the pass to themselves.
    """

    start: int
    depths: mx.array
    mask: mx.array
    parents: tuple[int, ...] = ()
    height: int = 0
    _conv_indices: dict[int, mx.array] = field(default_factory=dict)  # The results of `conv_indices`, by width.
    selected: mx.array | None = None
    attention_inputs: dict[Hashable, mx.array] = field(default_factory=dict)
    mrope: MRope | None = None
    position_offset: int = 0
    is_image: bool = False

    @classmethod
    def tree(cls, start: int, parents: Sequence[int]) -> "TreeLayout":
        """Return the layout in which each row attends to itself and its ancestors.

        A parent must come before its children, and the root's parent is -1.
        """
        parents = tuple(parents)
        rows = len(parents)
        if rows > MAX_NODES and parents == tuple(range(-1, rows - 1)):
            # The long chain of a prefill has a large mask, which is not kept in the cache of shapes.
            depths = mx.array(np.arange(rows, dtype=np.int32))
            mask = mx.array(np.tri(rows, dtype=bool))
            return cls(start, depths, mask, parents, height=rows - 1)
        depths, mask, height, windows = _tree_shape(parents)
        return cls(start, depths, mask, parents, height, windows)

    @classmethod
    def chain(cls, start: int, rows: int) -> "TreeLayout":
        """Return the causal layout of `rows` consecutive positions."""
        return cls.tree(start, range(-1, rows - 1))

    @classmethod
    def block(cls, start: int, rows: int) -> "TreeLayout":
        """Return the layout of `rows` consecutive positions that all attend to each other."""
        depths, mask = _block_shape(rows)
        return cls(start, depths, mask)

    @classmethod
    def at_newest(cls, offset: int, rows: int) -> "TreeLayout":
        """Return the layout of rows without keys, which all attend as the last of `offset` committed positions does."""
        return cls(offset, mx.array([-1] * rows), mx.array(np.zeros((rows, 0), dtype=bool)))

    @property
    def is_chain(self) -> bool:
        """Whether the rows are known to be a tree without branches."""
        return len(self.parents) == self.height + 1

    @property
    def first_index(self) -> int:
        """The number of tokens before a row at depth 0."""
        return self.start - self.position_offset

    @property
    def is_grid(self) -> bool:
        """Whether the rows have rows and columns for positions, so that `start` and `depths` do not give those."""
        return self.is_image and self.mrope is not None

    @property
    def sees_ahead(self) -> bool:
        """Whether the rows are an image's block, in which a sliding window hides only earlier rows."""
        return self.is_image and not self.parents

    def grid_positions(self, pairs: int) -> mx.array:
        """Return `[rows, pairs]`, the position for each pair of channels that RoPE rotates, if `is_grid`."""
        assert self.mrope is not None
        key = ("grid", pairs)
        if key not in self.attention_inputs:
            indices = range(self.first_index, self.first_index + self.depths.size)
            self.attention_inputs[key] = self.mrope.pair_positions(indices, pairs)
        return self.attention_inputs[key]

    def conv_indices(self, width: int) -> mx.array:
        """Return the indices of each node's inputs to a causal convolution of this width, as `[rows, width]`.

        A node's inputs are its nearest ancestors, oldest first, and then the node itself. The indices point into an
        array that has the `width - 1` inputs saved from before the root, and then the nodes.
        """
        if width not in self._conv_indices:
            saved = width - 1
            table: list[list[int]] = []
            for node, parent in enumerate(self.parents):
                earlier = range(saved) if parent < 0 else table[parent][1:]
                table.append([*earlier, saved + node])
            self._conv_indices[width] = mx.array(table)
        return self._conv_indices[width]


# The same few shapes recur round after round, and making their arrays each time would cost about 1% of a pass.
@lru_cache(maxsize=128)
def _tree_shape(parents: tuple[int, ...]) -> tuple[mx.array, mx.array, int, dict[int, mx.array]]:
    """Return a tree's depths, mask and height, and a cache of windows that all layouts of this shape share."""
    # A new shape is made while the GPU waits, and a NumPy call for each node would take several times as long.
    rows = len(parents)
    mask = bytearray(rows * rows)
    depths = [0] * rows
    for node, parent in enumerate(parents):
        start = node * rows
        if parent >= 0:
            mask[start : start + rows] = mask[parent * rows : (parent + 1) * rows]
            depths[node] = depths[parent] + 1
        mask[start + node] = True
    return mx.array(depths), mx.array(np.ndarray((rows, rows), bool, mask)), max(depths), {}


@lru_cache(maxsize=16)
def _block_shape(rows: int) -> tuple[mx.array, mx.array]:
    """Return the depths and the mask of a block."""
    return mx.array(np.arange(rows, dtype=np.int32)), mx.array(np.ones((rows, rows), dtype=bool))


def split_rows(x: mx.array, counts: Sequence[int]) -> list[mx.array]:
    """Split `x` along its first axis, into parts with these numbers of rows."""
    if len(counts) == 1:
        return [x]
    return list(mx.split(x, list(accumulate(counts[:-1]))))
