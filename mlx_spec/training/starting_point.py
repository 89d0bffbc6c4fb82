"""The three jobs differ only in the pair that they start from: a new one, a given one, or a given one's Weaver."""

from dataclasses import replace
from typing import Any

from mlx_spec.checkpoints.drafters import TargetShape, read_drafter, read_weaver
from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.errors import MlxSpecError
from mlx_spec.model import Model
from mlx_spec.training import initialize
from mlx_spec.training.export import fits_layout
from mlx_spec.training.initialize import TrainablePair
from mlx_spec.training.run import TrainingJob


def first_pair(model: Model, tokenizer: Any, shape: TargetShape, job: TrainingJob, layers: int) -> TrainablePair:
    """Parameters that come from files are read when they are first used."""
    dflash = model.trained_drafter.dflash if isinstance(model.trained_drafter, DFlashDrafter) else None
    if not dflash or model.drafter_path is None:
        if job.weaver_only or model.drafter:
            raise MlxSpecError("There is no DFlash drafter to start from. Name one with --drafter.")
        # Any token that text never holds will do.
        mask_token = min(max(tokenizer.added_tokens_decoder, default=0), shape.vocab_size - 1)
        config = initialize.new_dflash_config(shape, layers, job.block_size or initialize.BLOCK_SIZE, mask_token)
        parameters = initialize.new_dflash(config, job.seed)
    elif job.weaver_only:
        if job.block_size is not None:
            raise MlxSpecError("--weaver-only leaves the drafter's block as it is. Leave out --block-size.")
        if dflash.config.draft_vocab_size or dflash.config.markov_rank or not dflash.config.first_row:
            raise MlxSpecError(f"{model.drafter} has a head of its own, so a Weaver cannot be trained on it.")
        config, parameters = dflash.config, {}
    else:
        config = replace(dflash.config, block_size=job.block_size or dflash.config.block_size)
        config = replace(config, target_layers=shape.layers)
        if not fits_layout(config):
            raise MlxSpecError(f"{model.drafter} is not a plain DFlash, so it cannot be tuned. Add --weaver-only.")
        parameters = initialize.dflash_parameters(read_drafter(model.drafter_path, shape, None))

    # The `dflash` package insists on this key.
    config = replace(
        config, rope_fields={"max_position_embeddings": model.context_length or 2**17, **config.rope_fields}
    )
    weaver, weavers = initialize.new_weaver(shape.hidden_size, config.block_size - 1, job.seed)
    if model.weaver_path is not None:
        checkpoint = read_weaver(model.weaver_path, shape, None)
        if trained := initialize.weaver_parameters(checkpoint):
            weaver, weavers = replace(checkpoint.config, max_depth=weaver.max_depth), trained
    return TrainablePair(config, weaver, {**parameters, **weavers})
