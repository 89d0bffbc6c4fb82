"""Keeps the KV caches of the running requests within a number of bytes.

Sizes are measured, because they depend on the model, the drafter and each request's options. After two chunks of its
prefill, a request's growth shows what its whole prompt will take.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_spec.generation.request import Request
from mlx_spec.zoo.machine import COMFORTABLE_SHARE, memory_bytes

MEASURE_EVERY = 16  # tokens
LEAST_SHARE = 1 / 16  # of the machine's memory, even beside a model that all but fills it
SHARE_FOR_LONE_REQUEST = 0.9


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
        shared_bytes: The limit on several requests together.
        lone_bytes: The limit on a request that runs alone.
    """

    def __init__(self, shared_bytes: int, lone_bytes: int) -> None:
        self._shared_bytes = shared_bytes
        self._lone_bytes = lone_bytes
        self._growths: WeakKeyDictionary[Request, _Growth] = WeakKeyDictionary()

    @classmethod
    def for_this_machine(cls, prefix_cache_bytes: int) -> "MemoryBudget":
        """Return the budget that the weights, which must have been loaded, and the prefix cache leave."""
        memory = memory_bytes()
        weights = mx.get_active_memory()
        shared = int(max(COMFORTABLE_SHARE * memory - weights - prefix_cache_bytes, LEAST_SHARE * memory))
        return cls(shared, max(shared, int(SHARE_FOR_LONE_REQUEST * memory - weights)))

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
