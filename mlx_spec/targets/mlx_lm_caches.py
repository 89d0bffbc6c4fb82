"""Keys and values out of mlx-lm's caches, and into them."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import CacheList, KVCache, QuantizedKVCache, RotatingKVCache

from mlx_spec.errors import ArgumentError


def leaves(caches: Any) -> list[Any]:
    """A layer may have a list of caches, or none."""
    nested = (leaves(c.caches) if isinstance(c, CacheList) else [] if c is None else [c] for c in caches)
    return [leaf for part in nested for leaf in part]


def cached_length(prompt_cache: list[Any]) -> int:
    return max((getattr(cache, "offset", 0) for cache in leaves(prompt_cache)), default=0)


def check_kinds(prompt_cache: list[Any], own: list[Any]) -> None:
    def kind(cache: Any) -> object:
        if isinstance(cache, RotatingKVCache):
            return cache.max_size, cache.keep
        return KVCache if isinstance(cache, QuantizedKVCache) else type(cache)

    if list(map(kind, leaves(prompt_cache))) != list(map(kind, leaves(own))):
        raise ArgumentError("This prompt_cache was made for another model, or with max_kv_size. See make_cache().")


def copied(cache: Any) -> Any:
    """MLX writes an array in place only if nothing else refers to it, so new references are as good as copies."""
    return type(cache).from_state(tree_map(lambda a: a[...] if isinstance(a, mx.array) else a, cache.state))


def read_rows(cache: Any) -> tuple[Any, Any]:
    """What a cache that is not empty holds, oldest first. Each is a triple of arrays if it is quantised."""
    if isinstance(cache, RotatingKVCache):
        return cache._temporal_order(cache.keys), cache._temporal_order(cache.values)
    return tree_map(lambda a: a[..., : cache.offset, :], (cache.keys, cache.values))


def with_rows(like: Any, keys: Any, values: Any, length: int, quantization: tuple[int, int] | None) -> Any:
    """`like`, now holding the latest rows of `length` positions; or a new cache, if it is not of the kind needed.

    `quantization` is the group size and the bits of rows that are triples.
    """
    if isinstance(like, RotatingKVCache):
        if quantization:
            keys, values = (
                mx.dequantize(codes, scales, biases, *quantization) for codes, scales, biases in (keys, values)
            )
        keys, values = keys[..., -like.max_size :, :], values[..., -like.max_size :, :]
        like.state = keys, values, length, like.keep, like.max_size, keys.shape[2]
    elif quantization:
        like = like if isinstance(like, QuantizedKVCache) else QuantizedKVCache()
        like.state = keys, values, length, *quantization
    else:
        like.state = keys, values, length
    mx.eval(keys, values)
    return like
