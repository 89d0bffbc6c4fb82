"""The prefix cache keeps the states of finished requests, so that a prompt that starts alike needs less prefill."""

from collections.abc import Iterable
from typing import NamedTuple

from mlx_spec.engine.state import SequenceState
from mlx_spec.generation.request import Request

SHORTEST_PREFIX = 8  # For fewer tokens than this, a copy of a state is not worth making.
TEMPLATE_SLACK = 16  # The chat template may rewrite this many tokens at the end of a prompt in the next turn.


class _Entry(NamedTuple):
    """A kept state. A later state that starts with `stable_prefix` continues the same conversation, and replaces it."""

    state: SequenceState
    stable_prefix: list[int]
    nbytes: int


class PrefixCache:
    """Holds states up to a number and a total size, and evicts the least recently used."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: list[_Entry] = []  # the least recently used first

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def find(self, request: Request, running: Iterable[SequenceState]) -> SequenceState | None:
        """Return a copy of the state that saves `request` the most prefill, whether it is kept or still `running`."""
        if self._max_entries == 0:
            return None
        states = [entry.state for entry in self._entries]
        states.extend(running)
        best = max(states, key=request.reusable, default=None)
        if best is None or request.reusable(best) < SHORTEST_PREFIX:
            return None
        self._entries.sort(key=lambda entry: entry.state is best)  # The sort is stable, so this moves it to the end.
        return best.fork()

    def keep(self, state: SequenceState, prompt: list[int]) -> None:
        """Take over the state of a request that has ended. `prompt` is that request's."""
        nbytes = state.nbytes
        if nbytes > self._max_bytes or len(state.tokens) < SHORTEST_PREFIX:
            return
        self._entries = [old for old in self._entries if state.tokens[: len(old.stable_prefix)] != old.stable_prefix]
        stable_length = max(len(prompt) - TEMPLATE_SLACK, len(prompt) * 9 // 10)
        self._entries.append(_Entry(state, prompt[:stable_length], nbytes))
        while len(self._entries) > self._max_entries or self.nbytes > self._max_bytes:
            del self._entries[0]
