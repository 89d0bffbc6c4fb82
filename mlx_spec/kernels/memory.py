"""How much memory the states of a sequence hold."""

from collections.abc import Iterable

from mlx.utils import tree_flatten


def held_bytes(states: Iterable[object]) -> int:
    """Of the arrays, and of mlx-lm's caches, among their attributes."""
    return sum(getattr(part, "nbytes", 0) for _, part in tree_flatten([vars(state) for state in states]))
