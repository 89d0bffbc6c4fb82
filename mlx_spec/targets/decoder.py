"""The tuned decoder: one pass over the trees of several sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache

from mlx_spec.engine.protocols import Request, Verified
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import Layout
from mlx_spec.kernels.linear import Table
from mlx_spec.kernels.matrix import Norm
from mlx_spec.targets.layers import Layer, SelfAttention, State

SUBMIT_EVERY = 4  # layers


@dataclass
class DecoderCache:
    layers: list[Layer]
    states: list[State]
    length: int = 0

    def commit(self, path: Sequence[int]) -> None:
        for state in self.states:
            state.commit(path)
        self.length += len(path)

    def fork(self) -> "DecoderCache":
        return DecoderCache(self.layers, [state.fork() for state in self.states], self.length)

    def copy_from(self, prompt_cache: list[Any]) -> None:
        if [type(cache) for cache in prompt_cache] != [type(_stock_cache(layer)) for layer in self.layers]:
            raise ArgumentError("This prompt_cache is rotating, quantised or for another model. See make_cache().")
        for state, cache in zip(self.states, prompt_cache, strict=True):
            if isinstance(cache, KVCache) and cache.offset:
                self.length = cache.offset
                state.restore(cache.keys[0, :, : cache.offset], cache.values[0, :, : cache.offset])
            elif isinstance(cache, ArraysCache) and cache[0] is not None:
                state.restore(cache[0][0], cache[1][0])

    def copy_to(self, prompt_cache: list[Any]) -> None:
        for state, cache in zip(self.states, prompt_cache, strict=True):
            first, second = (array[None] for array in state.export())
            mx.eval(first, second)
            if isinstance(cache, KVCache):
                cache.keys, cache.values, cache.offset = first, second, self.length
            else:
                cache[0], cache[1] = first, second


def _stock_cache(layer: Layer) -> Any:
    return KVCache() if isinstance(layer.mixer, SelfAttention) else ArraysCache(size=2)


@dataclass
class Decoder:
    backend: Backend
    embedding: Table
    layers: list[Layer]
    norm: Norm
    head: Table
    vocab_size: int

    @property
    def hidden_size(self) -> int:
        return self.norm.weight.size

    @property
    def depth(self) -> int:
        return len(self.layers)

    def make_cache(self) -> DecoderCache:
        return DecoderCache(self.layers, [layer.mixer.new_state() for layer in self.layers])

    def make_prompt_cache(self) -> list[Any]:
        return [_stock_cache(layer) for layer in self.layers]

    def verify(self, requests: Sequence[Request]) -> list[Verified]:
        layouts = [Layout.tree(r.cache.length, r.tree.parents) for r in requests]
        states = zip(*(r.cache.states for r in requests), strict=True)
        taps, tapped = {tap for r in requests for tap in r.taps}, {}
        x = self.embedding.rows(mx.array([token for r in requests for token in r.tree.tokens]))
        for index, (layer, layer_states) in enumerate(zip(self.layers, states, strict=True)):
            x = layer(x, layer_states, layouts)
            if index in taps:
                tapped[index] = x
            if index % SUBMIT_EVERY == 0:
                self.backend.submit(x)

        ends = list(accumulate(len(r.tree) for r in requests))
        scored = [row for r, end in zip(requests, ends, strict=True) for row in range(end - r.scored, end)]
        if not scored:
            logits = mx.depends(mx.zeros((0, self.vocab_size)), [x])
        else:
            logits = self.head(x if len(scored) == ends[-1] else x[mx.array(scored)], self.norm)
        results, first = [], 0
        for request, end in zip(requests, ends, strict=True):
            own, rows = logits[first : first + request.scored], slice(end - len(request.tree), end)
            first += request.scored
            if request.taps:
                features = mx.concatenate([tapped[tap] for tap in request.taps], axis=1)[rows]
                results.append(Verified(own, features, self.backend.rms_norm(x[rows], self.norm)))
            else:
                results.append(Verified(own))
        return results
