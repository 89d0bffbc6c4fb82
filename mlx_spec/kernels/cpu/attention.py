"""Launches the tree attention in attention.h, and holds the KV cache that it writes in place."""

import copy
import math
from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.cpu.library import READS_INPUTS_ONLY, WRITES_LAST_INPUT, CpuLibrary
from mlx_spec.kernels.kv_cache import LayerKVCache, grown_capacity
from mlx_spec.kernels.layout import TreeLayout

SLOTS = 32  # The number of positions in one block of the cache, as in attention.h.
CHANNELS_AT_A_TIME = 16


def can_attend(spec: AttentionSpec) -> bool:
    """Return whether the kernel supports this layer."""
    return spec.head_dim % CHANNELS_AT_A_TIME == 0


def _capacity_for(needed: int) -> int:
    return math.ceil(grown_capacity(needed) / SLOTS) * SLOTS


class CpuKVCache:
    """A `LayerKVCache` in one float16 or float32 array, `[blocks, kv_heads, 2, SLOTS * head_dim]`.

    For each block and head, the keys come first, as `[head_dim, SLOTS]`, and then the values, as `[SLOTS, head_dim]`.
    """

    can_rewind = True

    def __init__(self, library: CpuLibrary, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> None:
        self.length = 0
        self.buffers = mx.zeros((0, kv_heads, 2, SLOTS * head_dim), dtype)
        self._capacity = 0
        self._dtype = dtype
        self._kv_heads = kv_heads
        self._head_dim = head_dim
        self._commit_kernel = library["commit"]
        self._copy_kernel = library["copy_blocks"]

    def reserve(self, pending: int) -> mx.array:
        """Make room for `pending` rows after the committed positions, and return the buffer."""
        if self.length + pending > self._capacity:
            self._capacity = _capacity_for(self.length + pending)
            self.buffers = self._copy(self._capacity)
        return self.buffers

    def _copy(self, capacity: int) -> mx.array:
        """Return a copy of the buffer with `capacity` slots. Any new ones are zero."""
        old_blocks, *block_shape = self.buffers.shape
        blocks = capacity // SLOTS
        numbers = (old_blocks, blocks, math.prod(block_shape) * self._dtype.size)
        return self._copy_kernel([self.buffers], [((blocks, *block_shape), self._dtype)], numbers, READS_INPUTS_ONLY)[0]

    def commit(self, path: Sequence[int]) -> None:
        # If the path is the first pending rows, they already lie in their final slots.
        if path and path[-1] != len(path) - 1:
            numbers = (self._dtype == mx.float16, self._kv_heads, self._head_dim, self.length, len(path), *path)
            (self.buffers,) = self._commit_kernel([self.buffers], [], numbers, WRITES_LAST_INPUT)
        self.length += len(path)

    def rewind(self, length: int) -> None:
        self.length = length

    def fork(self) -> "CpuKVCache":
        other = copy.copy(self)
        # The copy is evaluated now, before a kernel writes the original again.
        other.buffers = self._copy(self._capacity)
        mx.eval(other.buffers)
        return other

    def export(self) -> tuple[mx.array, mx.array]:
        heads = self._kv_heads
        dim = self._head_dim
        keys = self.buffers[:, :, 0].reshape(-1, heads, dim, SLOTS).transpose(1, 0, 3, 2)
        values = self.buffers[:, :, 1].reshape(-1, heads, SLOTS, dim).swapaxes(0, 1)
        # A gather makes a copy, whereas a slice could share memory with the buffer that the kernels write.
        committed = mx.arange(self.length)
        keys = keys.reshape(heads, -1, dim)[:, committed].astype(mx.float32)
        values = values.reshape(heads, -1, dim)[:, committed].astype(mx.float32)
        mx.eval(keys, values)
        return keys, values

    def restore(self, keys: mx.array, values: mx.array) -> None:
        self.length = keys.shape[1]
        self._capacity = _capacity_for(self.length)
        key_blocks = self._split_into_blocks(keys).transpose(1, 0, 3, 2).flatten(2)
        value_blocks = self._split_into_blocks(values).swapaxes(0, 1).flatten(2)
        self.buffers = mx.stack([key_blocks, value_blocks], axis=2)

    def _split_into_blocks(self, rows: mx.array) -> mx.array:
        """Pad `[kv_heads, length, head_dim]` to the capacity, and return `[kv_heads, blocks, SLOTS, head_dim]`."""
        largest = mx.finfo(self._dtype).max
        rows = mx.clip(rows.astype(mx.float32), -largest, largest).astype(self._dtype)
        padded = mx.pad(rows, [(0, 0), (0, self._capacity - self.length), (0, 0)])
        return padded.reshape(self._kv_heads, -1, SLOTS, self._head_dim)


class CpuAttention:
    """An `Attention` that handles all the sequences of a pass in one launch.

    The arrays and the numbers are listed in the order in which `AttentionJob` in attention.h reads them.
    """

    def __init__(self, library: CpuLibrary, spec: AttentionSpec, precise: bool) -> None:
        self._library = library
        self._is_half = not precise
        self._spec = spec
        self._kernel = library["attention"]

        self._constants = []
        norm_eps = 0.0
        if spec.norms is not None:
            query_norm, key_norm = spec.norms
            self._constants += [query_norm.weight, key_norm.weight]
            norm_eps = query_norm.eps
        rope_dims = 0
        rope_is_interleaved = False
        rope_scale = 1.0
        if spec.rope is not None:
            self._constants.append(spec.rope.periods)
            rope_dims = 2 * spec.rope.periods.size
            rope_is_interleaved = spec.rope.interleaved
            rope_scale = spec.rope.scale
        mx.eval(self._constants)

        self._numbers = (
            spec.kv_heads,
            spec.head_dim,
            spec.gated,
            spec.window,
            spec.anchored,
            spec.scale,
            norm_eps,
            rope_dims,
            rope_is_interleaved,
            rope_scale,
            spec.norms is not None,
        )

    def make_cache(self) -> CpuKVCache:
        dtype = mx.float16 if self._is_half else mx.float32
        return CpuKVCache(self._library, self._spec.kv_heads, self._spec.head_dim, dtype)

    def __call__(self, qkv: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        own_caches = cast("Sequence[CpuKVCache]", caches)
        return self._launch(qkv, own_caches, layouts, query_heads=self._spec.heads)[0]

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        assert isinstance(cache, CpuKVCache)
        self._launch(kv, [cache], [layout], query_heads=0)
        cache.commit(range(kv.shape[0]))

    def _launch(
        self, x: mx.array, caches: Sequence[CpuKVCache], layouts: Sequence[TreeLayout], query_heads: int
    ) -> list[mx.array]:
        """Write the keys and values in `x` to the caches. If there are query heads, the first result is the output."""
        arrays = [x, *self._constants]
        buffers = []
        numbers = [self._is_half, query_heads, *self._numbers, len(caches)]
        for cache, layout in zip(caches, layouts, strict=True):
            rows, pending = layout.mask.shape
            arrays += (layout.depths, layout.mask)
            buffers.append(cache.reserve(pending))
            numbers += (rows, cache.length, pending, layout.start)
        outputs = [((x.shape[0], query_heads * self._spec.head_dim), mx.float32)] if query_heads else []
        results = self._kernel(arrays + buffers, outputs, numbers, len(buffers))
        for cache, written in zip(caches, results[len(outputs) :], strict=True):
            cache.buffers = written
        return results
