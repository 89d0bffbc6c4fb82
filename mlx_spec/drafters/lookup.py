"""Proposes what followed the last time that the text ended as it does now."""

import math
from collections import defaultdict
from collections.abc import Sequence

KEY_LENGTH = 2
LONGEST_MATCH = 32
OCCURRENCES_TRIED = 16


def copy_probability(matched: int) -> float:
    """How often the copy goes on for another token, once `matched` tokens agree.

    On SmolLM2's replies the odds are about 0.5 for each matched token. They are halved here, since the easiest
    of those copies are ones that a drafter proposes anyway.
    """
    return 1 - 1 / (1 + 0.25 * matched)


class Lookup:
    """An index of one sequence, which may only grow."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)  # positions that follow a key
        self._indexed = KEY_LENGTH

    def continuation(self, tokens: Sequence[int], count: int) -> list[tuple[int, float]]:
        """`count` tokens with their log-probabilities, or none if the end of `tokens` is new."""
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - KEY_LENGTH : position])].append(position)
        self._indexed = max(self._indexed, len(tokens))
        earlier = self._followers.get(tuple(tokens[-KEY_LENGTH:]), [])[-OCCURRENCES_TRIED:]
        if not earlier:
            return []
        matched, source = max((_match_length(tokens, position), position) for position in earlier)
        period = len(tokens) - source  # a copy that reaches the end runs on into itself
        return [(tokens[source + i % period], math.log(copy_probability(matched + i))) for i in range(count)]


def _match_length(tokens: Sequence[int], position: int) -> int:
    length, limit = KEY_LENGTH, min(position, LONGEST_MATCH)
    while length < limit and tokens[position - length - 1] == tokens[-length - 1]:
        length += 1
    return length
