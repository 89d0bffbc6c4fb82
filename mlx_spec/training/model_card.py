"""The model card of a trained pair. It names no local path, since it is meant for the hub."""

from pathlib import Path
from typing import NamedTuple

from mlx_spec.files import atomically
from mlx_spec.model import Model
from mlx_spec.training.initialize import TrainablePair
from mlx_spec.training.plan import Plan
from mlx_spec.training.run import TrainingJob
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.hub import Source

TREE_SIZE = 8  # at which a pair is scored


class Score(NamedTuple):
    """Tokens per pass."""

    prompts: str
    before: float
    after: float


def _public(name: str) -> str:
    path = Source(name).local
    return name.removesuffix(" (bundled)") if path is None else path.resolve().name


def write_card(out: Path, model: Model, job: TrainingJob, plan: Plan, pair: TrainablePair, scores: list[Score]) -> None:
    card, target = all_cards().get(model.name), _public(model.name)
    base = card.target.location if card else target if "/" in target else None
    kind, flags = "A DFlash drafter and a Weaver", "--drafter THIS_REPOSITORY"
    origin = f"Tuned from `{_public(model.drafter)}`" if model.drafter else "Trained"
    if job.weaver_only:
        kind, flags = "A Weaver", f"--drafter {_public(model.drafter or '')} --weaver THIS_REPOSITORY"
        origin = f"Trained for the drafter `{_public(model.drafter or '')}`, and for no other,"
    lines = [
        "---",
        "library_name: mlx",
        *([f"base_model: {base}"] if base else []),
        "tags: [speculative-decoding, dflash, weaver, mlx-spec]",
        "---",
        f"# {kind} for {target}",
        "",
        "It proposes tokens that the target then verifies, so it changes the speed of decoding and never the text.",
        "",
        "```sh",
        f"mlx-spec chat --model {target} {flags}",
        "```",
        "",
        f"{origin} with `mlx-spec train`: {plan.steps} steps on {plan.replies} of the target's own greedy replies.",
        f"It has {sum(value.size for value in pair.parameters.values()) / 1e6:.1f}M trained parameters.",
        f"Tokens per target pass on held-out prompts, greedy, with {TREE_SIZE} nodes and no lookup:",
        "",
        "| Prompts | Before | After |",
        "|---|---|---|",
        *(f"| {score.prompts} | {score.before:.2f} | {score.after:.2f} |" for score in scores),
    ]
    with atomically(out / "README.md") as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
