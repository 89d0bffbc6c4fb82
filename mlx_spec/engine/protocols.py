"""What the loop needs from a target and from a drafter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import mlx.core as mx
import numpy as np

from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.sampling import SamplingParams


class CacheCheckpoint(NamedTuple):
    """A length to which a cache can go back."""

    length: int
    states: dict[int, object]  # copies of those that cannot be cut short, by layer


class TargetCache(Protocol):
    """A target's state for one sequence."""

    length: int  # committed positions

    @property
    def nbytes(self) -> int: ...

    @property
    def can_rewind(self) -> bool:
        """Whether it can go back to any length, with a mark that holds no states."""

    def may_branch(self, nodes: int) -> bool:
        """Whether the next pass may be a tree of so many nodes. If not, it is a chain."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep the nodes `path` of the last tree verified, from its root down, and nothing else."""

    def fork(self) -> "TargetCache":
        """A copy of what has been committed."""

    def checkpoint(self) -> CacheCheckpoint: ...

    def rewind(self, mark: CacheCheckpoint) -> None: ...

    def quantize(self, group_size: int, bits: int) -> None:
        """Hold keys and values at so many bits from now on."""

    def copy_from(self, prompt_cache: list[Any]) -> None:
        """Start from what a list of mlx-lm's caches holds."""

    def copy_to(self, prompt_cache: list[Any]) -> None: ...


class VerifyInput(NamedTuple):
    """One sequence's part of a pass."""

    cache: TargetCache
    tree: Tree
    scored: int  # how many nodes need logits, counted from the last
    target_layer_ids: Sequence[int] = ()  # the layers whose outputs the drafter reads


class VerifyOutput(NamedTuple):
    logits: mx.array  # [scored, V]; evaluating it runs the pass, even if it is empty
    aux_hidden: mx.array | None = None  # [nodes, taps * H], if there are taps
    final_hidden: mx.array | None = None  # [nodes, H], after the last norm, if there are taps


class Target(Protocol):
    backend: Backend

    def make_cache(self) -> TargetCache: ...

    def make_prompt_cache(self) -> list[Any]:
        """Empty caches of mlx-lm's kinds."""

    def verify(self, requests: Sequence[VerifyInput]) -> list[VerifyOutput]:
        """One pass over all the trees. It changes no committed state."""


@runtime_checkable
class TreeTarget(Target, Protocol):
    """One that can take nodes back, and that lends a drafter its tables and its hidden states."""

    embedding: EmbeddingTable
    head: EmbeddingTable
    vocab_size: int
    embedding_scale: float  # what published drafters expect of `embedding`

    @property
    def hidden_size(self) -> int: ...

    @property
    def depth(self) -> int:
        """Its number of layers."""


class GrammarMatcher(Protocol):
    """A grammar, at some point of a text. It never changes."""

    def allows(self, token: int) -> bool: ...

    def restrict(self, logits: mx.array) -> mx.array:
        """With minus infinity for the tokens that it does not allow."""

    def forced(self) -> int | None:
        """The next token, if the text can go on in only one way."""

    def after(self, token: int) -> "GrammarMatcher | None":
        """None if nothing can follow `token`."""

    def take(self, token: int) -> "GrammarMatcher":
        """As `after`, for a token of the reply itself. Raises if the grammar has failed."""


class DraftRequest(NamedTuple):
    """The tree that a drafter is asked for."""

    size: int  # nodes at most, the root included
    max_depth: int
    position: int = 0  # the root's, which keys the noise
    sampling: SamplingParams = SamplingParams()
    effort: int | None = None  # if given, the nodes that a drafter which costs time is run for
    chain: bool = False
    guide: GrammarMatcher | None = None  # after the root
    dice: np.random.Generator | None = None  # if given, the chain is to be sampled

    def keys(self, depths: int) -> mx.array:
        """Of the noise for the root's children, their children and so on."""
        return self.sampling.keys(range(self.position + 1, self.position + 1 + depths))


class DraftState(Protocol):
    """A drafter's state for one sequence."""

    @property
    def nbytes(self) -> int: ...

    def fork(self) -> "DraftState": ...

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` positions. At least one more is observed before the next proposal."""

    def observe(self, features: mx.array, final: mx.array) -> None:
        """Take in the target's hidden states for newly committed positions."""

    def propose(self, tokens: Sequence[int], wanted: DraftRequest) -> Tree:
        """A tree whose root is `tokens[-1]`, the one token not yet committed."""


class Drafter(Protocol):
    @property
    def target_layer_ids(self) -> Sequence[int]: ...

    def start(self) -> DraftState: ...
