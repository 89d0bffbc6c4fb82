"""The tokens that one pass verifies."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root, with parent -1. Parents come before their children, and siblings differ."""

    tokens: list[int]
    parents: list[int]
    logprobs: list[float]  # the drafter's, given the parent; 0 at the root

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        return cls(list(tokens), list(range(-1, len(tokens) - 1)), [0.0] * len(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths

    def child(self, node: int, token: int) -> int | None:
        """The child of `node` that holds `token`."""
        later = range(node + 1, len(self))
        return next((i for i in later if self.parents[i] == node and self.tokens[i] == token), None)
