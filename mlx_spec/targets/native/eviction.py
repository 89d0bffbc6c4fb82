"""TriAttention (arXiv 2604.04921): keeps a native model's KV cache within a budget, without any attention scores.

Before RoPE, the queries of a head lie close to a fixed center. So the center, rotated to the positions that are still
to come, predicts how much those will attend to a key. What the center misses is estimated from the key's magnitude.

That second term differs from the paper's, and a key's value and the keys just before it count too. With the paper's
score, SmolLM2 had the loss of a sliding window, and recalled almost nothing. The constants were chosen on other texts
than those of bench/kv_quality.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.cache import TargetCache
from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.kv_cache import ATTENTION_SINKS, LayerKVCache, RowQuantization
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import rms_norm
from mlx_spec.targets.native.cache import NativeCache
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.layers import SelfAttention

# A key's score is its mean over queries that lie 1, 2, 4 ... positions ahead.
DISTANCES = [2**power for power in range(17)]
RECENT_SHARE = 0.19  # of the budget, for the latest keys, whatever their scores are
MAGNITUDE_WEIGHT = 3
VALUE_WEIGHT = 0.7
NEIGHBOR_WEIGHT = 0.5
# Only the bands that take more positions than this to turn by a radian can match a distant key by its content.
SLOW_PERIOD = 200
EPS = 1e-12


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


def center_scores(keys: mx.array, centers: mx.array, spec: AttentionSpec, position: int) -> mx.array:
    """Return the mean product `[kv_heads, query heads of each, slots]` of cached keys with the centers to come.

    The keys have been rotated already. A product is linear in the query, so one mean query stands for all distances.
    """
    if spec.rope is not None:
        copies = mx.broadcast_to(centers[None, :, None], (len(DISTANCES), spec.heads, 1, spec.head_dim))
        # On CUDA, MLX's RoPE would write all copies of a broadcast array to the same memory.
        centers = spec.rope.rotate(mx.contiguous(copies), position + mx.array(DISTANCES)).mean(axis=(0, 2))
    return mx.unflatten(centers, 0, (spec.kv_heads, -1)) @ keys.swapaxes(1, 2)


def magnitude_scores(keys: mx.array, spreads: mx.array, spec: AttentionSpec) -> mx.array:
    """Return how much the queries' spread can add to `center_scores`.

    What all keys have in common does not change a softmax, so only their differences from the mean key count.
    """
    if spec.rope is not None:
        is_slow = spec.rope.periods > SLOW_PERIOD
        spreads = spreads * mx.pad(is_slow, (0, spreads.shape[1] - is_slow.size), constant_values=True)
    magnitudes = band_magnitudes(keys - keys.mean(axis=1, keepdims=True), spec)
    return mx.unflatten(spreads, 0, (spec.kv_heads, -1)) @ magnitudes.swapaxes(1, 2)


def importance(
    keys: mx.array, values: mx.array, statistics: QueryStatistics, spec: AttentionSpec, position: int
) -> mx.array:
    """Return a score `[kv_heads, slots]` for cached rows `[kv_heads, slots, head_dim]`, as of `position`."""
    scores = center_scores(keys, statistics.centers, spec, position)
    scores += MAGNITUDE_WEIGHT * magnitude_scores(keys, statistics.spreads, spec)
    value_distances = mx.log(mx.square(values - values.mean(axis=1, keepdims=True)).sum(axis=-1) + EPS)
    # The query heads of one KV head have scores of different scales. A key counts as much as it does for any of them.
    scores = _standardized(scores).max(axis=1) + VALUE_WEIGHT * _standardized(value_distances)
    # To copy a name or a number, a model needs the tokens after the first too. So a key gains from the two before it.
    earlier = mx.pad(scores, [(0, 0), (2, 0)], mode="edge")
    return scores + NEIGHBOR_WEIGHT * mx.maximum(earlier[:, :-2], earlier[:, 1:-1])


def _standardized(x: mx.array) -> mx.array:
    return mx.fast.layer_norm(x, None, None, eps=EPS)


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

    def evict(self, cache: TargetCache, position: int) -> None:
        assert isinstance(cache, NativeCache)
        for index, statistics in self.statistics.items():
            state = cache.states[index]
            assert isinstance(state, LayerKVCache)
            if state.length > self.size:
                state.keep(self._best_slots(state, statistics, cache.attention_layer(index).spec, position))
                cache.backend.submit(state.buffers)

    def _best_slots(
        self, state: LayerKVCache, statistics: QueryStatistics, spec: AttentionSpec, position: int
    ) -> mx.array:
        rows = list(state.export())
        if state.quantization is not None:
            rows = [mx.dequantize(*parts, **state.quantization._asdict()) for parts in rows]
        first_recent = state.length - int(RECENT_SHARE * self.size)
        keys, values = (part[:, ATTENTION_SINKS:first_recent].astype(mx.float32) for part in rows)
        scores = importance(keys, values, statistics, spec, position)
        scores = mx.pad(scores, [(0, 0), (ATTENTION_SINKS, state.length - first_recent)], constant_values=mx.inf)
        return mx.sort(mx.argsort(scores, axis=1)[:, -self.size :].astype(mx.int32), axis=1)


def full_attention_layers(target: NativeTarget) -> dict[int, SelfAttention]:
    """Return the layers whose caches grow with the sequence, by index."""
    layers = {}
    for index, layer in enumerate(target.cached_layers):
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
