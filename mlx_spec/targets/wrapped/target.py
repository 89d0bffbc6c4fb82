"""The forward pass and the cache of a wrapped model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlx_spec.engine.cache import FULL_CACHE, CacheSettings
from mlx_spec.engine.protocols import VerifyInput, VerifyOutput
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.targets.caches import PerLayerCache
from mlx_spec.targets.mlx_lm_caches import MlxLmCache, cached_length, flatten_caches, nest_like
from mlx_spec.targets.wrapped.cache_views import CacheView, KVView, RollbackView, view_of
from mlx_spec.targets.wrapped.hooks import Hooks, PassContext

# Some models scale their queries by a step function of the position, with steps at multiples of this. They take the
# position from the row number, which no hook corrects, so the rows of a tree must all lie between the same two steps.
QUERY_SCALE_INTERVAL = 4096


@dataclass
class WrappedCache(PerLayerCache[CacheView]):
    """The `TargetCache` of a wrapped model. It has a view for each of the model's own caches."""

    template: list[MlxLmCache] = field(default_factory=list)  # an empty prompt cache, for its kinds and nesting
    verifies_trees: bool = False
    replay: Callable[[int], None] | None = None  # runs the first so many rows of the last pass again
    last_pass_rows: int = 0

    def may_branch(self, nodes: int) -> bool:
        crosses_a_step = self.length // QUERY_SCALE_INTERVAL != (self.length + nodes) // QUERY_SCALE_INTERVAL
        return self.verifies_trees and not crosses_a_step

    def begin_pass(self, layout: TreeLayout | None) -> list[MlxLmCache]:
        """Prepare the views for a pass, and return the `cache` argument for the model."""
        caches: list[MlxLmCache] = []
        for view in self.states:
            if isinstance(view, KVView):
                view.layout = layout
                caches.append(view)
            else:
                view.begin_pass()
                caches.append(view.cache)
        return nest_like(self.template, iter(caches))

    def written_arrays(self) -> list[mx.array]:
        """Return the arrays that a pass writes to. Evaluating them completes its updates to this cache."""
        named_values = tree_flatten([view.arrays for view in self.states])
        return [value for _, value in named_values if isinstance(value, mx.array)]

    def commit(self, path: Sequence[int]) -> None:
        replay = self.replay
        self.replay = None
        if replay is not None and 0 < len(path) < self.last_pass_rows:
            # A `RollbackView` cannot keep a part of a pass, so undo the pass and run the accepted rows again.
            super().commit([])
            replay(len(path))
        super().commit(path)

    def copy_from(self, prompt_cache: list[MlxLmCache]) -> None:
        self.states = [view_of(cache) for cache in flatten_caches(prompt_cache)]
        self.length = cached_length(prompt_cache)

    def copy_to(self, prompt_cache: list[MlxLmCache]) -> None:
        filled = [view.export(cache) for view, cache in zip(self.states, flatten_caches(prompt_cache), strict=True)]
        prompt_cache[:] = nest_like(prompt_cache, iter(filled))

    def quantize(self, group_size: int, bits: int) -> None:
        for view in self.states:
            view.quantize(group_size, bits)


@dataclass
class WrappedTarget:
    """A `TreeTarget` that calls a hooked mlx-lm model, one sequence at a time."""

    backend: Backend
    model: nn.Module = field(repr=False)
    hooks: Hooks
    embedding: EmbeddingTable
    head: EmbeddingTable
    vocab_size: int
    hidden_size: int
    num_layers: int
    embedding_scale: float = 1.0
    verifies_trees: bool = False  # if false, it verifies only chains
    can_run_ahead = True
    prefills_faster_without_logits = False

    def make_cache(self, settings: CacheSettings = FULL_CACHE) -> WrappedCache:
        template = self.make_prompt_cache(settings.max_kv_size)
        views = [view_of(cache) for cache in flatten_caches(template)]
        return WrappedCache(states=views, template=template, verifies_trees=self.verifies_trees)

    def make_prompt_cache(self, max_kv_size: int | None = None) -> list[MlxLmCache]:
        return make_prompt_cache(self.model, max_kv_size)

    def verify(self, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
        return [self._verify_sequence(part) for part in inputs]

    def _verify_sequence(self, part: VerifyInput) -> VerifyOutput:
        cache, tree, scored, target_layer_ids, *_ = part
        tokens = part.token_ids
        assert isinstance(cache, WrappedCache)
        context = PassContext(layout=self._layout(cache.length, tree, scored), last_row_only=scored <= 1)
        logits = self._run_model(tokens, cache, context)

        def replay(rows: int) -> None:
            # Each layer gets the input that it had before, so only what its own state depends on is ever evaluated.
            inputs = {index: x[:, :rows] for index, x in context.layer_inputs.items()}
            self._run_model(tokens[:rows], cache, PassContext(replayed_inputs=inputs))

        cache.last_pass_rows = len(tree)
        cache.replay = replay if any(isinstance(view, RollbackView) for view in cache.states) else None

        if scored:
            logits = logits[-scored:]
        else:
            # Evaluating the logits has to run the pass even when there are none.
            no_logits = mx.zeros((0, self.vocab_size))
            logits = mx.depends(no_logits, cache.written_arrays())
        if not target_layer_ids or context.final_hidden is None:
            return VerifyOutput(logits)
        aux_hidden = mx.concatenate([context.layer_outputs[layer_id][0] for layer_id in target_layer_ids], axis=1)
        return VerifyOutput(logits, aux_hidden, context.final_hidden[0])

    def _layout(self, start: int, tree: Tree, scored: int) -> TreeLayout | None:
        """Return the layout of a draft, or None if mlx-lm's own positions and masks are right for the pass.

        They are right for prefill and plain decoding, which pass a chain and need logits for at most its last row.
        """
        if not self.verifies_trees:
            return None
        if scored <= 1 and tree.depths[-1] == len(tree) - 1:
            return None
        return TreeLayout.tree(start, tree.parents)

    def _run_model(self, tokens: mx.array, cache: WrappedCache, context: PassContext) -> mx.array:
        """Call the model with `context` in effect for its hooks, and return its logits without the batch axis."""
        # Garbage collection can close an abandoned stream, which then runs a pass in the middle of another.
        outer_pass = self.hooks.current_pass
        self.hooks.current_pass = context
        try:
            return self.model(tokens[None], cache=cache.begin_pass(context.layout))[0]
        finally:
            self.hooks.current_pass = outer_pass
