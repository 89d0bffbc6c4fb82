"""The store that attention.h writes in place, and its launchers."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, grown_capacity
from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.layout import TreeLayout

SLOTS = 16


def can_attend(spec: AttentionSpec) -> bool:
    return spec.head_dim % SLOTS == 0


class CpuKVCache:
    can_rewind = True

    def __init__(self, library: CpuLibrary, kv_heads: int, head_dim: int) -> None:
        self.length = 0
        self._commit, self._kv_heads, self._head_dim = library["commit"], kv_heads, head_dim
        self._capacity = 0
        self.buffers = mx.zeros((0, kv_heads, 2, SLOTS * head_dim))

    def with_room(self, pending: int) -> mx.array:
        if self.length + pending > self._capacity:
            self._capacity = grown_capacity(self.length + pending)
            more = self._capacity // SLOTS - self.buffers.shape[0]
            self.buffers = mx.concatenate([self.buffers, mx.zeros((more, *self.buffers.shape[1:]))])
        return self.buffers

    def commit(self, path: Sequence[int]) -> None:
        if path and path[-1] != len(path) - 1:
            numbers = (self._kv_heads, self._head_dim, self.length, len(path), *path)
            (self.buffers,) = self._commit([self.buffers], [], numbers, 1)
        self.length += len(path)

    def rewind(self, length: int) -> None:
        self.length = length

    def fork(self) -> "CpuKVCache":
        other = copy.copy(self)
        other.buffers = self.buffers * 1  # a real copy, and made now, before a kernel writes the blocks again
        mx.eval(other.buffers)
        return other

    def export(self) -> tuple[mx.array, mx.array]:
        heads, dim, slots = self._kv_heads, self._head_dim, mx.arange(self.length)
        keys = self.buffers[:, :, 0].reshape(-1, heads, dim, SLOTS).transpose(1, 0, 3, 2)
        values = self.buffers[:, :, 1].reshape(-1, heads, SLOTS, dim).swapaxes(0, 1)
        # Gathered, not sliced: a slice could alias the blocks.
        copies = keys.reshape(heads, -1, dim)[:, slots], values.reshape(heads, -1, dim)[:, slots]
        mx.eval(copies)
        return copies

    def restore(self, keys: mx.array, values: mx.array) -> None:
        self.length = keys.shape[1]
        self._capacity = grown_capacity(self.length)
        heads, dim, padding = self._kv_heads, self._head_dim, [(0, 0), (0, self._capacity - self.length), (0, 0)]
        keys, values = (mx.pad(a.astype(mx.float32), padding).reshape(heads, -1, SLOTS, dim) for a in (keys, values))
        self.buffers = mx.stack([keys.transpose(1, 0, 3, 2).flatten(2), values.swapaxes(0, 1).flatten(2)], axis=2)


class CpuAttention:
    def __init__(self, library: CpuLibrary, spec: AttentionSpec) -> None:
        self._library, self._spec, self._launch = library, spec, library["attention"]
        rope, norms = spec.rope, spec.norms or ()
        self._constants = [norm.weight for norm in norms] + ([rope.periods] if rope else [])
        mx.eval(self._constants)
        self._numbers = (
            *(spec.kv_heads, spec.head_dim, spec.gated, spec.window, spec.anchored),
            *(spec.scale, norms[0].eps if norms else 0),
            *((2 * rope.periods.size, rope.interleaved, rope.scale) if rope else (0, 0, 1)),
            bool(norms),
        )

    def make_cache(self) -> CpuKVCache:
        return CpuKVCache(self._library, self._spec.kv_heads, self._spec.head_dim)

    def __call__(self, qkv: mx.array, stores: Sequence[CpuKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        return self._run(self._spec.heads, qkv, stores, layouts)

    def append(self, kv: mx.array, store: CpuKVCache, layout: TreeLayout) -> None:
        self._run(0, kv, [store], [layout])
        store.commit(range(kv.shape[0]))

    def _run(self, heads: int, x: mx.array, stores: Sequence[CpuKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        arrays, blocks, numbers = [x, *self._constants], [], [heads, *self._numbers, len(stores)]
        for store, layout in zip(stores, layouts, strict=True):
            rows, pending = layout.mask.shape
            arrays += (layout.depths, layout.mask)
            blocks.append(store.with_room(pending))
            numbers += (rows, store.length, pending, layout.start)
        outputs = [((x.shape[0], heads * self._spec.head_dim), mx.float32)] if heads else []
        results = self._launch(arrays + blocks, outputs, numbers, len(stores))
        for store, written in zip(stores, results[len(outputs) :], strict=True):
            store.buffers = written
        return results[0]
