"""TriAttention (arXiv 2604.04921): keeps a native model's KV cache within a budget, without any attention scores.

Before RoPE, the queries of a head lie close to a fixed center. So the center, rotated to the positions that are still
to come, predicts how much those will attend to a key. What the center misses is estimated from the key's magnitude.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.protocols import TargetCache
from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.kv_cache import ATTENTION_SINKS, LayerKVCache, RowQuantization
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import rms_norm
from mlx_spec.targets.native.cache import NativeCache
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.layers import SelfAttention

# A key's score is its mean over queries that lie 1, 2, 4 ... positions ahead.
DISTANCES = [2**power for power in range(17)]
RECENT_SHARE = 0.25  # of the budget, for the latest keys, whatever their scores are


class QueryStatistics(NamedTuple):
    """The queries of one layer, after their norm and before RoPE.

    Attributes:
        centers: `[heads, head_dim]`, their mean.
        spreads: `[heads, bands]`, by how much their mean magnitude exceeds the center's, in each frequency band.
    """

    centers: mx.array
    spreads: mx.array


def band_magnitudes(x: mx.array, spec: AttentionSpec) -> mx.array:
    """Return the magnitude of each pair of channels that RoPE rotates together, and then that of each other channel."""
    if spec.rope is None:
        return mx.abs(x)
    pairs = spec.rope.periods.size
    squares = mx.square(x[..., : 2 * pairs])
    if spec.rope.interleaved:
        sums = squares[..., ::2] + squares[..., 1::2]
    else:
        sums = squares[..., :pairs] + squares[..., pairs:]
    return mx.concatenate([mx.sqrt(sums), mx.abs(x[..., 2 * pairs :])], axis=-1)


def score_keys(keys: mx.array, statistics: QueryStatistics, spec: AttentionSpec, position: int) -> mx.array:
    """Return the importance `[kv_heads, slots]` of cached `keys [kv_heads, slots, head_dim]` from `position` on.

    The keys have been rotated already. A score is linear in the query, so one mean query stands for all distances.
    """
    query = statistics.centers
    if spec.rope is not None:
        copies = mx.broadcast_to(query[None, :, None], (len(DISTANCES), spec.heads, 1, spec.head_dim))
        query = spec.rope.rotate(copies, position + mx.array(DISTANCES)).mean(axis=(0, 2))
    by_kv_head = (spec.kv_heads, spec.heads // spec.kv_heads, -1)
    scores = query.reshape(by_kv_head) @ keys.swapaxes(1, 2)
    scores += statistics.spreads.reshape(by_kv_head) @ band_magnitudes(keys, spec).swapaxes(1, 2)
    # The query heads of one KV head have scores of different scales. A key counts as much as it does for any of them.
    return mx.fast.layer_norm(scores, None, None, eps=1e-12).max(axis=1)


@dataclass(frozen=True)
class TriAttentionBudget:
    """A `KVBudget` in which each KV head of each layer keeps its own keys.

    Attributes:
        size: The number of keys that a head keeps.
        calibration: A digest of the statistics.
        statistics: Those of each layer that has full attention, by its index.
    """

    size: int
    calibration: str
    statistics: Mapping[int, QueryStatistics] = field(compare=False, repr=False)

    def evict(self, cache: TargetCache) -> None:
        assert isinstance(cache, NativeCache)
        for index, statistics in self.statistics.items():
            state = cache.states[index]
            assert isinstance(state, LayerKVCache)
            if state.length > self.size:
                state.keep(self._best_slots(state, statistics, cache.attention_layer(index).spec))
                cache.backend.submit(state.buffers)

    def _best_slots(self, state: LayerKVCache, statistics: QueryStatistics, spec: AttentionSpec) -> mx.array:
        keys, _ = state.export()
        if state.quantization is not None:
            keys = mx.dequantize(*keys, **state.quantization._asdict())
        first_recent = state.length - int(RECENT_SHARE * self.size)
        candidates = keys[:, ATTENTION_SINKS:first_recent].astype(mx.float32)
        scores = score_keys(candidates, statistics, spec, state.offset)
        scores = mx.pad(scores, [(0, 0), (ATTENTION_SINKS, state.length - first_recent)], constant_values=mx.inf)
        return mx.sort(mx.argsort(scores, axis=1)[:, -self.size :].astype(mx.int32), axis=1)


def full_attention_layers(target: NativeTarget) -> dict[int, SelfAttention]:
    """Return the layers whose caches grow with the sequence, by index."""
    layers = {}
    for index, layer in enumerate(target.layers):
        if isinstance(layer.mixer, SelfAttention) and not layer.mixer.spec.window:
            layers[index] = layer.mixer
    return layers


class QueryRecorder:
    """An `Attention` that passes its calls on to another, and sums up the queries in them."""

    def __init__(self, attention: Attention, spec: AttentionSpec) -> None:
        self._attention = attention
        self._spec = spec
        self._rows = 0
        self._sum = mx.array(0.0)
        self._magnitude_sum = mx.array(0.0)

    def make_cache(self, quantization: RowQuantization | None = None) -> LayerKVCache:
        return self._attention.make_cache(quantization)

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        self._attention.append(kv, cache, layout)

    def __call__(self, qkv: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        spec = self._spec
        queries_and_gates = qkv[:, : -2 * spec.kv_heads * spec.head_dim].astype(mx.float32)
        queries = mx.unflatten(queries_and_gates, 1, (spec.heads, -1))[..., : spec.head_dim]
        if spec.norms is not None:
            queries = rms_norm(queries, spec.norms[0])
        self._rows += qkv.shape[0]
        self._sum = self._sum + queries.sum(axis=0)
        self._magnitude_sum = self._magnitude_sum + band_magnitudes(queries, spec).sum(axis=0)
        # The sums are evaluated with the pass, or else they would keep the projections of all passes alive.
        return mx.depends(self._attention(qkv, caches, layouts), [self._sum, self._magnitude_sum])

    def statistics(self) -> QueryStatistics:
        centers = self._sum / self._rows
        return QueryStatistics(centers, self._magnitude_sum / self._rows - band_magnitudes(centers, self._spec))


def recording_queries(target: NativeTarget) -> tuple[NativeTarget, dict[int, QueryRecorder]]:
    """Return a target with the same weights that records its queries, and the recorder of each layer."""
    layers = list(target.layers)
    recorders = {}
    for index, mixer in full_attention_layers(target).items():
        recorders[index] = QueryRecorder(mixer.attention, mixer.spec)
        layers[index] = replace(layers[index], mixer=replace(mixer, attention=recorders[index]))
    return replace(target, layers=layers), recorders
