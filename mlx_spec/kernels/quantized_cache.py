"""A quantized KV cache in mlx-lm's format. No custom kernel reads it: only `ReferenceAttention` does."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx

from mlx_spec.kernels.kv_cache import QuantizedArrays, ReferenceKVCache


def _regroup(parts: Iterable[tuple[mx.array, mx.array]]) -> tuple[QuantizedArrays, QuantizedArrays]:
    """Turn the (keys, values) of the codes, of the scales and of the biases into quantized keys and values."""
    (key_codes, value_codes), (key_scales, value_scales), (key_biases, value_biases) = parts
    return (key_codes, key_scales, key_biases), (value_codes, value_scales, value_biases)


class QuantizedReferenceKVCache:
    """A `LayerKVCache` made of three plain caches: one for the codes, one for the scales and one for the biases."""

    can_rewind = True

    def __init__(self, keys: QuantizedArrays, values: QuantizedArrays, group_size: int, bits: int) -> None:
        # mlx-lm's attention function recognizes a quantized cache by these two attributes.
        self.group_size = group_size
        self.bits = bits
        self._parts = [ReferenceKVCache(part.shape[0], part.shape[2], part.dtype) for part in keys]
        self.restore(keys, values)

    @classmethod
    def of(cls, keys: mx.array, values: mx.array, group_size: int, bits: int) -> "QuantizedReferenceKVCache":
        """Quantize `keys` and `values`, each `[kv_heads, length, head_dim]`, and return a cache that holds them."""
        cache = cls(mx.quantize(keys, group_size, bits), mx.quantize(values, group_size, bits), group_size, bits)
        mx.eval(cache.buffers)
        return cache

    def write(self, keys: mx.array, values: mx.array, earlier: int) -> None:
        """Do what `ReferenceKVCache.write` does, after quantizing the keys and the values."""
        quantized_keys = mx.quantize(keys, self.group_size, self.bits)
        quantized_values = mx.quantize(values, self.group_size, self.bits)
        for part, key_part, value_part in zip(self._parts, quantized_keys, quantized_values, strict=True):
            part.write(key_part, value_part, earlier)
        self._follow_parts()

    def read(self, first: int) -> tuple[QuantizedArrays, QuantizedArrays]:
        """Do what `ReferenceKVCache.read` does, but return the keys and the values quantized."""
        return _regroup(part.read(first) for part in self._parts)

    def commit(self, path: Sequence[int]) -> None:
        for part in self._parts:
            part.commit(path)
        self._follow_parts()

    def rewind(self, length: int) -> None:
        for part in self._parts:
            part.rewind(length)
        self._follow_parts()

    def fork(self) -> "QuantizedReferenceKVCache":
        other = copy.copy(self)
        other._parts = [part.fork() for part in self._parts]
        other._follow_parts()
        return other

    def export(self) -> tuple[Any, Any]:
        """Return the committed keys and values. Each is a `QuantizedArrays`, where the protocol has one array."""
        return _regroup(part.export() for part in self._parts)

    def restore(self, keys: Any, values: Any) -> None:
        """Fill an empty cache with what `export` returned."""
        for part, key_part, value_part in zip(self._parts, keys, values, strict=True):
            part.restore(key_part, value_part)
        self._follow_parts()

    def _follow_parts(self) -> None:
        """Bring the two attributes up to date that `LayerKVCache` asks for."""
        self.length = self._parts[0].length
        self.buffers = [part.buffers for part in self._parts]
