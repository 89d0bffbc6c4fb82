"""Times a draft or a pass, which the device may have run while Python was busy with something else."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import mlx.core as mx

SHORTEST_WAIT = 1e-4  # seconds; an evaluation that returns sooner found its arrays ready


class WorkTimer:
    """Times one piece of work, from the building of its graph until its results are read.

    If Python had to wait for the results, the device was busy all that while, so the elapsed time is the work's cost.
    Otherwise the device finished at some unknown moment, perhaps while the caller was handling tokens. The cost then
    lies between the time that Python itself spent on the work and the elapsed time.

    Attributes:
        size: The rows of the pass, or the nodes of the draft.
    """

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self._started = perf_counter()
        self._ended = self._started
        self._own_seconds = 0.0
        self._has_waited = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose some of Python's own part of the work."""
        started = perf_counter()
        try:
            yield
        finally:
            self._ended = perf_counter()
            self._own_seconds += self._ended - started

    def restart(self) -> None:
        """Take note that the device has only now finished the work that was queued before this."""
        self._started = perf_counter()

    def wait(self, arrays: list[mx.array]) -> None:
        """Evaluate the results of the work."""
        started = perf_counter()
        with self.running():
            mx.eval(arrays)
        self._has_waited = self._ended - started > SHORTEST_WAIT

    def seconds(self, estimate: float = 0.0) -> float:
        """Return the cost of the work. If only its bounds are known, return the value nearest to `estimate`."""
        elapsed = self._ended - self._started
        if self._has_waited:
            return elapsed
        return max(self._own_seconds, min(estimate, elapsed))
