"""Decides the size of a run from the time and the disk space that it may use."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# These are shares of a run's time. Validating and saving take the rest.
WRITING_SHARE = 0.4
TRAINING_SHARE = 0.53

MIN_REPLIES = 8
MIN_STEPS = 10
NOMINAL_REPLIES_PER_MINUTE = 25

DEFAULT_LAYERS = 2
DEEP_LAYERS = 4
MIN_STEPS_FOR_DEEP = 10_000  # A run that can afford this many steps can make use of a deeper drafter.
DEEP_STEP_COST = 1.6  # the time of a step with `DEEP_LAYERS`, relative to one with `DEFAULT_LAYERS`


@dataclass(frozen=True)
class Budget:
    """What a run may use. Unlike its `TrainingJob`, this may change when the run is resumed."""

    minutes: float = 60
    replies: int | None = None  # If this or `steps` is None, it follows from `minutes`.
    steps: int | None = None
    max_disk: float = 16  # GB

    @property
    def nominal_replies(self) -> float:
        """A guess at the number of replies, which sizes the held-out set before any speed has been measured."""
        if self.replies:
            return self.replies
        return NOMINAL_REPLIES_PER_MINUTE * self.minutes


class Capacity(NamedTuple):
    """What the machine and `--max-disk` allow."""

    disk_bytes: int  # The run's folder never exceeds this.
    shard_size: int  # the number of replies that fit on disk at once
    fits_deep_drafter: bool = False


@dataclass(frozen=True)
class Speeds:
    """Times in seconds, measured on this machine. The fields' names are keys in `run.json`."""

    reply: float  # to write one reply
    step: float  # for one training step, with `DEFAULT_LAYERS` if the drafter is new
    spent: float  # on measuring those two


@dataclass(frozen=True)
class Plan:
    """The size of a run."""

    replies: int
    steps: int
    layers: int  # used only if the drafter is new
    shards: int  # The replies are written, trained on and deleted one shard at a time.

    def shard_at(self, step: int) -> int:
        """Return the index of the shard that this step trains on."""
        return step * self.shards // self.steps

    def shard_end(self, shard: int) -> int:
        """Return the step after the last one that trains on this shard."""
        return math.ceil((shard + 1) * self.steps / self.shards)


def make_plan(budget: Budget, speeds: Speeds | None, capacity: Capacity, layers: int | None) -> Plan:
    """Return the largest run that fits the budget.

    Args:
        budget: What the run may use.
        speeds: This machine's speeds. They may be None if the budget gives both the replies and the steps.
        capacity: What fits on disk and in memory.
        layers: The drafter's number of layers if a run is resumed, or None to choose it.
    """
    replies = MIN_REPLIES
    steps = MIN_STEPS
    if speeds is not None:
        seconds = 60 * budget.minutes - speeds.spent
        replies = max(replies, int(WRITING_SHARE * seconds / speeds.reply))
        steps = max(steps, int(TRAINING_SHARE * seconds / speeds.step))
    if budget.replies:
        replies = budget.replies
    if budget.steps:
        steps = budget.steps

    if layers is None:
        is_deep = capacity.fits_deep_drafter and steps >= MIN_STEPS_FOR_DEEP
        layers = DEEP_LAYERS if is_deep else DEFAULT_LAYERS
    if layers == DEEP_LAYERS and budget.steps is None:
        steps = int(steps / DEEP_STEP_COST)

    replies = min(replies, steps * capacity.shard_size)  # Each shard needs at least one step.
    return Plan(replies, steps, layers, shards=math.ceil(replies / capacity.shard_size))
