"""The contexts of finished requests, kept so that a later prompt which starts alike is not read again."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mlx_spec.engine.state import SequenceState
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.request import Request
from mlx_spec.zoo.machine import memory_bytes

SHORTEST = 8  # tokens for which a copy is worth making
SLACK = 16  # tokens at the end of a prompt, which the template of its next turn may rewrite


def parse_bytes(text: str | None) -> int:
    if text is None:
        return memory_bytes() // 8
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", text.strip().upper())) is None:
        raise ArgumentError(f"--prompt-cache-bytes must be a size such as 500MB or 4GB, not {text!r}.")
    return int(float(match[1]) * 1000 ** " KMG".index(match[2] or " "))


class _Entry(NamedTuple):
    context: SequenceState
    opening: list[int]  # a context that starts with these tokens replaces this one
    size: int


class PrefixCache:
    def __init__(self, most_entries: int, most_bytes: int) -> None:
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._entries: list[_Entry] = []  # the least recently used first

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def find(self, reply: Request, running: Iterable[SequenceState]) -> SequenceState | None:
        """A copy of the context that spares `reply` most, kept or still `running`."""
        contexts = [*(entry.context for entry in self._entries), *running] if self._most_entries else []
        best = max(contexts, key=reply.reusable, default=None)
        if best is None or reply.reusable(best) < SHORTEST:
            return None
        self._entries.sort(key=lambda entry: entry.context is best)
        return best.fork()

    def keep(self, context: SequenceState, prompt: list[int]) -> None:
        entry = _Entry(context, prompt[: max(len(prompt) - SLACK, len(prompt) * 9 // 10)], context.nbytes)
        if entry.size > self._most_bytes or len(context.tokens) < SHORTEST:
            return
        self._entries = [old for old in self._entries if context.tokens[: len(old.opening)] != old.opening] + [entry]
        while len(self._entries) > self._most_entries or self.size > self._most_bytes:
            del self._entries[0]
