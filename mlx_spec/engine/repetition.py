"""Telling a reply that has fallen into a loop. Loops flatter any drafter, and teach it nothing."""

from collections import Counter
from collections.abc import Sequence

SPAN = 32
REPEATS = 3


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether some run of `SPAN` tokens occurs `REPEATS` times."""
    runs = Counter(tuple(tokens[i : i + SPAN]) for i in range(len(tokens) - SPAN + 1))
    return max(runs.values(), default=0) >= REPEATS
