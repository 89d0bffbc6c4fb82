"""Tree attention over a KV cache: its interface, and its reference implementation.

In tree attention, each row attends to the committed positions and to the pending rows that its `TreeLayout` allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.base import scaled_dot_product_attention

from mlx_spec.kernels.kv_cache import LayerKVCache, QuantizedArrays, ReferenceKVCache
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import rms_norm
from mlx_spec.kernels.matrix import Norm


class Rope(NamedTuple):
    """A rotary position embedding (RoPE).

    It rotates the first `2 * len(periods)` channels in pairs, by the angles `position / periods`, and multiplies
    those channels by `scale`.
    """

    periods: mx.array  # float32, one for each pair of channels
    scale: float = 1.0
    interleaved: bool = False  # The two channels of a pair are neighbors, not half of the rotated channels apart.

    @classmethod
    def plain(cls, dims: int, base: float) -> "Rope":
        """Return the original RoPE over `dims` channels, with no scaling for long contexts."""
        return cls(float(base) ** (mx.arange(0, dims, 2, dtype=mx.float32) / dims))

    def rotate(self, x: mx.array, offset: int | mx.array) -> mx.array:
        """Rotate `x [batch, heads, positions, dim]`. `offset` is the first position of each entry of the batch."""
        dims = 2 * self.periods.size
        if self.scale != 1.0:
            is_rotated = mx.arange(x.shape[-1]) < dims
            x = x * mx.where(is_rotated, self.scale, 1.0).astype(x.dtype)
        return mx.fast.rope(
            x, dims, traditional=self.interleaved, base=None, scale=1.0, offset=offset, freqs=self.periods
        )


@dataclass(frozen=True)
class AttentionSpec:
    """Everything about an attention layer that lies between its input projections and its output projection.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key heads, and of value heads.
        head_dim: The number of channels in each head.
        scale: The factor on the dot products of queries and keys.
        rope: The position embedding of queries and keys, if there is one.
        norms: The RMS norm of each query head and that of each key head, which come before RoPE.
        window: The sliding window, or 0 for none. A row sees a key that is less than this many positions away.
        gated: Whether each head's query is followed, in the input, by a sigmoid gate for that head's output.
        anchored: Whether the window is measured from depth 0 for every row. It then hides no pending row.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    norms: tuple[Norm, Norm] | None = None
    window: int = 0
    gated: bool = False
    anchored: bool = False


class Attention(Protocol):
    """One attention layer without its projections: the head norms, RoPE, the cache write and the weighted sum.

    Each implementation accepts only the class of cache that its own `make_cache` returns.
    """

    def make_cache(self) -> LayerKVCache:
        """Return an empty KV cache for one sequence."""

    def __call__(self, qkv: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        """Attend from the rows of each sequence, and leave their keys and values pending in its cache.

        Args:
            qkv: `[rows, queries + keys + values]`, straight from the projections. The rows of the sequences follow
                one another.
            caches: The KV cache of each sequence.
            layouts: The layout of each sequence's rows.

        Returns:
            `[rows, heads * head_dim]`, the input of the output projection.
        """

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        """Commit the keys and values `kv [rows, keys + values]` of a chain of rows that have no queries."""


class ReferenceAttention:
    """The reference implementation of `Attention`, which takes the sequences one at a time."""

    def __init__(self, spec: AttentionSpec, dtype: mx.Dtype) -> None:
        self._spec = spec
        self._dtype = dtype

    def make_cache(self) -> ReferenceKVCache:
        return ReferenceKVCache(self._spec.kv_heads, self._spec.head_dim, self._dtype)

    def __call__(self, qkv: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        outputs = []
        start = 0
        for cache, layout in zip(caches, layouts, strict=True):
            assert isinstance(cache, ReferenceKVCache)
            end = start + layout.depths.size
            outputs.append(self._attend(qkv[start:end], cache, layout))
            start = end
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        assert isinstance(cache, ReferenceKVCache)
        self._write(kv, cache, layout)
        cache.commit(range(kv.shape[0]))

    def _attend(self, qkv: mx.array, cache: ReferenceKVCache, layout: TreeLayout) -> mx.array:
        """Attend from the rows of one sequence."""
        spec = self._spec
        rows, width = qkv.shape
        queries_and_gates, kv = mx.split(qkv, [width - 2 * spec.kv_heads * spec.head_dim], axis=1)
        queries_and_gates = queries_and_gates.reshape(rows, spec.heads, -1)
        keys, values = self._write(kv, cache, layout)
        query_norm = spec.norms[0] if spec.norms else None
        queries = self._norm_and_rotate(queries_and_gates[..., : spec.head_dim], query_norm, layout)

        batched = tree_map(lambda array: array[None], (queries, keys, values))
        # mlx-lm's function calls MLX's built-in attention, unless the cache has `bits` and so is quantized.
        output = scaled_dot_product_attention(*batched, cache, spec.scale, self._mask(cache.length, layout))
        output = output[0].swapaxes(0, 1)
        if spec.gated:
            output = output * mx.sigmoid(queries_and_gates[..., spec.head_dim :])
        return output.reshape(rows, -1)

    def _write(self, kv: mx.array, cache: ReferenceKVCache, layout: TreeLayout) -> Sequence[mx.array | QuantizedArrays]:
        """Leave `kv [rows, keys + values]` pending in the cache, and return all of the cache's keys and values."""
        spec = self._spec
        rows, pending = layout.mask.shape
        keys, values = mx.split(kv.reshape(rows, -1, spec.head_dim), 2, axis=1)
        key_norm = spec.norms[1] if spec.norms else None
        keys = self._norm_and_rotate(keys, key_norm, layout)
        return cache.write(keys, values.swapaxes(0, 1), earlier=pending - rows)

    def _norm_and_rotate(self, x: mx.array, norm: Norm | None, layout: TreeLayout) -> mx.array:
        """Apply the head norm and RoPE to `x [rows, heads, dim]`, and return it as `[heads, rows, dim]`."""
        rope = self._spec.rope
        if norm is not None:
            x = rms_norm(x, norm)
        if rope is None:
            return x.swapaxes(0, 1)
        if layout.is_chain:
            return rope.rotate(x.swapaxes(0, 1)[None], layout.start)[0]
        # MLX's RoPE takes consecutive positions only, so each row becomes a batch entry with an offset of its own.
        rotated = rope.rotate(x[:, :, None], layout.start + layout.depths)
        return rotated[:, :, 0].swapaxes(0, 1)

    def _mask(self, length: int, layout: TreeLayout) -> mx.array | str | None:
        """Return the mask over `length` committed positions and the pending rows, as MLX's attention takes it."""
        window = self._spec.window
        rows, pending = layout.mask.shape
        exceeds_window = 0 < window < length + pending
        if layout.is_chain and not exceeds_window:
            return "causal" if rows > 1 else None
        mask = mx.concatenate([mx.ones((rows, length), mx.bool_), layout.mask], axis=1)
        if not exceeds_window:
            return mask
        if self._spec.anchored:
            return mask & (mx.arange(length + pending) > layout.start - window)
        # A pending row's slot is not its position. A key's position is the number of visible keys before it.
        key_positions = mx.cumsum(mask.astype(mx.int32), axis=1) - 1
        query_positions = (layout.start + layout.depths)[:, None]
        return mask & (mx.abs(key_positions - query_positions) < window)
