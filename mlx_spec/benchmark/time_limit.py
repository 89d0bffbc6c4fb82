"""Decides when a benchmark stops, and estimates how long it will take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

ENOUGH_PROMPTS = 5  # Speedups differ so much between prompts that fewer give only a rough figure.


@dataclass(frozen=True)
class TimeLimit:
    """After `seconds`, no further prompt is begun if enough have been measured. After twice that time, one will do."""

    seconds: float = math.inf

    def begins_another(self, elapsed: float, measured: int) -> bool:
        """Return whether another prompt is begun at this time, when this many have been measured."""
        if measured == 0:
            return True
        return elapsed <= (self.seconds if measured >= ENOUGH_PROMPTS else 2 * self.seconds)

    def seconds_left(
        self,
        elapsed: float,
        measured: int,
        prompts_left: int,
        seconds_per_reply: Mapping[str, float],
        arm_limits: Mapping[str, float],
    ) -> float:
        """Return about how long the rest of the benchmark takes.

        Args:
            elapsed: The time so far.
            measured: The number of prompts that have been measured.
            prompts_left: The number that have not been begun.
            seconds_per_reply: Each arm's mean time for one prompt, by its name.
            arm_limits: For an arm that skips prompts after some time, how much of that time is left.
        """
        spent_by_arm = dict.fromkeys(seconds_per_reply, 0.0)
        for begun in range(prompts_left):
            if not self.begins_another(elapsed + sum(spent_by_arm.values()), measured + begun):
                break
            for arm, seconds in seconds_per_reply.items():
                if spent_by_arm[arm] <= arm_limits.get(arm, math.inf):
                    spent_by_arm[arm] += seconds
        return sum(spent_by_arm.values())


def describe_duration(seconds: float) -> str:
    """Return a rounded time such as "about 40 seconds" or "about 3 minutes"."""
    if seconds < 95:
        return f"about {max(10, round(seconds, -1)):.0f} seconds"
    return f"about {seconds / 60:.0f} minutes"
