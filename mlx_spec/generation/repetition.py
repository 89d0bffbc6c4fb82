"""Recognizes a reply that has fallen into a loop."""

import re
import string
from collections import Counter
from collections.abc import Sequence

SPAN = 32  # tokens
REPEATS = 3

# The lengths below are in characters.
LOOP_REPEATS = 4
SHORTEST_LOOP = 1000
SHORTEST_COUNTING_LOOP = 6000  # for repeats that differ in their numbers, as the rows of a real table also do
ENDING_LENGTH = 64
CHECK_EVERY = 128
KEPT_LENGTH = 32_000
LONGEST_NUMBER = 20
LIST_NUMBER = re.compile(r"^[0-9]+[.)]", re.MULTILINE)
NUMBER = re.compile(r"[0-9]+")


def is_looping(tokens: Sequence[int]) -> bool:
    """Return whether some run of `SPAN` tokens occurs `REPEATS` times.

    Benchmarks and training leave such replies out, because loops flatter any drafter and teach it nothing.
    """
    runs = Counter(tuple(tokens[i : i + SPAN]) for i in range(len(tokens) - SPAN + 1))
    return max(runs.values(), default=0) >= REPEATS


class LoopDetector:
    """Watches a reply's text, and tells when it has been repeating itself for too long to recover.

    It is far more patient than `is_looping`, because it ends a user's reply. Code and tables repeat a lot.
    """

    def __init__(self) -> None:
        self._text = ""
        self._unchecked = 0

    def add(self, piece: str) -> bool:
        """Take the next piece of the reply, and return whether the reply is now in a loop."""
        self._text += piece
        self._unchecked += len(piece)
        if self._unchecked < CHECK_EVERY:
            return False
        self._unchecked = 0
        self._text = self._text[-KEPT_LENGTH:]
        if _ends_in_repeats(LIST_NUMBER.sub("0.", self._text), SHORTEST_LOOP):
            return True
        return _ends_in_repeats(NUMBER.sub("0", self._text), SHORTEST_COUNTING_LOOP)


def _ends_in_repeats(text: str, shortest: int) -> bool:
    """Return whether `text` ends in `LOOP_REPEATS` or more copies of one passage, `shortest` characters in all."""
    # A number at the very end may be incomplete. A very long one is kept, because it may be the loop.
    text = text[:-LONGEST_NUMBER] + text[-LONGEST_NUMBER:].rstrip(string.digits)
    ending = text[-ENDING_LENGTH:]
    last_start = len(text) - len(ending)
    start = last_start
    # Each earlier occurrence of the ending suggests a period.
    while ending and (start := text.rfind(ending, 0, start + len(ending) - 1)) >= 0:
        period = last_start - start
        length = max(shortest, LOOP_REPEATS * period)
        if length > len(text):
            return False
        if text[period - length :] == text[-length:-period]:
            return True
    return False
