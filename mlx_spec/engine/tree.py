"""The tokens that one pass verifies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DRAFTER, LOOKUP, GRAMMAR, TARGET = "drafter", "lookup", "grammar", "target"


class Origin(NamedTuple):
    source: str = DRAFTER  # the one that believed in the node most
    free: float = 0.0  # its chance by the sources alone that cost nothing
    drawn_from: tuple[np.ndarray, np.ndarray] | None = None  # tokens and their chances, if it was sampled


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root, with parent -1. Parents come before their children, and siblings differ."""

    tokens: list[int]
    parents: list[int]
    logprobs: list[float]  # the drafter's, given the parent; 0 at the root
    origins: list[Origin] = field(default_factory=list, repr=False, compare=False)  # of all nodes, or of none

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

    def origin(self, node: int) -> Origin:
        return self.origins[node] if self.origins else Origin()

    def children(self, node: int) -> list[int]:
        return [child for child in range(node + 1, len(self)) if self.parents[child] == node]

    def child(self, node: int, token: int) -> int | None:
        """The child of `node` that holds `token`."""
        return next((child for child in self.children(node) if self.tokens[child] == token), None)

    def only(self, nodes: Sequence[int]) -> "Tree":
        """These nodes, which ascend and include their parents."""
        numbers = {-1: -1, **{node: number for number, node in enumerate(nodes)}}
        return Tree(
            [self.tokens[node] for node in nodes],
            [numbers[self.parents[node]] for node in nodes],
            [self.logprobs[node] for node in nodes],
            [self.origin(node) for node in nodes],
        )
