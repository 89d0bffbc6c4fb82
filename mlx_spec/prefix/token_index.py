"""Finds, among many lists of tokens, those that start as a given one does."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from mlx_spec.engine.state import common_prefix_length

TOKENS = itemgetter(0)


class TokenIndex:
    """Files, each under one or more lists of tokens. The lists are kept sorted, and a lookup is a binary search."""

    def __init__(self) -> None:
        self._entries: list[tuple[list[int], int, Path]] = []

    def add(self, tokens: list[int], nbytes: int, path: Path) -> None:
        insort(self._entries, (tokens, nbytes, path))

    def remove(self, tokens: list[int], nbytes: int, path: Path) -> None:
        del self._entries[bisect_left(self._entries, (tokens, nbytes, path))]

    def nearest(self, tokens: list[int], count: int) -> list[Path]:
        """Return `count` files from either side of `tokens`. None has a longer start in common with it than they."""
        index = bisect_left(self._entries, tokens, key=TOKENS)
        return [path for _, _, path in self._entries[max(index - count, 0) : index + count]]

    def prefixes_of(self, tokens: list[int], count: int | None = None) -> Iterator[Path]:
        """Yield the files under each list with which `tokens` starts, or only the `count` smallest under each."""
        end = len(self._entries)
        while end := bisect_right(self._entries, tokens, hi=end, key=TOKENS):
            before = self._entries[end - 1][0]
            tokens = tokens[: common_prefix_length(before, tokens)]
            if len(tokens) == len(before):
                start = bisect_left(self._entries, before, hi=end, key=TOKENS)
                stop = end if count is None else min(end, start + count)
                yield from (path for _, _, path in self._entries[start:stop])
                end = start
