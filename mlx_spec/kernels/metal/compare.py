"""Checks one case of a kernel against its twin, and then races the two."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_spec.kernels.metal.workloads import Trial

ADMITTED, SLOWER, WRONG, FAILED = "admitted", "slower", "wrong", "failed"
# Relative to the largest value. M5 multiplies float32 with ten bits of mantissa.
TOLERANCES = {mx.float32: 0.005, mx.float16: 0.01, mx.bfloat16: 0.05}
MARGIN = 0.03  # by which a kernel must beat its twin
HEATS = 5
CLOSE = 0.1  # a race within this share of the twin's time gets more heats
EXTRA_HEATS = 10

Clock = Callable[[Trial], float]


@dataclass(frozen=True)
class AutotuneResult:
    outcome: str
    detail: str = ""
    milliseconds: float | None = None
    twin_milliseconds: float | None = None


def seconds(trial: Trial) -> float:
    started = time.perf_counter()
    mx.eval(trial())
    return time.perf_counter() - started


def race(ours: Trial, twin: Trial, dtype: mx.Dtype, clock: Clock) -> AutotuneResult:
    for result, expected in zip(ours(), twin(), strict=True):
        tolerance = TOLERANCES[dtype] if mx.issubdtype(expected.dtype, mx.floating) else 0
        largest = mx.maximum(mx.abs(expected).max().astype(mx.float32), 1e-9)
        difference = mx.abs(result.astype(mx.float32) - expected) / largest
        if not (difference <= tolerance).all():
            return AutotuneResult(WRONG, f"it differs from its twin by {difference.max().item():.2g}")
    best, twin_best = _best_times(ours, twin, clock, HEATS)
    if abs(best - twin_best) < CLOSE * twin_best:
        later, twin_later = _best_times(ours, twin, clock, EXTRA_HEATS)
        best = min(best, later)
        twin_best = min(twin_best, twin_later)
    outcome = ADMITTED if best <= (1 - MARGIN) * twin_best else SLOWER
    return AutotuneResult(outcome, "", round(1000 * best, 3), round(1000 * twin_best, 3))


def _best_times(ours: Trial, twin: Trial, clock: Clock, heats: int) -> tuple[float, float]:
    """The two take turns, so that a change in the GPU's clock affects both."""
    times, twin_times = zip(*((clock(ours), clock(twin)) for _ in range(heats)), strict=True)
    return min(times), min(twin_times)
