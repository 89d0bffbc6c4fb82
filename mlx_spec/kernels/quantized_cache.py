"""Keys and values at a few bits each, in mlx-lm's format. Only the twin of the attention kernels reads them."""

import copy
from typing import Any

import mlx.core as mx

from mlx_spec.kernels.attention import ReferenceKVCache

QuantizedArrays = tuple[mx.array, mx.array, mx.array]  # codes, scales and biases, each [kv_heads, positions, ...]


class QuantizedReferenceKVCache(ReferenceKVCache):
    """Its buffers are the three arrays of the keys, and then those of the values."""

    def __init__(self, keys: QuantizedArrays, values: QuantizedArrays, group_size: int, bits: int) -> None:
        self.group_size, self.bits = group_size, bits
        self.buffers, self.length = [*keys, *values], keys[0].shape[1]
        self._pending, self._in_buffers = [], False

    @classmethod
    def of(cls, keys: mx.array, values: mx.array, group_size: int, bits: int) -> "QuantizedReferenceKVCache":
        packed: Any = [tuple(mx.quantize(rows, group_size, bits)) for rows in (keys, values)]
        mx.eval(packed)
        return cls(packed[0], packed[1], group_size, bits)

    def write(self, keys: mx.array, values: mx.array, earlier: int) -> list[Any]:
        rows = [part for new in (keys, values) for part in mx.quantize(new, self.group_size, self.bits)]
        self._pending, self._in_buffers = self.pending_with(rows, earlier), True
        end = self._put(self._pending, self.length)
        return list(self._triples(end))

    def _triples(self, end: int) -> tuple[Any, Any]:
        parts = [buffer[:, :end] for buffer in self.buffers]
        return tuple(parts[:3]), tuple(parts[3:])

    def export(self) -> tuple[Any, Any]:
        return self._triples(self.length)

    def fork(self) -> "QuantizedReferenceKVCache":
        other = copy.copy(self)
        other.buffers, other._pending = [buffer[...] for buffer in self.buffers], []
        return other
