"""Everything that has been committed for one sequence."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.engine.protocols import Drafter, Request, Target, Verified
from mlx_spec.engine.tree import Tree


class Context:
    """It can outlive a reply, and serve any later prompt that starts with its tokens."""

    def __init__(self, target: Target, drafter: Drafter | None) -> None:
        self.tokens: list[int] = []  # without those that came in a caller's prompt_cache
        self.cache = target.make_cache()
        self.draft = None if drafter is None else drafter.start()
        self._taps = () if drafter is None else drafter.taps

    def fork(self) -> "Context":
        """A copy that goes its own way."""
        other = copy.copy(self)
        other.tokens, other.cache = list(self.tokens), self.cache.fork()
        other.draft = None if self.draft is None else self.draft.fork()
        return other

    def can_serve(self, prompt: list[int]) -> bool:
        return len(self.tokens) < len(prompt) and prompt[: len(self.tokens)] == self.tokens

    def request(self, tree: Tree, scored: int) -> Request:
        return Request(self.cache, tree, scored, self._taps)

    def commit(self, tree: Tree, verified: Verified, path: Sequence[int]) -> None:
        self.cache.commit(path)
        self.tokens += (tree.tokens[node] for node in path)
        if self.draft is not None and verified.features is not None and verified.final is not None:
            rows = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(list(path))
            self.draft.observe(verified.features[rows], verified.final[rows])
