"""Tree attention over a KV cache: its interface, and its reference implementation.

In tree attention, each row attends to the committed positions and to the pending rows that its `TreeLayout` allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask, scaled_dot_product_attention

from mlx_spec.kernels.compilation import compiled
from mlx_spec.kernels.kv_cache import LayerKVCache, RowQuantization, SlidingWindow
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.linear import rms_norm
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.reference_cache import QuantizedReferenceKVCache, ReferenceKVCache

ReferenceCache = ReferenceKVCache | QuantizedReferenceKVCache

# On Metal, MLX has a fused attention for wider heads than this only if the rows are few, or are a long prefill.
MAX_FUSED_HEAD_DIM = 128
MAX_FUSED_ROWS = 8
MAX_FUSED_QUERIES = 32  # for each KV head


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

    def rotate_pairs(self, x: mx.array, positions: mx.array) -> mx.array:
        """Rotate `x [..., dim]` by `positions [..., 1 or pairs]`. The channels of a pair must not be neighbors."""
        pairs = self.periods.size
        first, second, rest = mx.split(x, [pairs, 2 * pairs], axis=-1)
        return mx.concatenate([*_turn(first, second, positions, self.periods, self.scale), rest], axis=-1)


@compiled(shapeless=True)
def _turn(first: mx.array, second: mx.array, positions: mx.array, periods: mx.array, scale: float) -> list[mx.array]:
    angles = positions * (1 / periods)
    cos = mx.cos(angles) * scale
    sin = mx.sin(angles) * scale
    return [(first * cos - second * sin).astype(first.dtype), (first * sin + second * cos).astype(first.dtype)]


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
            Attention reads the window from the cache, which starts with this one.
        gated: Whether each head's query is followed, in the input, by a sigmoid gate for that head's output.
        anchored: Whether the window is measured from depth 0 for every row. It then hides no pending row.
        fits_float16: False if the keys or the values may be too large for float16, or are too small for it.
        normed_values: Whether each value head takes an RMS norm, with the epsilon of `norms` and without a weight.
        sink_logits: `[heads]` float32. Each head's softmax then has this further score, which belongs to no value.
        shares_cache: Whether the layer has only queries. It is given the caches of an earlier layer that has the same
            shape, once that layer has run the same rows. Or else its layouts are those of `TreeLayout.at_newest`.
        sparse: Whether a layout may select the keys of each row. Such a layer has no window.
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
    fits_float16: bool = True
    normed_values: bool = False
    sink_logits: mx.array | None = None
    shares_cache: bool = False
    sparse: bool = False


class Attention(Protocol):
    """One attention layer without its projections: the head norms, RoPE, the cache write and the weighted sum.

    Each implementation accepts only the classes of cache that its own `make_cache` returns.
    """

    def make_cache(self, quantization: RowQuantization | None = None) -> LayerKVCache:
        """Return an empty KV cache for one sequence. A `quantization` needs heads that are made of whole groups."""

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


def pending_rows(layout: TreeLayout) -> int:
    """Return how many rows are pending after this pass. A tree's mask is not touched, since a long chain's is large."""
    return len(layout.parents) or layout.mask.shape[1]


def row_positions(layout: TreeLayout) -> mx.array:
    """Return each row's position, `[rows]`. For a chain, return only the first, as a scalar."""
    arrays = layout.attention_inputs
    if "positions" not in arrays:
        arrays["positions"] = mx.array(layout.start) if layout.is_chain else layout.start + layout.depths
    return arrays["positions"]


def attention_mask(
    layout: TreeLayout, length: int, window: SlidingWindow, anchored: bool, copies: int
) -> mx.array | str | None:
    """Return the mask in the form that MLX's attention takes: None, "causal" or a boolean `[copies * rows, keys]`.

    The keys are the `length` committed slots, from the window's `first_slot` on, and then the pending rows.
    `AttentionSpec` explains `anchored`. The mask is repeated `copies` times, for the queries of as many heads that have
    been stacked.
    """
    if not pending_rows(layout):
        return None
    committed = length - window.first_slot(length)
    if layout.selected is not None:
        return mx.tile(_selected_keys(layout, layout.selected), (copies, 1))
    if anchored or committed + pending_rows(layout) <= window.size + window.sinks:
        window = SlidingWindow()  # It hides none of these keys.
    if layout.is_chain and not window.size and copies == 1:
        return "causal" if layout.height else None

    arrays = layout.attention_inputs
    key = (committed, window, copies)
    if key not in arrays:
        mask = _dense_mask(layout, committed, window)
        arrays[key] = mask if copies == 1 else mx.tile(mask, (copies, 1))
    return arrays[key]


def _dense_mask(layout: TreeLayout, committed: int, window: SlidingWindow) -> mx.array:
    rows = layout.depths.size
    if layout.is_chain:
        mask = create_causal_mask(rows, committed)
    else:
        mask = mx.concatenate([mx.ones((rows, committed), mx.bool_), layout.mask], axis=1)
    if not window.size:
        return mask
    # This is the slot in which plain decoding would have each key. It follows from the visible keys before that key.
    key_slots = mx.arange(committed + rows) if layout.is_chain else mx.cumsum(mask.astype(mx.int32), axis=1) - 1
    distances = (committed + layout.depths)[:, None] - key_slots
    is_near = (distances if layout.sees_ahead else mx.abs(distances)) < window.size
    return mask & (is_near | (key_slots < window.sinks) if window.sinks else is_near)


def _selected_keys(layout: TreeLayout, selected: mx.array) -> mx.array:
    """Return `[rows, keys]`, which is true for the keys that a row sees and whose positions it has selected."""
    rows, pending = layout.mask.shape
    committed = layout.first_index
    end = committed + pending
    nothing = mx.zeros((rows, end + 1), mx.bool_)  # The last column takes the padding.
    by_position = mx.put_along_axis(nothing, mx.minimum(selected, end), mx.array(True), axis=1)
    pending_positions = committed + mx.cumsum(layout.mask.astype(mx.int32), axis=1, inclusive=False)
    selected_pending = layout.mask & mx.take_along_axis(by_position, pending_positions, axis=1)
    return mx.concatenate([by_position[:, :committed], selected_pending], axis=1)


def index_scores(queries: mx.array, keys: mx.array) -> mx.array:
    """The reference implementation of `Backend.index_scores`."""
    products = queries.flatten(0, 1).astype(mx.float32) @ keys.astype(mx.float32).T
    return mx.maximum(mx.unflatten(products, 0, queries.shape[:2]), 0).sum(axis=1)


def _norm_and_rotate(x: mx.array, norm: Norm | None, rope: Rope | None, positions: mx.array) -> mx.array:
    """Apply the head norm and RoPE to `x [rows, heads, dim]`, and return it as `[1, heads, rows, dim]`.

    `positions` has each row's position, or is a scalar: the first of consecutive positions.
    """
    is_consecutive = positions.ndim == 0
    # MLX's RoPE takes consecutive positions only, so otherwise each row becomes a batch entry with its own offset.
    # The norm comes after this change of axes. It has to copy its input anyway, and RoPE can then work in place.
    x = x.swapaxes(0, 1)[None] if is_consecutive else x[:, :, None]
    if norm is not None:
        x = rms_norm(x, norm)
    if rope is not None:
        x = rope.rotate(x, positions)
    return x if is_consecutive else x.swapaxes(0, 2)


def _prepare_keys_and_values(
    kv: mx.array, positions: mx.array, head_dim: int, norm: Norm | None, rope: Rope | None
) -> tuple[mx.array, mx.array]:
    """Turn `kv [rows, keys + values]` into keys and values as a cache holds them, `[1, kv_heads, rows, head_dim]`."""
    keys, values = mx.split(mx.unflatten(kv, 1, (-1, head_dim)), 2, axis=1)
    return _norm_and_rotate(keys, norm, rope, positions), values.swapaxes(0, 1)[None]


def _prepare_heads(
    qkv: mx.array,
    positions: mx.array,
    heads: int,
    kv_heads: int,
    head_dim: int,
    norms: tuple[Norm, Norm] | None,
    rope: Rope | None,
    normed_values: bool,
) -> tuple[mx.array, mx.array, mx.array]:
    """Turn the projections into queries, keys and values, each `[1, its heads, rows, head_dim]`."""
    query_norm, key_norm = norms or (None, None)
    queries_and_gates, kv = mx.split(qkv, [qkv.shape[1] - 2 * kv_heads * head_dim], axis=1)
    queries = mx.unflatten(queries_and_gates, 1, (heads, -1))[..., :head_dim]
    keys, values = _prepare_keys_and_values(kv, positions, head_dim, key_norm, rope)
    if normed_values and key_norm is not None:
        values = mx.fast.rms_norm(values, None, key_norm.eps)
    return _norm_and_rotate(queries, query_norm, rope, positions), keys, values


def rotate_grid(qkv: mx.array, spec: AttentionSpec, layout: TreeLayout) -> tuple[mx.array, AttentionSpec]:
    """Apply the head norms and M-RoPE to an image's rows. Return them with the spec of the attention that is left."""
    assert spec.rope is not None and spec.norms is not None
    positions = layout.grid_positions(spec.rope.periods.size)[:, None]
    kv_size = spec.kv_heads * spec.head_dim
    queries_and_gates, keys, values = mx.split(qkv, [qkv.shape[1] - 2 * kv_size, qkv.shape[1] - kv_size], axis=1)
    queries_and_gates = mx.unflatten(queries_and_gates, 1, (spec.heads, -1))
    queries = spec.rope.rotate_pairs(rms_norm(queries_and_gates[..., : spec.head_dim], spec.norms[0]), positions)
    queries_and_gates = mx.concatenate([queries, queries_and_gates[..., spec.head_dim :]], axis=-1)
    keys = spec.rope.rotate_pairs(rms_norm(mx.unflatten(keys, 1, (spec.kv_heads, -1)), spec.norms[1]), positions)
    rotated = mx.concatenate([queries_and_gates.flatten(1), keys.flatten(1), values], axis=1)
    return rotated, replace(spec, rope=None, norms=None)


def _gated_rows(output: mx.array, qkv: mx.array) -> mx.array:
    """Multiply `output [1, heads, rows, head_dim]` by the gates in `qkv`. Return `[rows, heads * head_dim]`."""
    _, heads, rows, head_dim = output.shape
    gates = mx.unflatten(qkv[:, : 2 * heads * head_dim], 1, (heads, -1))[..., head_dim:]
    return _apply_gate(output.squeeze(0).swapaxes(0, 1), gates).reshape(rows, -1)


@compiled(shapeless=True)
def _apply_gate(x: mx.array, gates: mx.array) -> mx.array:
    return x * mx.sigmoid(gates)


# Each number of rows is traced anew, so these are not for the chunks of a prefill, which can have any length.
_compiled_prepare_keys_and_values = compiled()(_prepare_keys_and_values)
_compiled_prepare_heads = compiled()(_prepare_heads)


class ReferenceAttention:
    """The reference implementation of `Attention`, which takes the sequences one at a time."""

    def __init__(self, spec: AttentionSpec, dtype: mx.Dtype) -> None:
        self._spec = spec
        self._dtype = dtype
        self._sink_logits = None if spec.sink_logits is None else spec.sink_logits.astype(dtype)
        mx.eval(self._sink_logits)

    def make_cache(self, quantization: RowQuantization | None = None) -> ReferenceCache:
        spec = self._spec
        window = SlidingWindow(spec.window)
        if quantization is None:
            return ReferenceKVCache(spec.kv_heads, spec.head_dim, self._dtype, window)
        return QuantizedReferenceKVCache(spec.kv_heads, spec.head_dim, self._dtype, window, quantization)

    def __call__(self, qkv: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        if layouts[0].is_image:  # No Metal kernel knows an image's positions or its mask.
            qkv, spec = rotate_grid(qkv, self._spec, layouts[0]) if layouts[0].is_grid else (qkv, self._spec)
            return ReferenceAttention(spec, self._dtype)._attend(qkv, caches[0], layouts[0])
        if len(caches) == 1:
            return self._attend(qkv, caches[0], layouts[0])
        outputs = []
        start = 0
        for cache, layout in zip(caches, layouts, strict=True):
            end = start + layout.depths.size
            outputs.append(self._attend(qkv[start:end], cache, layout))
            start = end
        return mx.concatenate(outputs)

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        assert isinstance(cache, ReferenceCache)
        spec = self._spec
        rows = kv.shape[0]
        prepare = _compiled_prepare_keys_and_values if rows <= MAX_NODES else _prepare_keys_and_values
        key_norm = spec.norms[1] if spec.norms else None
        keys, values = prepare(kv, row_positions(layout), spec.head_dim, key_norm, spec.rope)
        cache.write(keys, values, earlier=0)
        cache.commit(range(rows))

    def _attend(self, qkv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> mx.array:
        """Attend from the rows of one sequence."""
        assert isinstance(cache, ReferenceCache)
        spec = self._spec
        rows = qkv.shape[0]
        positions = row_positions(layout)
        if spec.shares_cache:
            query_norm = spec.norms[0] if spec.norms else None
            queries = _norm_and_rotate(mx.unflatten(qkv, 1, (spec.heads, -1)), query_norm, spec.rope, positions)
            cache.write_pending()
        else:
            prepare = _compiled_prepare_heads if rows <= MAX_NODES else _prepare_heads
            sizes = (spec.heads, spec.kv_heads, spec.head_dim)
            queries, keys, values = prepare(qkv, positions, *sizes, spec.norms, spec.rope, spec.normed_values)
            cache.write(keys, values, earlier=pending_rows(layout) - rows)
        return self._attend_to_buffer(queries, qkv, cache, layout)

    def _attend_to_buffer(
        self, queries: mx.array, qkv: mx.array, cache: ReferenceCache, layout: TreeLayout
    ) -> mx.array:
        """Run MLX's attention from `queries [1, heads, rows, head_dim]`, whose own keys are in the cache's buffer."""
        spec = self._spec
        rows = qkv.shape[0]
        keys, values = cache.read(cache.window.first_slot(cache.length if pending_rows(layout) else cache.length - 1))
        quantized_cache = None  # Given a cache that has `bits`, mlx-lm's function reads quantized keys and values.
        if cache.quantization is not None and rows <= MAX_NODES and self._sink_logits is None:
            quantized_cache = cache
        elif cache.quantization is not None:  # Only MLX's built-in attention has sinks, and it is faster in a prefill.
            keys = mx.dequantize(*keys, **cache.quantization._asdict())
            values = mx.dequantize(*values, **cache.quantization._asdict())
        stacked_heads = self._heads_to_stack(rows)
        mask = attention_mask(layout, cache.length, cache.window, spec.anchored, copies=stacked_heads)
        if stacked_heads == 1:
            sinks = self._sink_logits
            output = scaled_dot_product_attention(queries, keys, values, quantized_cache, spec.scale, mask, sinks)
        else:
            stacked = queries.reshape(1, spec.kv_heads, stacked_heads * rows, spec.head_dim)
            output = scaled_dot_product_attention(stacked, keys, values, quantized_cache, spec.scale, mask)
            output = output.reshape(queries.shape)
        if spec.gated:
            return _gated_rows(output, qkv)
        return output.swapaxes(1, 2).reshape(rows, -1)

    def _heads_to_stack(self, rows: int) -> int:
        """Return the number of query heads whose rows should be given to MLX's attention as those of one head.

        Where that attention is not fused, it runs two matmuls for each query head. A tree fills only a part of their
        tiles, and each reads all the keys or values. So the heads that have the same KV head are stacked.
        """
        spec = self._spec
        if spec.head_dim <= MAX_FUSED_HEAD_DIM or rows > MAX_NODES or spec.sink_logits is not None:
            return 1
        heads_per_kv_head = spec.heads // spec.kv_heads
        is_fused = rows <= MAX_FUSED_ROWS and rows * heads_per_kv_head <= MAX_FUSED_QUERIES
        return 1 if is_fused else heads_per_kv_head
