"""Projects the time of Qwen3.5-9B's 16-node round on each Apple chip. Nothing here was timed on a Mac.

It reads the counts of a round from stdin: python -m bench.metal_counts FOLDER | python -m bench.mac_projection
"""

import json
import sys
from typing import Any, NamedTuple


class ChipRates(NamedTuple):
    """A chip's rated memory bandwidth, and the TFLOPS of the units that our matmul uses, where a figure was found."""

    gb_per_second: float
    tflops: float | None = None


M4_PRO_GB_PER_SECOND = 273
M4_PRO_TFLOPS = 7.0
CHIPS = {
    "M1": ChipRates(68),
    "M2, M3": ChipRates(100),
    "M4": ChipRates(120),
    "M1 Pro, M2 Pro": ChipRates(200),
    "M4 Pro": ChipRates(M4_PRO_GB_PER_SECOND, M4_PRO_TFLOPS),
    "M1 Max, M2 Max": ChipRates(400),
    "M4 Max": ChipRates(546),
    "M5": ChipRates(153, tflops=16.0),
    "M5 Max": ChipRates(614, tflops=70.0),
}
PUBLISHED_BY_UZU = {"M5": "70-86 ms; 92 tok/s at 7.5 tokens per pass"}
REACHABLE_SHARE_OF_BANDWIDTH = 122 / 153  # Others measured this on a base M5.


class Assumptions(NamedTuple):
    """One end of the projected range.

    Attributes:
        efficiency: The share of the binding limit that the kernels reach. Other engines' kernels span this range.
        dispatch_microseconds: The GPU's time between two dispatches, of which the second depends on the first.
    """

    efficiency: float
    dispatch_microseconds: float


BEST = Assumptions(efficiency=0.75, dispatch_microseconds=3)
WORST = Assumptions(efficiency=0.59, dispatch_microseconds=5)
READ_BACK_MILLISECONDS = 0.5
TOKENS_PER_PASS = 6.0  # uzu gets 5.9 to 6.4 on code with this drafter.


def limit_milliseconds(phase: dict[str, int], chip: ChipRates) -> float:
    """Return the least time for one phase of a round, which is bound either by memory or by arithmetic."""
    tflops = chip.tflops
    if tflops is None:  # Assume the M4 Pro's ratio of arithmetic to bandwidth.
        tflops = chip.gb_per_second * M4_PRO_TFLOPS / M4_PRO_GB_PER_SECOND
    # Activations are small, so all threadgroups but the first should find them in the GPU's caches.
    activation_bytes = phase["bytes_read_once"] - phase["stored_bytes_read_once"]
    bytes_moved = phase["stored_bytes_read"] + activation_bytes + phase["bytes_written"]
    memory_seconds = bytes_moved / (chip.gb_per_second * 1e9 * REACHABLE_SHARE_OF_BANDWIDTH)
    arithmetic_seconds = phase["matmul_flops"] / (tflops * 1e12)
    return 1000 * max(memory_seconds, arithmetic_seconds)


def round_milliseconds(counts: dict[str, Any], chip: ChipRates, assumptions: Assumptions) -> float:
    """Return the projected time of a round. Python is taken to be as slow as on the machine that did the counting."""
    working = sum(limit_milliseconds(phase, chip) for phase in counts["phases"].values()) / assumptions.efficiency
    dispatching = counts["dispatches"] * assumptions.dispatch_microseconds / 1000
    reading_back = counts["read_backs"] * READ_BACK_MILLISECONDS
    waiting_for_python = sum(counts["gap_milliseconds"].values())
    gpu_milliseconds = working + dispatching + waiting_for_python
    return max(gpu_milliseconds, counts["python_milliseconds"]) + reading_back


def main() -> None:
    counts = json.load(sys.stdin)["metal"]["round"]
    print(f"| Chip | Projected round, ms | Projected tok/s at {TOKENS_PER_PASS:g} per pass | uzu, published |")
    print("|---|---|---|---|")
    for name, chip in CHIPS.items():
        shortest = round_milliseconds(counts, chip, BEST)
        longest = round_milliseconds(counts, chip, WORST)
        slowest = 1000 * TOKENS_PER_PASS / longest
        fastest = 1000 * TOKENS_PER_PASS / shortest
        published = PUBLISHED_BY_UZU.get(name, "")
        print(f"| {name} | {shortest:.0f}-{longest:.0f} | {slowest:.0f}-{fastest:.0f} | {published} |")


if __name__ == "__main__":
    main()
