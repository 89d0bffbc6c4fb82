"""From the minutes and the disk that a run may use to its size, and from its size to the memory that it needs."""

import math
import shutil
from dataclasses import dataclass
from typing import NamedTuple

from mlx_spec.errors import MlxSpecError
from mlx_spec.training import dataset
from mlx_spec.training.batches import ROWS, SAMPLED_VOCABULARY
from mlx_spec.training.initialize import WEAVER, TrainablePair
from mlx_spec.training.run import TrainingRun
from mlx_spec.training.trainer import BATCHES, SEQUENCES
from mlx_spec.zoo.machine import GB, memory_bytes

WRITING_SHARE, TRAINING_SHARE = 0.4, 0.53  # of the time; validating and saving take the rest
FEWEST_REPLIES, FEWEST_STEPS = 8, 10
LAYERS, DEEP_LAYERS, DEEP_STEPS = 2, 4, 10_000  # a run that can afford so many steps can fill a deeper drafter
DEEP_COST = 1.6  # of a step
CACHE_LIMIT = 2**29  # bytes of freed buffers that MLX may keep: every batch has new shapes
PROCESS_BYTES = 0.7e9  # Python, its libraries and the allocator's slack


@dataclass(frozen=True)
class Budget:
    """It may change when a run is resumed."""

    minutes: float = 60
    replies: int | None = None
    steps: int | None = None
    max_disk: float = 16  # GB

    @property
    def rough_replies(self) -> float:
        return self.replies or 25 * self.minutes


class Room(NamedTuple):
    disk: int  # bytes that the folder never exceeds
    lot_size: int  # replies
    may_be_deep: bool = False


@dataclass(frozen=True)
class Speeds:
    """Seconds."""

    reply: float
    step: float  # with `LAYERS`, if the drafter is new
    spent: float  # in measuring these


@dataclass(frozen=True)
class Plan:
    replies: int
    steps: int
    layers: int  # if the drafter is new
    lots: int  # the replies are written, learnt from and deleted a lot at a time

    def lot_at(self, step: int) -> int:
        return step * self.lots // self.steps


def make_plan(budget: Budget, speeds: Speeds | None, room: Room, layers: int | None) -> Plan:
    """`speeds` are needed unless the budget names both sizes. `layers` is given once it is settled."""
    count, steps = budget.replies or FEWEST_REPLIES, budget.steps or FEWEST_STEPS
    if speeds is not None:
        seconds = 60 * budget.minutes - speeds.spent
        count = budget.replies or max(count, int(WRITING_SHARE * seconds / speeds.reply))
        steps = budget.steps or max(steps, int(TRAINING_SHARE * seconds / speeds.step))
    layers = layers or (DEEP_LAYERS if room.may_be_deep and steps >= DEEP_STEPS else LAYERS)
    if layers == DEEP_LAYERS and budget.steps is None:
        steps = int(steps / DEEP_COST)
    count = min(count, steps * room.lot_size)
    return Plan(count, steps, layers, math.ceil(count / room.lot_size))


@dataclass(frozen=True)
class Needs:
    """Upper bounds in bytes. None of them grows with the number of replies."""

    reply: int  # on disk
    files: int  # on disk besides the replies: two checkpoints while one replaces the other, and the result
    memory: float

    @classmethod
    def of(cls, pair: TrainablePair, max_tokens: int, loaded: int, writing: float) -> "Needs":
        """`loaded` is the memory that the models hold, and `writing` what the caches of a batch of replies may."""
        config, parameters = pair.dflash, sum(value.size for value in pair.parameters.values())
        context = dataset.KEPT_PROMPT_TOKENS + max_tokens
        inner = pair.parameters[WEAVER + "blocks.0.down_proj.weight"].shape[1]
        row = 6 * config.hidden_size + 16 * pair.weaver.rank + 6 * inner + 6 * SAMPLED_VOCABULARY
        if "fc.weight" in pair.parameters:
            widths = 10 * config.hidden_size + 5 * config.intermediate_size
            row += sum(widths + 2 * layer.heads * (context + ROWS) for layer in config.layers)
        sequence = ROWS * row + 3 * context * (len(config.target_layer_ids) + 1) * config.hidden_size
        step = 4 * ((3 + BATCHES) * parameters + BATCHES * SEQUENCES * sequence)
        memory = PROCESS_BYTES + CACHE_LIMIT + loaded + max(step, 1.3 * writing + 8 * parameters)
        files = 18 * parameters + 16 * config.vocab_size + 100_000
        return cls(dataset.most_bytes(len(config.target_layer_ids), config.hidden_size, max_tokens), files, memory)

    def check(self, budget: Budget, held_out: int, run: TrainingRun, advice: str) -> Room:
        """Refuse a run that this machine cannot hold."""
        if self.memory > memory_bytes():
            sizes = f"{self.memory / GB:.1f} GB of memory, and this machine has {memory_bytes() / GB:.1f} GB"
            raise MlxSpecError(f"This run needs {sizes}. {advice}.")
        fixed = self.files + (held_out + 3) * self.reply  # a lot may run over by two, and one file is being written
        lot_size = int((budget.max_disk * GB - fixed) / self.reply)
        if lot_size < FEWEST_REPLIES:
            least = math.ceil(100 * (fixed + FEWEST_REPLIES * self.reply) / GB) / 100
            raise MlxSpecError(f"This run needs {least} GB of disk at least. Raise --max-disk, or lower --max-tokens.")
        disk = fixed + min(lot_size, budget.replies or lot_size) * self.reply
        place = next(path for path in (run.out, *run.out.absolute().parents) if path.exists())
        free = shutil.disk_usage(place).free + sum(path.stat().st_size for path in run.work.rglob("*"))
        if disk > free:
            sizes = f"{disk / GB:.1f} GB of disk, and {free / GB:.1f} GB is free"
            raise MlxSpecError(f"This run may need {sizes}. Lower --max-disk, or choose another --out.")
        return Room(disk, lot_size)
