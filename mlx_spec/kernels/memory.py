"""Measures the memory that a sequence's state holds, and limits the memory that MLX keeps."""

import ctypes
import gc
from collections.abc import Iterable

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlx_spec.kernels.stream import engine_stream

BUFFER_CACHE_LIMIT = 2**29  # bytes


def held_bytes(states: Iterable[object]) -> int:
    """Return the total size of the arrays, and of mlx-lm's caches, that the attributes of `states` hold.

    Lists, tuples and dictionaries are searched. Other objects count only if they have `nbytes`.
    """
    attributes = [vars(state) for state in states]
    return sum(getattr(value, "nbytes", 0) for _, value in tree_flatten(attributes))


def set_memory_limits() -> None:
    """Let a model's weights stay wired in memory, as mlx-lm does, and limit the freed buffers that MLX keeps for reuse.

    MLX reuses a buffer only for one of nearly the same size. A growing context frees a new size at every step, so
    without a limit these buffers fill the GPU's memory. A lower limit that the application has set is kept.
    """
    maybe_set_recommended_wired_limit()
    previous = mx.set_cache_limit(BUFFER_CACHE_LIMIT)
    if previous < BUFFER_CACHE_LIMIT:
        mx.set_cache_limit(previous)


def return_freed_memory() -> None:
    """Give the system back what a dropped model has left in cycles, in MLX's buffer cache and in the C allocator."""
    with engine_stream():
        mx.eval(mx.random.state)  # Each module that mlx-lm makes adds to this lazy array's graph, 1 MB for a model.
    gc.collect()
    mx.clear_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc keeps so much, and has this.
        trim(0)
