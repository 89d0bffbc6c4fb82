"""M-RoPE, the position embedding with which Qwen's models read images.

A token has three positions: a time, a row and a column. For text they are equal, which gives plain RoPE. An image takes
only as many positions as its longer side has tokens, so the text after it has lower positions than indices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np


class Grid(NamedTuple):
    """The rows and columns of an image's tokens.

    Attributes:
        sections: How many of RoPE's pairs of channels take the time, the row and the column. They take turns.
    """

    rows: int
    columns: int
    sections: Sequence[int]

    @property
    def position_offset(self) -> int:
        """What the image adds to the position of each later token. It is never above 0."""
        return max(self.rows, self.columns) - self.rows * self.columns


class MRope(NamedTuple):
    """The positions of one sequence's tokens. `grids` has its images in order, by the index of their first token."""

    grids: dict[int, Grid]

    def offset_at(self, index: int) -> int:
        """Return what the images that lie wholly before the token `index` add to its position."""
        earlier = (grid for start, grid in self.grids.items() if start + grid.rows * grid.columns <= index)
        return sum(grid.position_offset for grid in earlier)

    def pair_positions(self, indices: Sequence[int], pairs: int) -> mx.array:
        """Return `[tokens, pairs]`: the position by which each pair of channels of these tokens is rotated."""
        tokens = np.array(indices)
        pair = np.arange(pairs)
        positions = np.repeat(tokens[:, None], pairs, axis=1)
        offset = 0
        for start, grid in self.grids.items():
            size = grid.rows * grid.columns
            is_inside = (start <= tokens) & (tokens < start + size)
            row, column = np.divmod(tokens[is_inside, None] - start, grid.columns)
            takes_row, takes_column = ((pair % 3 == axis) & (pair < 3 * grid.sections[axis]) for axis in (1, 2))
            positions[is_inside] = start + offset + row * takes_row + column * takes_column
            positions[tokens >= start + size] += grid.position_offset
            offset += grid.position_offset
        return mx.array(positions.astype(np.int32))
