"""Inspects mlx-lm's cache objects, and moves keys and values out of them and into them."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import CacheList, KVCache, QuantizedKVCache, RotatingKVCache

from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.kv_cache import ATTENTION_SINKS

# One of mlx-lm's caches. They are duck-typed, and an architecture may define a class of its own.
MlxLmCache: TypeAlias = Any
# Keys or values of shape [batch, kv_heads, positions, head_dim], or their codes, scales and biases if quantized.
KeysOrValues: TypeAlias = mx.array | tuple[mx.array, mx.array, mx.array]


def flatten_caches(caches: Iterable[MlxLmCache]) -> list[MlxLmCache]:
    """Flatten a prompt cache, in which a layer may have one cache, a `CacheList` of several, or None."""
    flat = []
    for cache in caches:
        if isinstance(cache, CacheList):
            flat.extend(flatten_caches(cache.caches))
        elif cache is not None:
            flat.append(cache)
    return flat


def nest_like(template: Iterable[MlxLmCache], flat: Iterator[MlxLmCache]) -> list[MlxLmCache]:
    """Undo `flatten_caches`: arrange the caches of `flat` as those of the prompt cache `template` are arranged."""
    nested = []
    for cache in template:
        if isinstance(cache, CacheList):
            nested.append(CacheList(*nest_like(cache.caches, flat)))
        elif cache is None:
            nested.append(None)
        else:
            nested.append(next(flat))
    return nested


def cached_length(prompt_cache: list[MlxLmCache]) -> int:
    """Return how many positions a prompt cache has seen, or 0 if none of its layers counts them."""
    return max((getattr(cache, "offset", 0) for cache in flatten_caches(prompt_cache)), default=0)


def max_kv_size_of(prompt_cache: list[MlxLmCache]) -> int | None:
    """Return the `max_kv_size` with which a prompt cache was made, if it was made with one."""
    limited = [cache for cache in prompt_cache if type(cache) is RotatingKVCache and cache.keep == ATTENTION_SINKS]
    return limited[0].max_size if limited else None


def check_cache_kinds(prompt_cache: list[MlxLmCache], own: list[MlxLmCache]) -> None:
    """Raise `ArgumentError` unless a caller's `prompt_cache` has the same kinds of caches as the model's `own`."""
    given_kinds = [_cache_kind(cache) for cache in flatten_caches(prompt_cache)]
    own_kinds = [_cache_kind(cache) for cache in flatten_caches(own)]
    if given_kinds != own_kinds:
        raise ArgumentError("This prompt_cache was made for another model. Make one with model.make_cache().")


def _cache_kind(cache: MlxLmCache) -> object:
    """Return a key that is equal for caches which can replace each other. Quantization makes no difference."""
    if isinstance(cache, RotatingKVCache):
        return cache.max_size, cache.keep
    if isinstance(cache, QuantizedKVCache):
        return KVCache
    return type(cache)


def copy_cache(cache: MlxLmCache) -> MlxLmCache:
    """Return an independent copy of a cache, without copying its data.

    MLX writes an array in place only if nothing else refers to it, so a new reference is as good as a copy.
    """

    def new_reference(value: object) -> object:
        return value[...] if isinstance(value, mx.array) else value

    return type(cache).from_state(tree_map(new_reference, cache.state))


def read_keys_and_values(cache: MlxLmCache) -> tuple[KeysOrValues, KeysOrValues]:
    """Return the keys and values of a KV cache that is not empty, oldest position first."""
    if isinstance(cache, RotatingKVCache):
        return cache._temporal_order(cache.keys), cache._temporal_order(cache.values)
    return tree_map(lambda array: array[..., : cache.offset, :], (cache.keys, cache.values))


def fill_kv_cache(
    cache: MlxLmCache, keys: KeysOrValues, values: KeysOrValues, length: int, quantization: tuple[int, int] | None
) -> MlxLmCache:
    """Replace the contents of one of mlx-lm's KV caches, and evaluate them.

    Args:
        cache: The cache to fill.
        keys: The keys, oldest first. A sliding-window layer needs only its attention sinks and the latest ones.
        values: The values of the same positions.
        length: How many positions the sequence has, including any that have left the window.
        quantization: The group size and the bits, if the keys and values are quantized.

    Returns:
        `cache` itself, or a new `QuantizedKVCache` if one is needed and `cache` is not one.
    """
    if isinstance(cache, RotatingKVCache):
        keys = last_with_sinks(keys, cache.max_size, cache.keep)
        values = last_with_sinks(values, cache.max_size, cache.keep)
        write_index = keys.shape[2]
        cache.state = (keys, values, length, cache.keep, cache.max_size, write_index)
    elif quantization:
        if not isinstance(cache, QuantizedKVCache):
            cache = QuantizedKVCache()
        cache.state = (keys, values, length, *quantization)
    else:
        cache.state = (keys, values, length)
    mx.eval(keys, values)
    return cache


def last_with_sinks(rows: KeysOrValues, count: int, sinks: int) -> mx.array:
    """Return at most `count` positions of keys or values: the first `sinks`, and then the latest."""
    assert isinstance(rows, mx.array)  # A sliding window is never quantized.
    excess = max(0, rows.shape[2] - count)
    if not sinks or not excess:
        return rows[:, :, excess:]
    return mx.concatenate([rows[:, :, :sinks], rows[:, :, sinks + excess :]], axis=2)
