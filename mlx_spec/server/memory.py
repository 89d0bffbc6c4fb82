"""Keeps the KV caches of the running requests within a number of bytes.

Sizes are measured, because they depend on the model, the drafter and each request's options. After two chunks of its
prefill, a request's growth shows what its whole prompt will take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from mlx_spec.generation.request import Request
from mlx_spec.zoo.machine import COMFORTABLE_SHARE, memory_bytes

MEASURE_EVERY = 16  # tokens
LEAST_SHARE = 1 / 16  # of the machine's memory, even beside a model that all but fills it
SHARE_FOR_LONE_REQUEST = 0.9


def default_weight_bytes(prefix_cache_bytes: int) -> int:
    """Return the memory for all models' weights. It is what the prefix cache and the least for requests leave."""
    return int((COMFORTABLE_SHARE - LEAST_SHARE) * memory_bytes()) - prefix_cache_bytes


class _Size(NamedTuple):
    tokens: int
    nbytes: int


@dataclass
class _Growth:
    first: _Size
    latest: _Size

    def bytes_at(self, tokens: int) -> int:
        """Return the size to expect at this length, or the present size if the length has been reached."""
        grown = self.latest.tokens - self.first.tokens
        per_token = max(0, self.latest.nbytes - self.first.nbytes) / grown if grown > 0 else 0
        return self.latest.nbytes + int(per_token * max(0, tokens - self.latest.tokens))


class MemoryBudget:
    """Decides which request may start, and which has to give way.

    Args:
        limit: The limit on all requests together. With None, they get what the weights and the prefix cache leave.
        prefix_cache_bytes: The limit on the prefix cache.
        weight_bytes: Returns the size of the models that are loaded at present.
    """

    def __init__(self, limit: int | None, prefix_cache_bytes: int = 0, weight_bytes: Callable[[], int] = int) -> None:
        self._limit = limit
        self._prefix_cache_bytes = prefix_cache_bytes
        self._weight_bytes = weight_bytes
        self._memory = memory_bytes()
        self._growths: WeakKeyDictionary[Request, _Growth] = WeakKeyDictionary()

    @property
    def _shared_bytes(self) -> float:
        left = COMFORTABLE_SHARE * self._memory - self._weight_bytes() - self._prefix_cache_bytes
        return max(left, LEAST_SHARE * self._memory) if self._limit is None else self._limit

    @property
    def _lone_bytes(self) -> float:
        """The limit on a request that runs alone."""
        left = SHARE_FOR_LONE_REQUEST * self._memory - self._weight_bytes()
        return max(left, self._shared_bytes) if self._limit is None else self._limit

    def admits(self, request: Request, running: Sequence[Request]) -> bool:
        return not running or sum(map(self._expected_bytes, [request, *running])) <= self._shared_bytes

    def request_to_drop(self, running: Sequence[Request]) -> Request | None:
        """Measure the requests after a round. If they take too much, return the one that has to give way.

        That is the newest one that is still in its prefill, because it can start again and loses nothing. Otherwise it
        is the longest reply.
        """
        for request in running:
            self._measure(request)
        if len(running) == 1:
            is_over = running[0] in self._growths and self._growths[running[0]].latest.nbytes > self._lone_bytes
            return running[0] if is_over else None
        if sum(map(self._expected_bytes, running)) <= self._shared_bytes:
            return None
        prefilling = [request for request in running if not request.sequence.is_decoding]
        return prefilling[-1] if prefilling else max(running, key=lambda request: request.sequence.generated)

    def _measure(self, request: Request) -> None:
        state = request.sequence.state
        growth = self._growths.get(request)
        if not state.tokens or (growth is not None and len(state.tokens) < growth.latest.tokens + MEASURE_EVERY):
            return
        size = _Size(len(state.tokens), state.nbytes)
        self._growths[request] = _Growth(size if growth is None else growth.first, size)

    def _expected_bytes(self, request: Request) -> int:
        growth = self._growths.get(request)
        return 0 if growth is None else growth.bytes_at(len(request.prompt))
