"""`mlx-spec train`."""

import math
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlx_spec.cli import flags as options
from mlx_spec.cli.loading import load_model
from mlx_spec.cli.terminal import note
from mlx_spec.errors import ArgumentError

START, SIZE = "Where to start", "Size of the run"


@options.taking(options.MODEL)
def train(
    out: Annotated[Path, Option(help="A new folder for the result, or that of a run to resume.")],
    prompts: options.Prompts = None,
    drafter: Annotated[
        str | None,
        Option(help="Tune this pair: a hub id, a folder or auto.", show_default="a new pair", rich_help_panel=START),
    ] = None,
    weaver: Annotated[str, Option(help="That drafter's Weaver; none for a new one.", rich_help_panel=START)] = "auto",
    weaver_only: Annotated[
        bool, Option("--weaver-only", help="Leave the drafter as it is.", rich_help_panel=START)
    ] = False,
    minutes: Annotated[float, Option(help="About how long to run.", rich_help_panel=SIZE)] = 60,
    replies: Annotated[int | None, Option(min=2, help="Replies to learn from.", rich_help_panel=SIZE)] = None,
    steps: Annotated[int | None, Option(min=1, help="Training steps.", rich_help_panel=SIZE)] = None,
    max_disk: Annotated[float, Option(help="GB that the folder never exceeds.", rich_help_panel=SIZE)] = 16,
    max_tokens: Annotated[int, Option("--max-tokens", "-m", min=2, help="The longest reply.")] = 256,
    block_size: Annotated[
        int | None, Option(min=2, max=32, help="Rows of a draft, the anchor included.", show_default="8")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Decides the prompts, their order and the first weights.")] = 0,
    drafter_bits: Annotated[int | None, Option(help="Store the result at 4 or 8 bits, not in bfloat16.")] = None,
    **flags: Any,
) -> None:
    """Train or tune a DFlash drafter and a Weaver on a model's own replies. The same command resumes."""
    flags |= {"drafter": drafter or ("auto" if weaver_only else "none"), "weaver": weaver, "lookup": False}
    if drafter_bits not in (None, 4, 8):
        raise ArgumentError(f"--drafter-bits must be 4 or 8, not {drafter_bits}.")
    for name, value in (("--minutes", minutes), ("--max-disk", max_disk)):
        if not 0 < value < math.inf:
            raise ArgumentError(f"{name} must be a number above 0, not {value}.")
    from mlx_spec.chat.prompt_files import read_prompts
    from mlx_spec.files import weights_digest
    from mlx_spec.training.model_card import TREE_SIZE
    from mlx_spec.training.pipeline import train_pair
    from mlx_spec.training.plan import Budget
    from mlx_spec.training.run import TrainingJob, TrainingRun, prompts_digest
    from mlx_spec.zoo.retired import retired_pair_of

    given = [prompt for path in prompts or () for prompt in read_prompts(path)]
    if flags["drafter"] == "auto":
        flags["drafter"] = retired_pair_of(out) or "auto"
    loaded, tokenizer = load_model(flags)
    if flags["drafter"] == "auto" and loaded.drafter is None:
        raise ArgumentError(f"{loaded.name} has no drafter of its own to start from. Name one with --drafter.")
    kept = {
        "--model": loaded.name,
        **{f"--{n.replace('_', '-')}": flags[n] for n in ("revision", "bits", "adapter_path")},
    }
    variant = " ".join(str(part) for part in kept.values() if part)
    start = weights_digest([loaded.drafter_path, loaded.weaver_path])
    run = TrainingRun(
        out, TrainingJob(variant, start, weaver_only, prompts_digest(given), max_tokens, block_size, seed)
    )
    scores = train_pair(loaded, tokenizer, given, run, Budget(minutes, replies, steps, max_disk), drafter_bits, note)
    print(f"Tokens per pass on held-out prompts, with {TREE_SIZE} nodes:")
    for score in scores:
        print(f"  {score.prompts}: {score.before:.2f} before, {score.after:.2f} after")
    kept |= {"--drafter": flags["drafter"], "--weaver": out} if weaver_only else {"--drafter": out}
    print(f"Use it with: {shlex.join(str(word) for flag in kept.items() if flag[1] for word in flag)}")
