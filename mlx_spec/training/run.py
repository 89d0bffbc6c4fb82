"""A training run's folder: what was asked for, and how far it has got."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.progress import Progress

from mlx_spec.chat.prompt_files import Prompt
from mlx_spec.chat.template import prompt_tokens, user_turn
from mlx_spec.engine.settings import Settings
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json, write_json, write_record
from mlx_spec.targets.decoder import Decoder
from mlx_spec.training.corpus import reply_path, write_prompts, write_replies

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DataPlan:
    """All that the replies depend on. A folder is resumed only with the same plan."""

    model: str
    prompts: str  # a digest of the user's
    replies: int
    max_tokens: int
    seed: int


def digest(prompts: Sequence[Prompt]) -> str:
    return hashlib.sha256(json.dumps([prompt.messages for prompt in prompts]).encode()).hexdigest()[:16]


@contextmanager
def claim_folder(out: Path, plan: DataPlan) -> Iterator[Path]:
    """The folder inside `out` for the work in progress. Refuses an `out` that holds anything else."""
    record = out / "training" / "run.json"
    if record.exists():
        saved = read_json(record)
        if saved.get("format_version") != FORMAT_VERSION:
            raise MlxSpecError(f"{out} was started by a later mlx-spec. Upgrade it, or choose another --out.")
        if changed := [name for name, value in asdict(plan).items() if saved.get(name) != value]:
            names = ", ".join(f"--{name.replace('_', '-')}" for name in changed)
            raise MlxSpecError(f"{out} holds a run with other {names}. Repeat its command, or choose another --out.")
    elif out.exists() and (not out.is_dir() or any(_is_foreign(path) for path in out.rglob("*"))):
        raise MlxSpecError(f"{out} is not empty, and is not a training run. Choose a new folder for --out.")
    else:
        write_record(record, FORMAT_VERSION, asdict(plan))
    try:
        with FileLock(record.with_name("lock"), timeout=0):
            yield record.parent
    except Timeout:
        raise MlxSpecError(f"Another run is writing to {out}. Wait for it, or choose another --out.") from None


def _is_foreign(path: Path) -> bool:
    return path.name not in ("training", ".partial-run.json", ".DS_Store")


def tapped_layers(layers: int) -> list[int]:
    """Up to four layers, spread as z-lab spreads them. The last is never one."""
    last = max(layers - 3, 0)
    return sorted({round(min(1, last) + i * (last - min(1, last)) / 3) for i in range(4)})


def gather_replies(
    target: Decoder, tokenizer: Any, given: Sequence[Prompt], plan: DataPlan, work: Path, bar: Progress
) -> list[Path]:
    """The files of all the plan's replies, after writing those that are missing."""
    conversations = [prompt.messages for prompt in given]
    conversations += map(user_turn, _own_prompts(target, tokenizer, plan.replies - len(given), plan.seed, work, bar))
    random.Random(plan.seed).shuffle(conversations)
    paths = [reply_path(work / "replies", number) for number in range(plan.replies)]
    missing = {n: prompt_tokens(tokenizer, conversations[n]) for n, path in enumerate(paths) if not path.exists()}
    settings = Settings(plan.max_tokens, eos_ids=frozenset(tokenizer.eos_token_ids))
    task = bar.add_task("Writing replies", total=plan.replies, completed=plan.replies - len(missing))
    for _ in write_replies(target, missing, tapped_layers(len(target.layers)), settings, work / "replies"):
        bar.advance(task)
    return paths


def _own_prompts(target: Decoder, tokenizer: Any, count: int, seed: int, work: Path, bar: Progress) -> list[str]:
    path = work / "prompts.json"
    prompts = read_json(path) if path.exists() else {}
    if missing := [number for number in range(count) if str(number) not in prompts]:
        task = bar.add_task("Writing prompts", total=count, completed=len(prompts))
        for number, text in write_prompts(target, tokenizer, missing, seed):
            prompts[str(number)] = text
            if len(prompts) % 32 == 0 or len(prompts) == count:
                write_json(path, prompts)
            bar.advance(task)
    return [prompts[str(number)] for number in range(count)]
