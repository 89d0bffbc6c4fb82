"""A quantized KV cache in mlx-lm's format. No custom kernel reads it: only `ReferenceAttention` does."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_spec.kernels.kv_cache import QuantizedArrays, ReferenceKVCache


class QuantizedReferenceKVCache(ReferenceKVCache):
    """A KV cache with six buffers: the codes, scales and biases of the keys, and then those of the values."""

    def __init__(self, keys: QuantizedArrays, values: QuantizedArrays, group_size: int, bits: int) -> None:
        # mlx-lm's attention function recognizes a quantized cache by these two attributes.
        self.group_size = group_size
        self.bits = bits
        self.buffers = [*keys, *values]
        self.length = keys[0].shape[1]
        self._pending = []
        self._pending_is_in_buffers = False

    @classmethod
    def of(cls, keys: mx.array, values: mx.array, group_size: int, bits: int) -> "QuantizedReferenceKVCache":
        """Quantize `keys` and `values`, each `[kv_heads, length, head_dim]`, and return a cache that holds them."""
        quantized_keys = mx.quantize(keys, group_size, bits)
        quantized_values = mx.quantize(values, group_size, bits)
        mx.eval(quantized_keys, quantized_values)
        return cls(quantized_keys, quantized_values, group_size, bits)

    def write(self, keys: mx.array, values: mx.array, earlier: int) -> Sequence[QuantizedArrays]:
        quantized_keys = mx.quantize(keys, self.group_size, self.bits)
        quantized_values = mx.quantize(values, self.group_size, self.bits)
        end = self._write_pending([*quantized_keys, *quantized_values], earlier)
        return self._first_slots(end)

    def export(self) -> tuple[Any, Any]:
        """Return the committed keys and values. Each is a `QuantizedArrays`, where the base class has one array."""
        return self._first_slots(self.length)

    def fork(self) -> "QuantizedReferenceKVCache":
        other = copy.copy(self)
        other.buffers = [buffer[...] for buffer in self.buffers]
        other._pending = []
        return other

    def _first_slots(self, end: int) -> tuple[QuantizedArrays, QuantizedArrays]:
        """Return the keys and the values in the slots before `end`."""
        parts = [buffer[:, :end] for buffer in self.buffers]
        key_codes, key_scales, key_biases, value_codes, value_scales, value_biases = parts
        return (key_codes, key_scales, key_biases), (value_codes, value_scales, value_biases)
