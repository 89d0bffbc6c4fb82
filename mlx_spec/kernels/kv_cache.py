"""The KV cache of one attention layer: its interface, and its reference implementation."""

import copy
import math
from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx

# Quantized keys or values are three arrays: codes, scales and biases, each `[kv_heads, positions, ...]`.
QuantizedArrays = tuple[mx.array, mx.array, mx.array]

MIN_SPARE_SLOTS = 48
CAPACITY_MULTIPLE = 16  # The CPU kernels keep a cache in blocks of this many slots.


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


class ReferenceKVCache:
    """A `LayerKVCache` whose buffers are the keys and the values, each `[kv_heads, capacity, head_dim]`."""

    can_rewind = True

    def __init__(self, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> None:
        self.length = 0
        empty = (kv_heads, 0, head_dim)
        self.buffers = [mx.zeros(empty, dtype), mx.zeros(empty, dtype)]
        # The pending rows are also kept apart, one array for each buffer, and a commit gathers from these.
        # Gathering from a buffer while writing to it would make MLX copy the whole buffer.
        self._pending: list[mx.array] = []
        self._pending_is_in_buffers = False

    def pending_with(self, rows: list[mx.array], earlier: int) -> list[mx.array]:
        """Return the first `earlier` pending rows followed by the new `rows`, as one array for each buffer."""
        if not earlier:
            return rows
        return [mx.concatenate([old[:, :earlier], new], axis=1) for old, new in zip(self._pending, rows, strict=True)]

    def set_pending(self, pending: list[mx.array]) -> None:
        """Make these keys and values the pending rows, without writing them to the buffers."""
        self._pending = pending
        self._pending_is_in_buffers = False

    def write(self, keys: mx.array, values: mx.array, earlier: int) -> Sequence[mx.array | QuantizedArrays]:
        """Add pending rows after the first `earlier` ones, and write them to the buffers too.

        `keys` and `values` are `[kv_heads, rows, head_dim]`. The result is all the keys and all the values, both
        committed and pending.
        """
        end = self._write_pending([keys, values], earlier)
        return [buffer[:, :end] for buffer in self.buffers]

    def commit(self, path: Sequence[int]) -> None:
        if path:
            is_prefix = path[-1] == len(path) - 1
            # The first pending rows already lie in their final slots, if they were written to the buffers.
            if not (is_prefix and self._pending_is_in_buffers):
                nodes = slice(len(path)) if is_prefix else mx.array(list(path))
                self._write_buffers([rows[:, nodes] for rows in self._pending], self.length)
        self.length += len(path)
        self._pending = []

    def rewind(self, length: int) -> None:
        self.length = length

    def fork(self) -> "ReferenceKVCache":
        other = copy.copy(self)
        other.buffers = list(self.export())
        other._pending = []
        return other

    def export(self) -> tuple[mx.array, mx.array]:
        keys, values = self.buffers
        return keys[:, : self.length], values[:, : self.length]

    def restore(self, keys: mx.array, values: mx.array) -> None:
        self.length = self._write_buffers([keys, values], start=0)

    def _write_pending(self, rows: list[mx.array], earlier: int) -> int:
        """Add `rows` after the first `earlier` pending rows, and return the number of slots that are now in use."""
        self._pending = self.pending_with(rows, earlier)
        self._pending_is_in_buffers = True
        return self._write_buffers(self._pending, self.length)

    def _write_buffers(self, rows: list[mx.array], start: int) -> int:
        """Write one array to each buffer from slot `start`, growing it if needed. Return the slot after the last."""
        end = start + rows[0].shape[1]
        for index, new in enumerate(rows):
            heads, capacity, dim = self.buffers[index].shape
            if capacity < end:
                room = mx.zeros((heads, grown_capacity(end) - capacity, dim), self.buffers[index].dtype)
                self.buffers[index] = mx.concatenate([self.buffers[index], room], axis=1) if capacity else room
            self.buffers[index][:, start:end] = new
        return end
