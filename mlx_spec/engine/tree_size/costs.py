"""What this machine charges for a pass of so many rows and for a draft of so many nodes, as the rounds show it."""

from bisect import bisect
from dataclasses import dataclass

TRUSTED = 3  # timings, of which the least counts: the first may include compiling a kernel
LARGEST_DELAY = 1.5  # a timing that is longer than expected by more than this factor is taken for a hiccup
LEVEL_RATE = 0.2


@dataclass
class _Point:
    cost: float  # in units of the level
    timings: int
    round: int  # of the last


class _Curve:
    def __init__(self) -> None:
        self.points: dict[int, _Point] = {}
        self._known: dict[int, float] = {}

    def __call__(self, size: int) -> float:
        if size not in self._known:
            point = self.points.get(size)
            self._known[size] = point.cost if point and point.timings > 1 else self._guess(size)
        return self._known[size]

    def _guess(self, size: int) -> float:
        """Hopeful, so that a size is tried: a cliff may lie anywhere between two that are known."""
        sizes = sorted(known for known, point in self.points.items() if point.timings > 1)
        once = self.points[size].cost if size in self.points else None
        if not sizes:
            return once or 0.0
        place = bisect(sizes, size)
        if place == 0:
            return self(sizes[0]) * (1 + size / sizes[0]) / 2
        low, other = sizes[place - 1], sizes[place] if place < len(sizes) else sizes[0]
        slope = max(0, (self(other) - self(low)) / (other - low)) if other != low else 0
        guess = self(low) + 0.7 * slope * (size - low)
        return min(guess, once or guess)

    def record(self, size: int, cost: float, now: int) -> float:
        """Returns the factor by which the timing says that all costs have moved."""
        self._known = {}
        point = self.points.setdefault(size, _Point(cost, 0, now))
        age, point.round, point.timings = now - point.round, now, point.timings + 1
        if point.timings <= TRUSTED:
            point.cost = min(point.cost, cost)
            return 1.0
        surprise = min(cost / point.cost, LARGEST_DELAY)
        own_rate = min(0.6, 0.06 + age / 100)  # a size that has not been timed for long has more to catch up
        point.cost *= surprise**own_rate
        return surprise ** (LEVEL_RATE * (1 - own_rate))


class CostModel:
    """A busy machine or a longer context mostly moves all costs alike, so they share a level."""

    def __init__(self) -> None:
        self.rounds = 0
        self._level, self._verify, self._draft = 1.0, _Curve(), _Curve()

    @property
    def is_ready(self) -> bool:
        return any(point.timings > 1 for point in self._verify.points.values())

    def verify(self, rows: int) -> float:
        """Seconds."""
        return self._level * self._verify(rows)

    def draft(self, nodes: int) -> float:
        return self._level * self._draft(nodes) if nodes > 1 else 0.0

    def last_timed(self, rows: int) -> int:
        """The round."""
        return self._verify.points[rows].round if rows in self._verify.points else 0

    def record_verify(self, rows: int, seconds: float) -> None:
        self.rounds += 1
        self._level *= self._verify.record(rows, max(seconds, 1e-9) / self._level, self.rounds)

    def record_draft(self, nodes: int, seconds: float) -> None:
        self._draft.record(nodes, max(seconds, 1e-9) / self._level, self.rounds)
