"""The target's cache as the engine sees it, and the settings that save memory in it.

Those change it only at fixed lengths, and no pass crosses one. So a row sees the same keys in a prefill chunk, in a
draft tree and in plain decoding, whichever requests came before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mlx_spec.engine.checks import whole_number
from mlx_spec.kernels.kv_cache import ATTENTION_SINKS, DROP_INTERVAL, Snapshot

PromptCache = list[Any]  # mlx-lm's `prompt_cache`: a cache of one of mlx-lm's own classes for each layer


class CacheCheckpoint(NamedTuple):
    """A point to which a `TargetCache` can be rewound.

    Attributes:
        length: The number of committed positions at that point.
        states: A copy of each layer state that cannot simply be truncated, such as a recurrent state, by layer index.
    """

    length: int
    states: dict[int, object]


class TargetCache(Protocol):
    """The target's KV caches and recurrent states for one sequence."""

    length: int  # the number of committed positions

    @property
    def nbytes(self) -> int: ...

    @property
    def can_rewind(self) -> bool:
        """Whether the cache can be truncated to any length, so that a checkpoint needs to hold no states."""

    def may_branch(self, nodes: int) -> bool:
        """Return whether the next pass may be a tree of this many nodes. If not, it has to be a chain."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep the nodes `path` of the tree that was last verified, from its root down, and discard the others."""

    def fork(self, checkpoint: CacheCheckpoint | None = None) -> "TargetCache":
        """Return an independent copy of what has been committed, or of what `rewind` would leave of it."""

    def checkpoint(self) -> CacheCheckpoint:
        """Return a checkpoint at the present length."""

    def rewind(self, checkpoint: CacheCheckpoint, /) -> None:
        """Discard all that was committed after `checkpoint`."""

    def quantize(self, group_size: int, bits: int) -> None:
        """Quantize the keys and values, both those that are cached and those to come."""

    def snapshot(self, checkpoint: CacheCheckpoint | None = None) -> Snapshot:
        """Return what has been committed, or else what one of this cache's checkpoints holds."""

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Fill this empty cache, which must be quantized if the other one was.

        From a checkpoint's snapshot it gets only what `checkpoint` needs to give that checkpoint again.
        """

    def copy_from(self, prompt_cache: PromptCache) -> None:
        """Fill this empty cache from mlx-lm's caches."""

    def copy_to(self, prompt_cache: PromptCache) -> None:
        """Write what has been committed into mlx-lm's caches."""


class KVQuantization(NamedTuple):
    """How the KV cache is quantized, once it holds `start` positions. `start` is at least 1."""

    bits: int
    group_size: int
    start: int


class KVBudget(Protocol):
    """A limit on the keys in each head of a cache. Two that have the same `repr` evict the same keys."""

    @property
    def size(self) -> int: ...

    def evict(self, cache: TargetCache, position: int) -> None:
        """Drop the least important keys and their values, until at most `size` are left. `position` comes next."""


@dataclass(frozen=True)
class CacheSettings:
    """How a KV cache is quantized or limited. Only a request with the same settings can reuse that cache.

    Attributes:
        quantization: How the cache is quantized, if it is.
        max_kv_size: If given, each layer without a window of its own gets one of this size, with attention sinks.
        budget: If given, the cache is cut down to it whenever its length is a multiple of `DROP_INTERVAL`.
    """

    quantization: KVQuantization | None = None
    max_kv_size: int | None = None
    budget: KVBudget | None = None

    @property
    def size_limit(self) -> int | None:
        """The number of positions that a layer's cache should hold, or None if it may grow."""
        return self.max_kv_size if self.budget is None else self.budget.size

    def positions_that_fit(self, start: int, count: int) -> int:
        """Return how many of `count` positions from `start` on come before the cache is next quantized or cut down."""
        end = start + count
        if self.quantization is not None and start < self.quantization.start:
            end = min(end, self.quantization.start)
        if self.budget is not None:
            end = min(end, (max(start, self.budget.size) // DROP_INTERVAL + 1) * DROP_INTERVAL)
        return end - start


FULL_CACHE = CacheSettings()


def checked_max_kv_size(value: object) -> int:
    """Return a `max_kv_size` argument, which must leave room for one position besides the attention sinks."""
    return whole_number("max_kv_size", value, ATTENTION_SINKS + 1)
