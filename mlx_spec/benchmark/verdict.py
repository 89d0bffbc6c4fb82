"""Sums up a benchmark's report in one sentence, and says when its figures should not be trusted."""

from typing import Any

from mlx_spec.benchmark.time_limit import ENOUGH_PROMPTS

JsonObject = dict[str, Any]  # a report as `mlx-spec bench --json` prints it, or a part of one

SAME_SPEED = 0.05  # Speeds that differ by less than this share count as equal.
BUSY_LOAD_PER_CORE = 0.5


def verdict(report: JsonObject) -> str:
    """Return the sentence that opens the report. It keeps the gain from drafting apart from that over mlx-lm."""
    summary = report["summary"]
    over_plain = summary["speedup_over_plain"]
    over_mlx_lm = summary["speedup_over_mlx_lm"]
    if over_mlx_lm is not None:
        sentence = f"mlx-spec is {_comparison(over_mlx_lm)} mlx-lm on this machine"
        if over_plain is None:
            return f"{sentence}, without drafting."
        return f"{sentence}, and {_comparison(over_plain)} its own plain decoding."
    if over_plain is not None:
        return f"With drafting, mlx-spec is {_comparison(over_plain)} its own plain decoding on this machine."
    if summary["tokens_per_second"] is not None:
        return f"mlx-spec decodes {summary['tokens_per_second']:.1f} tokens a second on this machine, without drafting."
    return "Nothing could be measured, because every reply looped or ended at its first token."


def _comparison(ratio: float) -> str:
    if abs(ratio - 1) < SAME_SPEED:
        return "about as fast as"
    factor = max(ratio, 1 / ratio)
    return f"{factor:.{0 if factor >= 10 else 1}f}x {'faster' if ratio > 1 else 'slower'} than"


def warnings(report: JsonObject) -> list[str]:
    """Return a warning for each reason to doubt the figures."""
    machine = report["machine"]
    found = []
    if machine["load_at_start"] > BUSY_LOAD_PER_CORE * machine["cores"]:
        found.append(
            f"The machine was busy at the start, with a load of {machine['load_at_start']:.1f}, so these figures may "
            "be far off. Close other programs, wait a minute, and run this again."
        )
    prompts = report["summary"]["prompts"]
    if 0 < prompts < ENOUGH_PROMPTS:
        found.append(
            f"Only {prompts} {'prompt was' if prompts == 1 else 'prompts were'} measured, and the speedup depends much "
            f"on the prompt. Give at least {ENOUGH_PROMPTS} with --prompts. To save time, add --arms drafted,mlx-lm."
        )
    return found
