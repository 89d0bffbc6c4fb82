"""`mlx-spec train`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from mlx_spec.cli import options
from mlx_spec.cli.terminal import note
from mlx_spec.errors import ArgumentError


def train(
    out: Annotated[Path, Option(help="A new folder for the pair, or that of a run to resume.")],
    prompts: options.Prompts = None,
    replies: Annotated[
        int, Option(min=2, help="Replies to learn from. The model writes the prompts that --prompts leaves open.")
    ] = 2400,
    max_tokens: Annotated[int, Option("--max-tokens", "-m", min=2, help="The longest reply.")] = 256,
    steps: Annotated[int, Option(min=1, help="Training steps.")] = 1000,
    seed: Annotated[int, Option(min=0, help="Decides the prompts, their order and the first weights.")] = 0,
    drafter_bits: Annotated[int | None, Option(help="Store the pair at 4 or 8 bits, not in bfloat16.")] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    bits: options.Bits = None,
    backend: options.Backend = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Train a DFlash drafter and a Weaver on a model's own replies. The same command resumes."""
    flags = dict(locals())
    if drafter_bits not in (None, 4, 8):
        raise ArgumentError(f"--drafter-bits must be 4 or 8, not {drafter_bits}.")
    from mlx_spec.chat.prompt_files import read_prompts
    from mlx_spec.training.pair import train_pair
    from mlx_spec.training.run import DataPlan, digest

    given = [prompt for path in prompts or () for prompt in read_prompts(path)]
    loaded, tokenizer = options.load_model({**flags, "drafter": "none", "lookup": False})
    variant = " ".join(str(part) for part in (loaded.name, revision, bits) if part)
    plan = DataPlan(variant, digest(given), replies, max_tokens, seed)
    train_pair(loaded, tokenizer, given, plan, steps, out, drafter_bits, note)
    print(f"Use the pair with: {shlex.join(['--model', loaded.name, '--drafter', str(out)])}")
