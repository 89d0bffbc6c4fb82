"""Tree attention over a store of keys and values, and its plain-MLX twin."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.base import scaled_dot_product_attention

from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import rms_norm
from mlx_spec.kernels.matrix import Norm


class Rope(NamedTuple):
    """Rotates the first `2 * len(periods)` channels by `position / periods`, and multiplies them by `scale`."""

    periods: mx.array  # float32
    scale: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not a half apart

    @classmethod
    def plain(cls, dims: int, base: float) -> "Rope":
        return cls(float(base) ** (mx.arange(0, dims, 2, dtype=mx.float32) / dims))

    def rotate(self, x: mx.array, offset: int | mx.array) -> mx.array:
        """`x` is `[batch, heads, positions, dim]`, and `offset` each batch entry's first position."""
        dims = 2 * self.periods.size
        if self.scale != 1.0:
            x = x * mx.where(mx.arange(x.shape[-1]) < dims, self.scale, 1.0).astype(x.dtype)
        return mx.fast.rope(
            x, dims, traditional=self.interleaved, base=None, scale=1.0, offset=offset, freqs=self.periods
        )


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    norms: tuple[Norm, Norm] | None = None  # of each query head and each key head
    window: int = 0  # if not 0, a key is seen from less than this many positions away
    gated: bool = False  # each head's query is followed by a sigmoid gate for its output
    anchored: bool = False  # the window is measured from depth 0 for every row, and hides no pending row


class LayerKVCache(Protocol):
    """One sequence's keys and values in one layer. Kernels write it in place, so it is never shared."""

    length: int  # committed positions
    buffers: Any  # opaque; evaluating them runs the writes that are still queued

    def commit(self, path: Sequence[int]) -> None:
        """Keep the pending rows `path`, which ascend, and forget the others."""

    @property
    def can_rewind(self) -> bool: ...

    def rewind(self, length: int) -> None: ...

    def fork(self) -> "LayerKVCache":
        """A store with a copy of what has been committed."""

    def export(self) -> tuple[mx.array, mx.array]:
        """A copy of the committed keys and values, each `[kv_heads, length, head_dim]`."""

    def restore(self, keys: mx.array, values: mx.array) -> None:
        """Fill an empty store with a copy of what `export` gave."""


class Attention(Protocol):
    def make_cache(self) -> LayerKVCache: ...

    def __call__(self, qkv: mx.array, stores: Sequence[Any], layouts: Sequence[TreeLayout]) -> mx.array:
        """Attend from the rows of each sequence in turn, and leave them pending in its store.

        `qkv` is `[rows, queries + keys + values]`, straight from the projections.
        """

    def append(self, kv: mx.array, store: Any, layout: TreeLayout) -> None:
        """Commit a chain of keys and values, `[rows, keys + values]`, that ask nothing themselves."""


def grown_capacity(needed: int) -> int:
    """Slots for a store that has run out: enough spare that copying costs a constant per token."""
    return -(-(needed + max(48, needed // 4)) // 16) * 16


class ReferenceKVCache:
    can_rewind = True

    def __init__(self, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> None:
        self.length = 0
        self.buffers = [mx.zeros((kv_heads, 0, head_dim), dtype) for _ in range(2)]
        # A commit gathers from these. Gathering from a buffer while writing to it would copy the whole buffer.
        self._pending: list[mx.array] = []
        self._in_buffers = False

    def pending_with(self, rows: list[mx.array], earlier: int) -> list[mx.array]:
        """The first `earlier` pending keys and values, and then `rows`."""
        if not earlier:
            return rows
        return [mx.concatenate([a[:, :earlier], b], axis=1) for a, b in zip(self._pending, rows, strict=True)]

    def hold(self, pending: list[mx.array]) -> None:
        """Keep these pending keys and values, apart from the buffers."""
        self._pending, self._in_buffers = pending, False

    def write(self, keys: mx.array, values: mx.array, earlier: int) -> list[Any]:
        """Add pending rows after the first `earlier`, in the buffers too. Returns the buffers up to them."""
        self._pending, self._in_buffers = self.pending_with([keys, values], earlier), True
        end = self._put(self._pending, self.length)
        return [buffer[:, :end] for buffer in self.buffers]

    def commit(self, path: Sequence[int]) -> None:
        if path and not (self._in_buffers and path[-1] == len(path) - 1):
            nodes = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(list(path))
            self._put([rows[:, nodes] for rows in self._pending], self.length)
        self.length += len(path)
        self._pending = []

    def rewind(self, length: int) -> None:
        self.length = length

    def fork(self) -> "ReferenceKVCache":
        other = copy.copy(self)
        other.buffers, other._pending = list(self.export()), []
        return other

    def export(self) -> tuple[mx.array, mx.array]:
        keys, values = (buffer[:, : self.length] for buffer in self.buffers)
        return keys, values

    def restore(self, keys: mx.array, values: mx.array) -> None:
        self.length = self._put([keys, values], 0)

    def _put(self, rows: list[mx.array], first: int) -> int:
        end = first + rows[0].shape[1]
        for i, new in enumerate(rows):
            heads, capacity, dim = self.buffers[i].shape
            if capacity < end:
                room = mx.zeros((heads, grown_capacity(end) - capacity, dim), self.buffers[i].dtype)
                self.buffers[i] = mx.concatenate([self.buffers[i], room], axis=1) if capacity else room
            self.buffers[i][:, first:end] = new
        return end


class ReferenceAttention:
    """The twin of the attention kernels."""

    def __init__(self, spec: AttentionSpec, dtype: mx.Dtype) -> None:
        self._spec, self._dtype = spec, dtype

    def make_cache(self) -> ReferenceKVCache:
        return ReferenceKVCache(self._spec.kv_heads, self._spec.head_dim, self._dtype)

    def __call__(self, qkv: mx.array, stores: Sequence[ReferenceKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        outputs, first = [], 0
        for store, layout in zip(stores, layouts, strict=True):
            outputs.append(self._attend(qkv[first : first + layout.depths.size], store, layout))
            first += layout.depths.size
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def append(self, kv: mx.array, store: ReferenceKVCache, layout: TreeLayout) -> None:
        self._write(kv, store, layout)
        store.commit(range(kv.shape[0]))

    def _attend(self, qkv: mx.array, store: ReferenceKVCache, layout: TreeLayout) -> mx.array:
        spec, rows = self._spec, qkv.shape[0]
        queries, kv = mx.split(qkv, [qkv.shape[1] - 2 * spec.kv_heads * spec.head_dim], axis=1)
        queries = queries.reshape(rows, spec.heads, -1)
        keys, values = self._write(kv, store, layout)
        placed = self._place(queries[..., : spec.head_dim], spec.norms[0] if spec.norms else None, layout)
        batched = tree_map(lambda array: array[None], (placed, keys, values))
        # mlx-lm's function is MLX's own, unless the store has `bits`.
        mixed = scaled_dot_product_attention(*batched, store, spec.scale, self._mask(store.length, layout))
        mixed = mixed[0].swapaxes(0, 1)
        if spec.gated:
            mixed = mixed * mx.sigmoid(queries[..., spec.head_dim :])
        return mixed.reshape(rows, -1)

    def _write(self, kv: mx.array, store: ReferenceKVCache, layout: TreeLayout) -> list[mx.array]:
        spec, (rows, pending) = self._spec, layout.mask.shape
        keys, values = mx.split(kv.reshape(rows, -1, spec.head_dim), 2, axis=1)
        keys = self._place(keys, spec.norms[1] if spec.norms else None, layout)
        return store.write(keys, values.swapaxes(0, 1), pending - rows)

    def _place(self, x: mx.array, norm: Norm | None, layout: TreeLayout) -> mx.array:
        """`[rows, heads, dim]`, normed and rotated, as `[heads, rows, dim]`."""
        rope = self._spec.rope
        if norm is not None:
            x = rms_norm(x, norm)
        if rope is None:
            return x.swapaxes(0, 1)
        if layout.is_chain:
            return rope.rotate(x.swapaxes(0, 1)[None], layout.start)[0]
        return rope.rotate(x[:, :, None], layout.start + layout.depths)[:, :, 0].swapaxes(0, 1)

    def _mask(self, length: int, layout: TreeLayout) -> mx.array | str | None:
        window, (rows, pending) = self._spec.window, layout.mask.shape
        windowed = 0 < window < length + pending
        if layout.is_chain and not windowed:
            return "causal" if rows > 1 else None
        mask = mx.concatenate([mx.ones((rows, length), mx.bool_), layout.mask], axis=1)
        if not windowed:
            return mask
        if self._spec.anchored:
            return mask & (mx.arange(length + pending) > layout.start - window)
        positions = mx.cumsum(mask.astype(mx.int32), axis=1) - 1
        return mask & (mx.abs(positions - (layout.start + layout.depths)[:, None]) < window)
