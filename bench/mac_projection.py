"""Projects the time of Qwen3.5-9B's 16-node round on each Apple chip. Nothing here was timed on a Mac.

It reads the counts of a round from stdin: python -m bench.metal_counts FOLDER | python -m bench.mac_projection
"""

import json
import sys
from typing import NamedTuple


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

# These are the best and the worst shares of the binding limit that other engines' kernels have been seen to reach.
BEST_EFFICIENCY = 0.75
WORST_EFFICIENCY = 0.59

READ_BACKS = 2  # The host waits for the GPU after the draft, and after the target's pass.
READ_BACK_MILLISECONDS = 0.5
ROWS = 16
FLOPS_PER_WEIGHT_AND_ROW = 2  # one multiplication and one addition
TOKENS_PER_PASS = 6.0  # uzu gets 5.9 to 6.4 on code with this drafter.


def round_milliseconds(counts: dict[str, float], chip: ChipRates, efficiency: float) -> float:
    """Return the projected time of a round, which is bound either by reading memory or by arithmetic."""
    tflops = chip.tflops
    if tflops is None:  # Assume the M4 Pro's ratio of arithmetic to bandwidth.
        tflops = chip.gb_per_second * M4_PRO_TFLOPS / M4_PRO_GB_PER_SECOND
    bytes_read = counts["stored_bytes_read"] + counts["builtin_matmul_bytes"]
    reading_seconds = bytes_read / (chip.gb_per_second * 1e9 * REACHABLE_SHARE_OF_BANDWIDTH)
    arithmetic_seconds = FLOPS_PER_WEIGHT_AND_ROW * ROWS * counts["weights_multiplied"] / (tflops * 1e12)
    return 1000 * max(reading_seconds, arithmetic_seconds) / efficiency + READ_BACKS * READ_BACK_MILLISECONDS


def main() -> None:
    counts = json.load(sys.stdin)
    print(f"| Chip | Projected round, ms | Projected tok/s at {TOKENS_PER_PASS:g} per pass | uzu, published |")
    print("|---|---|---|---|")
    for name, chip in CHIPS.items():
        shortest = round_milliseconds(counts, chip, BEST_EFFICIENCY)
        longest = round_milliseconds(counts, chip, WORST_EFFICIENCY)
        slowest = 1000 * TOKENS_PER_PASS / longest
        fastest = 1000 * TOKENS_PER_PASS / shortest
        published = PUBLISHED_BY_UZU.get(name, "")
        print(f"| {name} | {shortest:.0f}-{longest:.0f} | {slowest:.0f}-{fastest:.0f} | {published} |")


if __name__ == "__main__":
    main()
