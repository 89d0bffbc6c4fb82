"""The cache of a native model, and its conversion from and to mlx-lm's prompt caches."""

from dataclasses import dataclass, field

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, KVCache, QuantizedKVCache, RotatingKVCache

from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.quantized_cache import QuantizedReferenceKVCache
from mlx_spec.targets.caches import PerLayerCache
from mlx_spec.targets.mlx_lm_caches import (
    MlxLmCache,
    cached_length,
    check_cache_kinds,
    fill_kv_cache,
    read_keys_and_values,
)
from mlx_spec.targets.native.layers import DecoderLayer, MixerState, SelfAttention


def make_mlx_lm_cache(layer: DecoderLayer) -> MlxLmCache:
    """Return an empty cache of the kind that mlx-lm uses for this layer."""
    if not isinstance(layer.mixer, SelfAttention):
        return ArraysCache(size=2)  # the convolution's last inputs, and the recurrent state
    if layer.mixer.spec.window:
        return RotatingKVCache(layer.mixer.spec.window)
    return KVCache()


@dataclass
class NativeCache(PerLayerCache[MixerState]):
    """The `TargetCache` of a native model. Unlike mlx-lm's caches, its states have no batch axis."""

    layers: list[DecoderLayer] = field(default_factory=list)
    exact: bool = False  # whether the model runs in the exact mode

    def may_branch(self, nodes: int) -> bool:
        return True

    def quantize(self, group_size: int, bits: int) -> None:
        for index, (layer, state) in enumerate(zip(self.layers, self.states, strict=True)):
            if isinstance(layer.mixer, SelfAttention) and not isinstance(state, QuantizedReferenceKVCache):
                keys, values = state.export()
                self.states[index] = QuantizedReferenceKVCache.of(keys, values, group_size, bits)

    def copy_from(self, prompt_cache: list[MlxLmCache]) -> None:
        check_cache_kinds(prompt_cache, [make_mlx_lm_cache(layer) for layer in self.layers])
        self.length = cached_length(prompt_cache)
        for index, (layer, cache) in enumerate(zip(self.layers, prompt_cache, strict=True)):
            if cache.empty():
                continue
            if isinstance(layer.mixer, SelfAttention):
                self._copy_kv_cache_from(cache, index, layer.mixer.spec)
            else:
                convolution_inputs = cache[0]
                recurrent_state = cache[1]
                self.states[index].restore(convolution_inputs[0], recurrent_state[0])

    def _copy_kv_cache_from(self, cache: MlxLmCache, index: int, spec: AttentionSpec) -> None:
        """Fill the state of the attention layer `index` from one of mlx-lm's KV caches."""
        keys, values = tree_map(lambda array: array[0], read_keys_and_values(cache))
        if isinstance(cache, QuantizedKVCache):
            if self.exact:
                raise ArgumentError("A quantized prompt_cache cannot be exact. Leave out either it or `exact`.")
            self.states[index] = QuantizedReferenceKVCache(keys, values, cache.group_size, cache.bits)
            return
        kv_heads, positions, head_dim = keys.shape
        if kv_heads != spec.kv_heads or head_dim != spec.head_dim:
            raise ArgumentError("This prompt_cache was made for another model. Make one with model.make_cache().")
        # Zeros stand in for the positions that have left a sliding window, since those are never read.
        padding = [(0, 0), (self.length - positions, 0), (0, 0)]
        self.states[index].restore(mx.pad(keys, padding), mx.pad(values, padding))

    def copy_to(self, prompt_cache: list[MlxLmCache]) -> None:
        for index, (state, cache) in enumerate(zip(self.states, prompt_cache, strict=True)):
            batched = tree_map(lambda array: array[None], state.export())
            if isinstance(cache, ArraysCache):
                convolution_inputs, recurrent_state = batched
                cache[0] = convolution_inputs
                cache[1] = recurrent_state
                mx.eval(convolution_inputs, recurrent_state)
            else:
                keys, values = batched
                quantization = (state.group_size, state.bits) if isinstance(state, QuantizedReferenceKVCache) else None
                prompt_cache[index] = fill_kv_cache(cache, keys, values, self.length, quantization)
