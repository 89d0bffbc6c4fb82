"""The prefix cache keeps the states of finished requests, so that a prompt that starts alike needs less prefill."""

import logging
import sys
from collections.abc import Sequence
from typing import NamedTuple

from mlx_spec.engine.state import SequenceState, common_prefix_length
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.prefix.store import PrefixStore
from mlx_spec.prompting.prompt import Prompt
from mlx_spec.zoo.machine import memory_bytes

logger = logging.getLogger(__name__)

SHORTEST_PREFIX = 8  # For fewer tokens than this, a copy of a state is not worth making.
LONG_STRETCH = 64  # So many shared tokens are worth a checkpoint, or a wait for the request that is prefilling them.
MAX_BRANCH_POINTS = 2  # Each may hold a copy of all recurrent states.


def default_prefix_cache_bytes() -> int:
    return memory_bytes() // 8


class _Entry(NamedTuple):
    """A kept state.

    Attributes:
        stable_prefix: A prompt whose `prefix_key` starts with this continues the same conversation.
        priority: The entry with the lowest one is evicted first.
    """

    state: SequenceState
    stable_prefix: list[int]
    nbytes: int
    priority: int

    def is_continued_by(self, key: list[int]) -> bool:
        return key[: len(self.stable_prefix)] == self.stable_prefix


class PrefixCache:
    """Holds states up to a number and a total size, and evicts the one that is cheapest to lose.

    This is the GreedyDual policy. An entry's priority is its number of tokens, plus the priority of the entry that had
    last been evicted when it was used. So short requests evict each other, and a long conversation ages only slowly.

    The last state stays even if it is over the size by itself, unless a limit is 0. Evicted states go to `store`.

    With `is_one_conversation`, every prompt counts as the next turn. It takes the state over, and no copy is ever made.
    """

    def __init__(
        self,
        max_entries: int = 1,
        max_bytes: int = sys.maxsize,
        store: PrefixStore | None = None,
        is_one_conversation: bool = False,
    ) -> None:
        self._max_entries = max_entries if max_bytes else 0
        self._max_bytes = max_bytes
        self._store = store
        self._is_one_conversation = is_one_conversation
        self._entries: list[_Entry] = []  # the least recently used first
        self._evicted_priority = 0

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def find(
        self, prompt: Prompt, empty: SequenceState, running: Sequence[SequenceState], waiting: Sequence[Prompt]
    ) -> tuple[SequenceState, list[int]]:
        """Return a state of its own that holds as much of `prompt` as any that is kept, stored or still `running`.

        Args:
            prompt: That of a request which is starting.
            empty: The state with which that request would otherwise start. The result has its drafter and settings.
            running: The states of other requests.
            waiting: The prompts that will start next.

        Returns:
            The state, and the lengths at which other prompts branch off from this one, if it needs checkpoints there.
        """
        states = [entry.state for entry in self._entries] + list(running if self._max_entries else ())
        # The next prompt may well differ from this one at the same place as an earlier one does.
        others = [state.prefix_key for state in states] + [other.prefix_key for other in waiting]
        if empty.cache.can_rewind:
            others = []
        shared = {
            min(common_prefix_length(prompt.prefix_key, other), len(prompt) - 1, len(other) - 1) for other in others
        }
        with engine_stream():
            state = self._best_state(prompt, empty, states)
        branch_points = [len(state.tokens)]
        for length in sorted(shared):
            if length >= branch_points[-1] + LONG_STRETCH:
                branch_points.append(length)
        return state, branch_points[1:][-MAX_BRANCH_POINTS:]

    def _best_state(self, prompt: Prompt, empty: SequenceState, states: list[SequenceState]) -> SequenceState:
        alike = [state for state in states if state.drafter is empty.drafter and state.settings == empty.settings]
        best = max(alike, key=lambda state: state.resume_points.reusable(prompt.prefix_key), default=empty)
        reusable = best.resume_points.reusable(prompt.prefix_key)
        if self._store is not None and self._store.fill(empty, prompt, better_than=reusable):
            return empty
        entry = next((entry for entry in self._entries if entry.state is best), None)
        if reusable and entry is not None and entry.is_continued_by(prompt.prefix_key):
            self._entries.remove(entry)  # The request's state will replace it, so no copy is needed.
            best.rewind(reusable)
            return best
        if reusable < SHORTEST_PREFIX:
            return empty
        if entry is not None:
            self._entries.remove(entry)
            self._entries.append(entry._replace(priority=max(entry.priority, self._evicted_priority + reusable)))
        return best.fork(reusable)

    def keep(self, state: SequenceState, prompt: Prompt) -> None:
        """Take over the state of a request that has ended. Call `evict` afterwards."""
        if len(state.tokens) < SHORTEST_PREFIX and not self._is_one_conversation:
            return
        key = state.prefix_key
        self._entries = [old for old in self._entries if not old.is_continued_by(key)]
        stable_length = 0 if self._is_one_conversation else prompt.stable_length
        priority = self._evicted_priority + len(state.tokens)
        self._entries.append(_Entry(state, prompt.prefix_key[:stable_length], state.nbytes, priority))

    def evict(self, used_elsewhere: int = 0) -> None:
        """Get back within the limits. With a store this takes some time, so deliver any tokens first.

        Args:
            used_elsewhere: The bytes that other models' caches take of the same limit.
        """
        while len(self._entries) > self._max_entries:
            self._evict(self._cheapest())
        while len(self._entries) > 1 and self.nbytes + used_elsewhere > self._max_bytes:
            entry = self._cheapest()
            logger.info(
                f"The prefix cache is over --prompt-cache-bytes, so it evicts a conversation of "
                f"{len(entry.state.tokens):,} tokens ({entry.nbytes / 1e6:,.0f} MB)."
            )
            self._evict(entry)

    def close(self) -> None:
        """Evict all states, so that the store has them after a restart."""
        while self._entries:
            self._evict(self._entries[0])

    def _cheapest(self) -> _Entry:
        return min(self._entries, key=lambda entry: entry.priority)

    def _evict(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._evicted_priority = max(self._evicted_priority, entry.priority)
        if self._store is not None:
            with engine_stream():
                self._store.save(entry.state, min(len(entry.stable_prefix), len(entry.state.tokens)))
