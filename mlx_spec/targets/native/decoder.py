"""The tuned decoder: one pass over the trees of several sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, KVCache, QuantizedKVCache, RotatingKVCache

from mlx_spec.engine.protocols import VerifyInput, VerifyOutput
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.quantized_cache import QuantizedReferenceKVCache
from mlx_spec.targets.caches import PerLayerCache
from mlx_spec.targets.mlx_lm_caches import cached_length, check_kinds, read_rows, with_rows
from mlx_spec.targets.native.layers import DecoderLayer, SelfAttention

SUBMIT_EVERY = 4  # layers


@dataclass
class NativeCache(PerLayerCache):
    layers: list[DecoderLayer] = field(default_factory=list)

    def may_branch(self, nodes: int) -> bool:
        return True

    def quantize(self, group_size: int, bits: int) -> None:
        for index, (layer, state) in enumerate(zip(self.layers, self.states, strict=True)):
            if isinstance(layer.mixer, SelfAttention) and not isinstance(state, QuantizedReferenceKVCache):
                keys, values = state.export()
                self.states[index] = QuantizedReferenceKVCache.of(keys, values, group_size, bits)

    def copy_from(self, prompt_cache: list[Any]) -> None:
        check_kinds(prompt_cache, [_stock_cache(layer) for layer in self.layers])
        self.length = cached_length(prompt_cache)
        for index, (layer, cache) in enumerate(zip(self.layers, prompt_cache, strict=True)):
            if cache.empty():
                continue
            if not isinstance(layer.mixer, SelfAttention):
                self.states[index].restore(cache[0][0], cache[1][0])
                continue
            keys, values = tree_map(lambda array: array[0], read_rows(cache))
            if isinstance(cache, QuantizedKVCache):
                self.states[index] = QuantizedReferenceKVCache(keys, values, cache.group_size, cache.bits)
                continue
            if (keys.shape[0], keys.shape[2]) != (layer.mixer.spec.kv_heads, layer.mixer.spec.head_dim):
                raise ArgumentError("This prompt_cache was made for another model. See make_cache().")
            dropped = [(0, 0), (self.length - keys.shape[1], 0), (0, 0)]  # what has left a window is never read
            self.states[index].restore(mx.pad(keys, dropped), mx.pad(values, dropped))

    def copy_to(self, prompt_cache: list[Any]) -> None:
        for index, (state, cache) in enumerate(zip(self.states, prompt_cache, strict=True)):
            first, second = tree_map(lambda array: array[None], state.export())
            if isinstance(cache, ArraysCache):
                cache[0], cache[1] = first, second
                mx.eval(first, second)
            else:
                quantization = (state.group_size, state.bits) if isinstance(state, QuantizedReferenceKVCache) else None
                prompt_cache[index] = with_rows(cache, first, second, self.length, quantization)


def _stock_cache(layer: DecoderLayer) -> Any:
    if not isinstance(layer.mixer, SelfAttention):
        return ArraysCache(size=2)
    return RotatingKVCache(layer.mixer.spec.window) if layer.mixer.spec.window else KVCache()


@dataclass
class NativeTarget:
    backend: Backend
    embedding: EmbeddingTable
    layers: list[DecoderLayer]
    norm: Norm
    head: EmbeddingTable
    vocab_size: int
    embedding_scale: float = 1.0

    @property
    def hidden_size(self) -> int:
        return self.norm.weight.size

    @property
    def depth(self) -> int:
        return len(self.layers)

    def make_cache(self) -> NativeCache:
        return NativeCache([layer.mixer.new_state() for layer in self.layers], 0, self.layers)

    def make_prompt_cache(self) -> list[Any]:
        return [_stock_cache(layer) for layer in self.layers]

    def verify(self, requests: Sequence[VerifyInput]) -> list[VerifyOutput]:
        layouts = [TreeLayout.tree(r.cache.length, r.tree.parents) for r in requests]
        states = zip(*(r.cache.states for r in requests), strict=True)
        tap_sets, tapped = {tuple(r.target_layer_ids) for r in requests if r.target_layer_ids}, {}
        wanted = {tap for taps in tap_sets for tap in taps}
        x = self.embedding.rows(mx.array([token for r in requests for token in r.tree.tokens]))
        for index, (layer, layer_states) in enumerate(zip(self.layers, states, strict=True)):
            x = layer(x, layer_states, layouts)
            if index in wanted:
                tapped[index] = x
            if index % SUBMIT_EVERY == 0:
                self.backend.submit(x)

        ends = list(accumulate(len(r.tree) for r in requests))
        scored = [row for r, end in zip(requests, ends, strict=True) for row in range(end - r.scored, end)]
        if not scored:
            logits = mx.depends(mx.zeros((0, self.vocab_size)), [x])
        else:
            logits = self.head(x if len(scored) == ends[-1] else x[mx.array(scored)], self.norm)
        joined = {taps: mx.concatenate([tapped[tap] for tap in taps], axis=1) for taps in tap_sets}
        results, first, final = [], 0, self.backend.rms_norm(x, self.norm) if joined else x
        for request, end in zip(requests, ends, strict=True):
            own, rows = logits[first : first + request.scored], slice(end - len(request.tree), end)
            first += request.scored
            if request.target_layer_ids:
                results.append(VerifyOutput(own, joined[tuple(request.target_layer_ids)][rows], final[rows]))
            else:
                results.append(VerifyOutput(own))
        return results
