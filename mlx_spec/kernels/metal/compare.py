"""Checks a kernel's outputs against those of its reference implementation, and then times the two."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from mlx_spec.kernels.metal.workloads.base import Workload

# The outcomes of autotuning. These strings are stored, and `mlx-spec doctor --json` prints them.
FASTER = "admitted"  # correct and faster than the reference implementation: only then is the kernel used
SLOWER = "slower"  # correct, but not faster by `MIN_GAIN`
WRONG = "wrong"  # its outputs differ from those of the reference implementation
FAILED = "failed"  # it did not compile, or could not be launched

# Relative to the largest expected value. That of float32 is loose because an M5 multiplies with ten bits of mantissa.
TOLERANCES = {mx.float32: 0.005, mx.float16: 0.01, mx.bfloat16: 0.05}
MIN_GAIN = 0.03  # the share of the reference implementation's time that a kernel must save
REPEATS = 5
# If the two times differ by less than this share of the reference implementation's, both are measured some more.
CLOSE_DIFFERENCE = 0.1
EXTRA_REPEATS = 10

Timer = Callable[[Workload], float]  # runs a workload once, and returns the seconds that it took


@dataclass(frozen=True)
class AutotuneResult:
    """What autotuning found for one case. Only a kernel that is correct has times."""

    outcome: str  # FASTER, SLOWER, WRONG or FAILED
    detail: str = ""  # what went wrong
    milliseconds: float | None = None
    reference_milliseconds: float | None = None

    @property
    def is_faulty(self) -> bool:
        return self.outcome in (WRONG, FAILED)

    @cached_property
    def time_ratio(self) -> float:
        """The kernel's time divided by that of the reference implementation, or infinity if they were not timed."""
        if self.milliseconds is None or not self.reference_milliseconds:
            return math.inf
        return self.milliseconds / self.reference_milliseconds


def time_workload(workload: Workload) -> float:
    """Return the seconds that it takes to build and evaluate a workload."""
    started = time.perf_counter()
    mx.eval(workload())
    return time.perf_counter() - started


def compare(kernel: Workload, reference: Workload, dtype: mx.Dtype, timer: Timer) -> AutotuneResult:
    """Return whether a kernel is wrong, slower or faster, given the same workload with and without it."""
    for actual, expected in zip(kernel(), reference(), strict=True):
        tolerance = TOLERANCES[dtype] if mx.issubdtype(expected.dtype, mx.floating) else 0
        largest = mx.maximum(mx.abs(expected).max().astype(mx.float32), 1e-9)
        difference = mx.abs(actual.astype(mx.float32) - expected) / largest
        if not (difference <= tolerance).all():  # written this way round so that a NaN counts as wrong
            detail = f"it differs from the reference implementation by {difference.max().item():.2g}"
            return AutotuneResult(WRONG, detail)

    seconds, reference_seconds = best_times(kernel, reference, timer, REPEATS)
    if abs(seconds - reference_seconds) < CLOSE_DIFFERENCE * reference_seconds:
        extra_seconds, extra_reference_seconds = best_times(kernel, reference, timer, EXTRA_REPEATS)
        seconds = min(seconds, extra_seconds)
        reference_seconds = min(reference_seconds, extra_reference_seconds)
    return AutotuneResult(
        outcome=FASTER if seconds <= (1 - MIN_GAIN) * reference_seconds else SLOWER,
        milliseconds=round(1000 * seconds, 3),
        reference_milliseconds=round(1000 * reference_seconds, 3),
    )


def best_times(kernel: Workload, reference: Workload, timer: Timer, repeats: int) -> tuple[float, float]:
    """Return the shortest time of each. They take turns, so that a change in the GPU's clock rate affects both."""
    seconds = math.inf
    reference_seconds = math.inf
    for _ in range(repeats):
        seconds = min(seconds, timer(kernel))
        reference_seconds = min(reference_seconds, timer(reference))
    return seconds, reference_seconds
