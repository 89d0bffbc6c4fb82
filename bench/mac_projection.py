"""A PROJECTION of Qwen3.5-9B's 16-node round on each chip. Nothing here was timed on a Mac.

Run: python -m bench.metal_counts FOLDER | python -m bench.mac_projection
"""

import json
import sys

# GB/s as rated, and TFLOPS in the units that our matmul uses. Where no figure for those was at hand (None),
# M4 Pro's ratio of arithmetic to bandwidth is assumed.
CHIPS = {
    "M1": (68, None),
    "M2, M3": (100, None),
    "M4": (120, None),
    "M1 Pro, M2 Pro": (200, None),
    "M4 Pro": (273, 7.0),
    "M1 Max, M2 Max": (400, None),
    "M4 Max": (546, None),
    "M5": (153, 16.0),
    "M5 Max": (614, 70.0),
}
UZU = {"M5": "70-86 ms; 92 tok/s at 7.5 tokens per pass"}  # as published
REACHED_BANDWIDTH = 122 / 153  # measured by others on a base M5
EFFICIENCY = (0.75, 0.59)  # of the binding limit: the best and the worst that other engines' kernels have shown
READ_BACKS_MS = 2 * 0.5
ROWS, TOKENS_PER_PASS = 16, 6.0  # uzu gets 5.9 to 6.4 on code with this drafter


def round_milliseconds(counts: dict[str, float], bandwidth: float, tflops: float | None, efficiency: float) -> float:
    reading = (counts["stored_bytes_read"] + counts["stock_matmul_bytes"]) / (bandwidth * REACHED_BANDWIDTH * 1e6)
    arithmetic = 2 * ROWS * counts["weights_multiplied"] / ((tflops or bandwidth * 7.0 / 273) * 1e9)
    return max(reading, arithmetic) / efficiency + READ_BACKS_MS


if __name__ == "__main__":
    counts = json.load(sys.stdin)
    print(f"| Chip | Projected round, ms | Projected tok/s at {TOKENS_PER_PASS:g} per pass | uzu, published |")
    print("|---|---|---|---|")
    for chip, rates in CHIPS.items():
        best, worst = (round_milliseconds(counts, *rates, efficiency) for efficiency in EFFICIENCY)
        speeds = "-".join(f"{1000 * TOKENS_PER_PASS / milliseconds:.0f}" for milliseconds in (worst, best))
        print(f"| {chip} | {best:.0f}-{worst:.0f} | {speeds} | {UZU.get(chip, '')} |")
