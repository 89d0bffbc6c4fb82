"""A pass has no batch axis: the rows of all its sequences follow one another. This module takes them apart again."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx


def split_rows(x: mx.array, counts: Sequence[int]) -> list[mx.array]:
    """Split `x` along its first axis, into parts with these numbers of rows."""
    if len(counts) == 1:
        return [x]
    return list(mx.split(x, list(accumulate(counts[:-1]))))
