"""The whole job of `mlx-spec train`: replies, then steps, then the files of the pair."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.chat.prompt_files import Prompt
from mlx_spec.chat.template import prompt_tokens
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.progress import progress_bar
from mlx_spec.reply import checked_tokens
from mlx_spec.targets.decoder import Decoder
from mlx_spec.training.batches import Corpus
from mlx_spec.training.export import export_pair
from mlx_spec.training.network import Sizes
from mlx_spec.training.run import DataPlan, claim_folder, gather_replies, tapped_layers
from mlx_spec.training.trainer import Trainer

SAVE_EVERY = 120  # seconds
CACHE_LIMIT = 2**30  # bytes of freed buffers that MLX may keep: every batch has new shapes


def train_pair(
    model: Model,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    plan: DataPlan,
    steps: int,
    out: Path,
    bits: int | None,
    report: Callable[[str], None],
) -> None:
    """Goes on from wherever an earlier call with the same plan and `out` was stopped."""
    target = model.target
    if not isinstance(target, Decoder):
        raise MlxSpecError(f"{model.name} can only decode plainly, so a drafter would not help it. Choose another.")
    for prompt in prompts:
        checked_tokens(model, prompt_tokens(tokenizer, prompt.messages))
    taps = tapped_layers(len(target.layers))
    sizes = Sizes.for_target(target.hidden_size, len(taps))
    # Any token that text never holds will do.
    mask_token = min(max(tokenizer.added_tokens_decoder, default=0), target.vocab_size - 1)
    mx.set_cache_limit(CACHE_LIMIT)
    with claim_folder(out, plan) as work, engine_stream(), progress_bar() as bar:
        corpus = Corpus(gather_replies(target, tokenizer, prompts, plan, work, bar), target, sizes, mask_token)
        report(f"{len(corpus.paths)} replies, {sum(corpus.lengths)} tokens")
        trainer = Trainer(corpus, sizes, target.backend.training_ops(), steps, plan.seed)
        checkpoint = work / "checkpoint.safetensors"
        if checkpoint.exists():
            trainer.restore(checkpoint)
        task, saved_at = bar.add_task("Training", total=steps, completed=trainer.step), time.monotonic()
        while trainer.step < steps:
            loss = trainer.train_step()
            bar.update(task, advance=1, description=f"Training, loss {loss:.2f}")
            if trainer.step == steps or time.monotonic() - saved_at > SAVE_EVERY:
                trainer.save(checkpoint)
                saved_at = time.monotonic()
                report(f"Step {trainer.step}: loss {loss:.2f}, held-out chain length {trainer.validate():.2f}")
        parameters = {**trainer.parameters, "fc.weight": trainer.parameters["fc.weight"] * corpus.feature_scales}
        export_pair(out, parameters, sizes, target, taps, mask_token, bits)
