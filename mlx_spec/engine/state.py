"""Everything that has been committed for one sequence."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.engine.protocols import CacheCheckpoint, Drafter, Target, VerifyInput, VerifyOutput
from mlx_spec.engine.settings import KVQuantization
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.memory import held_bytes

MOST_MARKS = 4  # each may hold a copy of all recurrent states


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class SequenceState:
    """It can outlive a reply, and serve a later prompt as far as that starts with its tokens."""

    def __init__(self, target: Target, drafter: Drafter | None) -> None:
        self.tokens: list[int] = []  # without those that came in a caller's prompt_cache
        self.cache, self.drafter = target.make_cache(), drafter
        self.draft = None if drafter is None else drafter.start()
        self.quantization: KVQuantization | None = None  # that the cache is under, or will be
        self._marks: list[CacheCheckpoint] = []

    @property
    def nbytes(self) -> int:
        marks = held_bytes(state for mark in self._marks for state in mark.states.values())
        return self.cache.nbytes + marks + (0 if self.draft is None else self.draft.nbytes)

    def fork(self) -> "SequenceState":
        """A copy that goes its own way."""
        other = copy.copy(self)
        other.tokens, other.cache, other._marks = list(self.tokens), self.cache.fork(), list(self._marks)
        other.draft = None if self.draft is None else self.draft.fork()
        return other

    def checkpoint(self) -> None:
        """Make it possible to come back here. The first mark is kept, since it ends what many prompts share."""
        if not self.cache.can_rewind and all(mark.length != self.cache.length for mark in self._marks):
            self._marks = [*self._marks[:1], *self._marks[1:][2 - MOST_MARKS :], self.cache.checkpoint()]

    def reusable(self, prompt: Sequence[int]) -> int:
        """How many tokens of `prompt` need not be read again. Its last always is, for its logits."""
        shared = min(common_prefix_length(self.tokens, prompt), len(prompt) - 1)
        if shared == len(self.tokens) or self.cache.can_rewind:
            return shared
        return max((mark.length for mark in self._marks if mark.length <= shared), default=0)

    def rewind(self, length: int) -> None:
        """To a length above 0 that `reusable` gave."""
        if length < len(self.tokens):
            self._marks = [mark for mark in self._marks if mark.length <= length]
            self.cache.rewind(CacheCheckpoint(length, {}) if self.cache.can_rewind else self._marks[-1])
            del self.tokens[length:]
            if self.draft is not None:
                self.draft.rewind(length)

    def request(self, tree: Tree, scored: int) -> VerifyInput:
        return VerifyInput(self.cache, tree, scored, () if self.drafter is None else self.drafter.target_layer_ids)

    def commit(self, tree: Tree, verified: VerifyOutput, path: Sequence[int]) -> None:
        self.cache.commit(path)
        self.tokens += (tree.tokens[node] for node in path)
        if path and self.draft is not None and verified.aux_hidden is not None and verified.final_hidden is not None:
            rows = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(list(path))
            self.draft.observe(verified.aux_hidden[rows], verified.final_hidden[rows])
