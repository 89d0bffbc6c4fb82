"""The KV cache of one attention layer: its interface, and its reference implementation."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import mlx.core as mx

# Quantized keys or values are three arrays: codes, scales and biases, each `[kv_heads, positions, ...]`.
QuantizedArrays = tuple[mx.array, mx.array, mx.array]

MIN_SPARE_SLOTS = 48
CAPACITY_MULTIPLE = 16


class LayerKVCache(Protocol):
    """One sequence's keys and values in one layer.

    A pass leaves its rows *pending*, after the committed positions. `commit` then keeps the accepted ones.
    Kernels write a cache in place, so two sequences must never share one: use `fork`.
    """

    length: int  # The number of committed positions.

    @property
    def buffers(self) -> mx.array | list[mx.array]:
        """The storage, in a layout that only the backend knows. Evaluating it runs the writes that are still queued."""

    @property
    def can_rewind(self) -> bool:
        """Whether `rewind` can return to any earlier length, with no cache checkpoint."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep the pending rows whose indices are in `path`, which must ascend, and discard the others."""

    def rewind(self, length: int) -> None:
        """Discard all but the first `length` committed positions."""

    def fork(self) -> "LayerKVCache":
        """Return an independent cache with a copy of the committed positions."""

    def export(self) -> tuple[mx.array, mx.array]:
        """Return a copy of the committed keys and values, each `[kv_heads, length, head_dim]`."""

    def restore(self, keys: mx.array, values: mx.array) -> None:
        """Fill an empty cache with a copy of what `export` returned."""


def grown_capacity(needed: int) -> int:
    """Return how many slots to give a cache that has outgrown its buffers and now needs `needed` slots.

    The spare room is proportional to the length, so that the amortized cost of copying is constant per token.
    """
    spare = max(MIN_SPARE_SLOTS, needed // 4)
    return math.ceil((needed + spare) / CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE


@lru_cache(maxsize=64)
def _path_indices(path: tuple[int, ...]) -> mx.array:
    """Return a path as an array. All layers commit the same path, so only the first has to make it."""
    return mx.array(path, mx.uint32)


class ReferenceKVCache:
    """A `LayerKVCache` in one buffer of shape `[2, kv_heads, capacity, head_dim]`: the keys, and then the values.

    MLX updates the buffer in place only if no unfinished work on the GPU reads it, and copies all of it otherwise. So
    the pending rows are also kept apart, and a commit gathers from those and never from the buffer.

    In plain decoding, a pass is queued before the last one has ended. Its row is written to the buffer just before its
    attention, as in mlx-lm, so that a whole pass lies between a read of the buffer and the next write to it.
    """

    can_rewind = True

    def __init__(self, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> None:
        self.length = 0
        self.buffers = mx.zeros((2, kv_heads, 0, head_dim), dtype)
        self.pending: mx.array | None = None  # `[2, kv_heads, pending rows, head_dim]`
        self._pending_in_buffer = 0  # how many of the first pending rows also lie in the buffer, after the committed

    def pending_with(self, rows: mx.array, earlier: int) -> mx.array:
        """Return the first `earlier` pending rows followed by `rows [2, kv_heads, rows, head_dim]`."""
        if not earlier:
            return rows
        assert self.pending is not None
        return mx.concatenate([self.pending[:, :, :earlier], rows], axis=2)

    def set_pending(self, pending: mx.array | None) -> None:
        """Replace the pending rows, without writing them to the buffer."""
        self.pending = pending
        self._pending_in_buffer = 0

    def write_joined(self, rows: mx.array, earlier: int) -> None:
        """Add `rows [2, kv_heads, rows, head_dim]` after the first `earlier` pending rows, and in the buffer too."""
        self.pending = self.pending_with(rows, earlier)
        if earlier <= self._pending_in_buffer:
            self._write_slots(rows, self.length + earlier)
        else:
            self._write_slots(self.pending, self.length)
        self._pending_in_buffer = self.pending.shape[2]

    def write(self, keys: mx.array, values: mx.array, earlier: int) -> None:
        """Do what `write_joined` does, for keys and values that are apart, each `[1, kv_heads, rows, head_dim]`."""
        # The joined rows are lazy. They are computed only if a commit or a later step has to read them.
        rows = mx.concatenate([keys, values])
        if earlier > self._pending_in_buffer:
            self.write_joined(rows, earlier)
            return
        self._write_keys_and_values(keys, values, self.length + earlier)
        self.pending = self.pending_with(rows, earlier)
        self._pending_in_buffer = earlier + keys.shape[2]

    def read(self, first: int) -> tuple[mx.array, mx.array]:
        """Return the keys and the values from slot `first` on, each `[1, kv_heads, slots, head_dim]`.

        They end with the pending rows that `write` or `write_joined` has added.
        """
        end = self.length + self._pending_in_buffer
        return self.buffers[:1, :, first:end], self.buffers[1:, :, first:end]

    def commit(self, path: Sequence[int]) -> None:
        count = len(path)
        if count:
            assert self.pending is not None
            if path[-1] != count - 1:
                self._write_slots(mx.take(self.pending, _path_indices(tuple(path)), axis=2), self.length)
            elif count > self._pending_in_buffer:
                self._write_first_pending(self.pending, count)
        self.length += count
        self.set_pending(None)

    def rewind(self, length: int) -> None:
        self.length = length
        self.set_pending(None)

    def fork(self) -> "ReferenceKVCache":
        other = copy.copy(self)
        other.buffers = self.buffers[:, :, : self.length]
        other.set_pending(None)
        return other

    def export(self) -> tuple[mx.array, mx.array]:
        # An integer index would be a gather, which copies the whole buffer.
        keys, values = mx.split(self.buffers[:, :, : self.length], 2)
        return keys.squeeze(0), values.squeeze(0)

    def restore(self, keys: mx.array, values: mx.array) -> None:
        self._write_keys_and_values(keys[None], values[None], start=0)
        self.length = keys.shape[1]

    def _write_first_pending(self, pending: mx.array, count: int) -> None:
        """Write the first `count` pending rows after the committed positions."""
        if count < pending.shape[2]:
            self._write_slots(pending[:, :, :count], self.length)
        elif self.buffers.size:
            self._write_slots(pending, self.length)
        else:  # The rows become the buffer, so a cache that is filled only once costs no copy.
            self.buffers = pending.astype(self.buffers.dtype)

    def _write_slots(self, rows: mx.array, start: int) -> None:
        end = start + rows.shape[2]
        self._reserve(end)
        self.buffers[:, :, start:end] = rows

    def _write_keys_and_values(self, keys: mx.array, values: mx.array, start: int) -> None:
        end = start + keys.shape[2]
        self._reserve(end)
        self.buffers[:1, :, start:end] = keys
        self.buffers[1:, :, start:end] = values

    def _reserve(self, slots: int) -> None:
        """Grow the buffer if it has fewer slots than this."""
        _, kv_heads, capacity, head_dim = self.buffers.shape
        if capacity < slots:
            room = mx.zeros((2, kv_heads, grown_capacity(slots) - capacity, head_dim), self.buffers.dtype)
            self.buffers = mx.concatenate([self.buffers, room], axis=2) if capacity else room
