"""Any other mlx-lm model, through its own layers, with our caches, positions and matmul."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, make_prompt_cache

from mlx_spec.engine.protocols import VerifyInput, VerifyOutput
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.targets.caches import PerLayerCache
from mlx_spec.targets.mlx_lm_caches import cached_length, check_kinds, leaves
from mlx_spec.targets.wrapped.cache_views import KVView, RollbackView, view_of
from mlx_spec.targets.wrapped.hooks import Hooks, Pass

# Some models scale their queries by a step function of the row's number, with steps at multiples of this.
STEP_OF_POSITIONS = 4096


def _nested_like(caches: Any, flat: Iterator[Any]) -> list[Any]:
    return [
        CacheList(*_nested_like(c.caches, flat)) if isinstance(c, CacheList) else None if c is None else next(flat)
        for c in caches
    ]


@dataclass
class WrappedCache(PerLayerCache):
    empty: list[Any] = field(default_factory=list)  # the model's own caches, for their kinds and nesting
    takes_trees: bool = False
    replay: Callable[[int], None] | None = None  # runs the first rows of the last pass again
    rows: int = 0  # of the last pass

    def may_branch(self, nodes: int) -> bool:
        return self.takes_trees and self.length // STEP_OF_POSITIONS == (self.length + nodes) // STEP_OF_POSITIONS

    def for_model(self, layout: TreeLayout | None) -> list[Any]:
        for view in self.states:
            if isinstance(view, KVView):
                view.layout = layout
            else:
                view.begin()
        return _nested_like(self.empty, (v if isinstance(v, KVView) else v.stock for v in self.states))

    def commit(self, path: Sequence[int]) -> None:
        replay, self.replay = self.replay, None
        if replay is not None and 0 < len(path) < self.rows:
            super().commit([])
            replay(len(path))
        super().commit(path)

    def copy_from(self, prompt_cache: list[Any]) -> None:
        check_kinds(prompt_cache, self.empty)
        self.states, self.length = list(map(view_of, leaves(prompt_cache))), cached_length(prompt_cache)

    def copy_to(self, prompt_cache: list[Any]) -> None:
        filled = (view.export(like) for view, like in zip(self.states, leaves(prompt_cache), strict=True))
        prompt_cache[:] = _nested_like(prompt_cache, iter(list(filled)))

    def quantize(self, group_size: int, bits: int) -> None:
        for view in self.states:
            view.quantize(group_size, bits)


@dataclass
class WrappedTarget:
    backend: Backend
    model: Any = field(repr=False)
    hooks: Hooks
    embedding: EmbeddingTable
    head: EmbeddingTable
    vocab_size: int
    hidden_size: int
    depth: int
    embedding_scale: float = 1.0
    takes_trees: bool = False  # or else chains

    def make_cache(self) -> WrappedCache:
        empty = self.make_prompt_cache()
        return WrappedCache(list(map(view_of, leaves(empty))), 0, empty, self.takes_trees)

    def make_prompt_cache(self) -> list[Any]:
        return make_prompt_cache(self.model)

    def verify(self, requests: Sequence[VerifyInput]) -> list[VerifyOutput]:
        return [self._verify(request) for request in requests]

    def _run(self, tokens: Sequence[int], cache: WrappedCache, now: Pass) -> mx.array:
        self.hooks.now = now
        try:
            return self.model(mx.array([list(tokens)]), cache=cache.for_model(now.layout))[0]
        finally:
            self.hooks.now = Pass()

    def _verify(self, request: VerifyInput) -> VerifyOutput:
        cache, tree, scored, taps = request
        is_drafted = self.takes_trees and (scored > 1 or tree.depths[-1] < len(tree) - 1)
        now = Pass(TreeLayout.tree(cache.length, tree.parents) if is_drafted else None, last_row_only=scored <= 1)
        logits = self._run(tree.tokens, cache, now)

        def replay(rows: int) -> None:
            # Each layer gets the input that it had, so only what its state depends on is ever computed.
            self._run(tree.tokens[:rows], cache, Pass(replayed={i: x[:, :rows] for i, x in now.inputs.items()}))

        cache.rows = len(tree)
        cache.replay = replay if any(isinstance(view, RollbackView) for view in cache.states) else None
        if scored:
            logits = logits[-scored:]
        else:
            written = (a for _, a in tree_flatten([view.arrays for view in cache.states]) if isinstance(a, mx.array))
            logits = mx.depends(mx.zeros((0, self.vocab_size)), list(written))
        if not taps or now.final is None:
            return VerifyOutput(logits)
        return VerifyOutput(logits, mx.concatenate([now.outputs[tap][0] for tap in taps], axis=1), now.final[0])
