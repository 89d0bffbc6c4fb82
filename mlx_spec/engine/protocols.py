"""What the loop needs from a target and from a drafter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import mlx.core as mx

from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.linear import Table
from mlx_spec.kernels.sampling import Sampling


class Cache(Protocol):
    """A target's state for one sequence."""

    length: int  # committed positions

    def commit(self, path: Sequence[int]) -> None:
        """Keep the nodes `path` of the last tree verified, from its root down, and nothing else."""

    def fork(self) -> "Cache":
        """A copy of what has been committed."""

    def copy_from(self, prompt_cache: list[Any]) -> None:
        """Start from what a list of mlx-lm's caches holds."""

    def copy_to(self, prompt_cache: list[Any]) -> None: ...


class Request(NamedTuple):
    """One sequence's part of a pass."""

    cache: Any
    tree: Tree
    scored: int  # how many nodes need logits, counted from the last
    taps: Sequence[int] = ()  # the layers whose outputs the drafter reads


class Verified(NamedTuple):
    logits: mx.array  # [scored, V]; evaluating it runs the pass, even if it is empty
    features: mx.array | None = None  # [nodes, taps * H], if there are taps
    final: mx.array | None = None  # [nodes, H], after the last norm, if there are taps


class Target(Protocol):
    backend: Backend

    def make_cache(self) -> Cache: ...

    def make_prompt_cache(self) -> list[Any]:
        """Empty caches of mlx-lm's kinds."""

    def verify(self, requests: Sequence[Request]) -> list[Verified]:
        """One pass over all the trees. It changes no committed state."""


@runtime_checkable
class TreeTarget(Target, Protocol):
    """One that can take nodes back, and that lends a drafter its tables and its hidden states."""

    embedding: Table
    head: Table
    vocab_size: int

    @property
    def hidden_size(self) -> int: ...

    @property
    def depth(self) -> int:
        """Its number of layers."""


class Wanted(NamedTuple):
    """The tree that a drafter is asked for."""

    size: int  # nodes at most, the root included
    max_depth: int
    position: int = 0  # the root's, which keys the noise
    sampling: Sampling = Sampling()


class DraftState(Protocol):
    """A drafter's state for one sequence."""

    def fork(self) -> "DraftState": ...

    def observe(self, features: mx.array, final: mx.array) -> None:
        """Take in the target's hidden states for newly committed positions."""

    def propose(self, tokens: Sequence[int], wanted: Wanted) -> Tree:
        """A tree whose root is `tokens[-1]`, the one token not yet committed."""


class Drafter(Protocol):
    @property
    def taps(self) -> Sequence[int]: ...

    def start(self) -> DraftState: ...
