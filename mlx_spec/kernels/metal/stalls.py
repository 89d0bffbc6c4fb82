"""Detects a round that takes far longer than the rounds before it.

Other engines have seen kernels with SIMD-group matrices hang an M5 for minutes, too rarely for autotuning to show it.
"""

from collections import deque
from statistics import median

STALL_FACTOR = 20  # a stalled round takes this many times as long as the median round
MIN_STALL_SECONDS = 5.0  # another application can cause a shorter delay
# The first round has no others to be compared with. Its limit is this many seconds for this many rows.
FIRST_ROUND_SECONDS = 60.0
FIRST_ROUND_ROWS = 64
HISTORY_ROUNDS = 32


class StallDetector:
    """Compares each round's duration with the median of recent rounds. A round with more rows may take longer."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=HISTORY_ROUNDS)
        self._rows: deque[int] = deque(maxlen=HISTORY_ROUNDS)
        self._skips_next = False

    def expect_slow_round(self) -> None:
        """Leave the next round that is added out of all comparisons."""
        self._skips_next = True

    def add(self, rows: int, seconds: float) -> bool:
        """Record a round's size and duration, and return whether it stalled."""
        if self._skips_next:
            self._skips_next = False
            return False
        if self._seconds:
            limit = STALL_FACTOR * median(self._seconds) * max(1, rows / median(self._rows))
        else:
            limit = FIRST_ROUND_SECONDS * max(1, rows / FIRST_ROUND_ROWS)
        self._seconds.append(seconds)
        self._rows.append(rows)
        return seconds > max(limit, MIN_STALL_SECONDS)
