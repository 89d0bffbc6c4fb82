"""Estimates the memory and the disk space that a run needs, and refuses a run that does not fit on this machine."""

import math
import shutil
from dataclasses import dataclass

from mlx_spec.errors import MlxSpecError
from mlx_spec.training.batches import BLOCK_ROWS_PER_REPLY, SAMPLED_VOCABULARY
from mlx_spec.training.dataset import KEPT_PROMPT_TOKENS, max_reply_bytes
from mlx_spec.training.parameters import TrainablePair
from mlx_spec.training.plan import MIN_REPLIES, Budget, Capacity
from mlx_spec.training.run import TrainingRun
from mlx_spec.training.trainer import BATCHES_PER_STEP, REPLIES_PER_BATCH
from mlx_spec.zoo.machine import GB, memory_bytes

# MLX may keep this many bytes of freed buffers during a run. Every batch has new shapes, so they would pile up.
MLX_CACHE_LIMIT = 2**29
PROCESS_BYTES = 0.7e9  # Python, its libraries and the allocator's slack
WRITING_MARGIN = 1.3  # a factor on the memory of the replies that are being written
SMALL_FILES_BYTES = 100_000  # an allowance for the configs, the model card and the like
FLOAT64_BYTES = 8
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2

# Each of these is the number of float32 arrays of one width that a step is allowed for each row of a block, in the
# forward and backward passes together. They are rough, empirical bounds, and are not derived from `network.py`.
WEAVER_HIDDEN_ARRAYS = 6  # as wide as the target's hidden size
WEAVER_RANK_ARRAYS = 16  # as wide as the Weaver's rank
WEAVER_MLP_ARRAYS = 6  # as wide as the Weaver's intermediate size
LOGIT_ARRAYS = 6  # as wide as the sampled vocabulary
LAYER_HIDDEN_ARRAYS = 10  # in each DFlash layer, as wide as the hidden size
LAYER_MLP_ARRAYS = 5  # in each DFlash layer, as wide as its intermediate size
HEAD_SCORE_ARRAYS = 2  # in each attention head of a DFlash layer, with one score for each key
# This is a bound of the same kind, on the number of float32 copies of a reply's stored hidden states.
CONTEXT_COPIES = 3

# These are counts of arrays that are as large as all the parameters.
CHECKPOINT_PARAMETER_COPIES = 2  # the parameters and the optimizer's state
STEP_PARAMETER_COPIES = 3 + BATCHES_PER_STEP  # those two, the update, and a gradient from each batch


@dataclass(frozen=True)
class Requirements:
    """Upper bounds on what a run needs, in bytes. None of them grows with the number of replies."""

    disk_per_reply: int
    disk_besides_replies: int
    memory: float

    @classmethod
    def of(cls, pair: TrainablePair, max_tokens: int, loaded_bytes: int, writing_bytes: float) -> "Requirements":
        """Return the requirements for training `pair`.

        Args:
            pair: The pair to train.
            max_tokens: The greatest length of a reply.
            loaded_bytes: The memory that the loaded models take.
            writing_bytes: The most memory that the caches of a batch of replies take while they are written.
        """
        config = pair.dflash
        checkpoint_bytes = CHECKPOINT_PARAMETER_COPIES * FLOAT32_BYTES * pair.parameter_count
        # Replies are never written during a step, so only the larger of the two counts.
        working_bytes = max(_step_bytes(pair, max_tokens), WRITING_MARGIN * writing_bytes + checkpoint_bytes)
        result_bytes = BFLOAT16_BYTES * pair.parameter_count
        token_mass_bytes = FLOAT64_BYTES * config.vocab_size  # A checkpoint also holds `Trainer.token_mass`.
        return cls(
            disk_per_reply=max_reply_bytes(len(config.target_layer_ids), config.hidden_size, max_tokens),
            # There are two checkpoints while a new one replaces the old.
            disk_besides_replies=2 * (checkpoint_bytes + token_mass_bytes) + result_bytes + SMALL_FILES_BYTES,
            memory=PROCESS_BYTES + MLX_CACHE_LIMIT + loaded_bytes + working_bytes,
        )

    def check_memory(self, advice: str) -> None:
        """Raise an error that ends with the sentence `advice` if this machine has too little memory."""
        if self.memory > memory_bytes():
            raise MlxSpecError(
                f"This run needs {self.memory / GB:.1f} GB of memory, and this machine has "
                f"{memory_bytes() / GB:.1f} GB. {advice}"
            )

    def check_disk(self, budget: Budget, held_out_replies: int, run: TrainingRun) -> Capacity:
        """Return what fits in `budget.max_disk`. Raise an error if that is too little, or is more than is free."""
        extra_replies = 3  # A shard may have two replies too many, and one more file may be half written.
        fixed_bytes = self.disk_besides_replies + (held_out_replies + extra_replies) * self.disk_per_reply
        shard_size = int((budget.max_disk * GB - fixed_bytes) / self.disk_per_reply)
        if shard_size < MIN_REPLIES:
            min_bytes = fixed_bytes + MIN_REPLIES * self.disk_per_reply
            min_gigabytes = math.ceil(100 * min_bytes / GB) / 100
            raise MlxSpecError(
                f"This run needs at least {min_gigabytes} GB of disk. Raise --max-disk, or lower --max-tokens."
            )

        replies_on_disk = min(shard_size, budget.replies) if budget.replies else shard_size
        disk_bytes = fixed_bytes + replies_on_disk * self.disk_per_reply
        free_bytes = _disk_available_to(run)
        if disk_bytes > free_bytes:
            raise MlxSpecError(
                f"This run may use up to {disk_bytes / GB:.1f} GB of disk, and {free_bytes / GB:.1f} GB is free. "
                "Lower --max-disk, or choose another --out."
            )
        return Capacity(disk_bytes, shard_size)


def _step_bytes(pair: TrainablePair, max_tokens: int) -> int:
    """Return a bound on the memory of one training step."""
    config = pair.dflash
    context_length = KEPT_PROMPT_TOKENS + max_tokens
    floats_per_row = (
        WEAVER_HIDDEN_ARRAYS * config.hidden_size
        + WEAVER_RANK_ARRAYS * pair.weaver.rank
        + WEAVER_MLP_ARRAYS * pair.weaver_intermediate_size
        + LOGIT_ARRAYS * SAMPLED_VOCABULARY
    )
    trains_dflash = "fc.weight" in pair.parameters
    if trains_dflash:
        keys = context_length + BLOCK_ROWS_PER_REPLY
        for layer in config.layers:
            floats_per_row += LAYER_HIDDEN_ARRAYS * config.hidden_size
            floats_per_row += LAYER_MLP_ARRAYS * config.intermediate_size
            floats_per_row += HEAD_SCORE_ARRAYS * layer.heads * keys
    stored_width = (len(config.target_layer_ids) + 1) * config.hidden_size  # The final hidden state is the 1.
    context_floats = CONTEXT_COPIES * context_length * stored_width
    floats_per_reply = BLOCK_ROWS_PER_REPLY * floats_per_row + context_floats
    parameter_floats = STEP_PARAMETER_COPIES * pair.parameter_count
    return FLOAT32_BYTES * (parameter_floats + BATCHES_PER_STEP * REPLIES_PER_BATCH * floats_per_reply)


def _disk_available_to(run: TrainingRun) -> int:
    """Return the free bytes on the run's disk, plus those that the run already takes."""
    folders = (run.out, *run.out.absolute().parents)
    nearest_existing = next(folder for folder in folders if folder.exists())
    own_bytes = sum(path.stat().st_size for path in run.work.rglob("*"))
    return shutil.disk_usage(nearest_existing).free + own_bytes
