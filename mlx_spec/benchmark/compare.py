"""Runs the arms in turn on each prompt, so that a change in the machine's load falls on all alike."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_spec.benchmark.arms import Arm, OurArm, Run
from mlx_spec.chat.prompt_files import Prompt
from mlx_spec.chat.template import prompt_tokens
from mlx_spec.engine.repetition import is_looping
from mlx_spec.generating import stream_generate
from mlx_spec.progress import progress_bar

WARM_UP_TOKENS = 4


class Trial(NamedTuple):
    category: str
    prompt: list[int]
    runs: dict[str, Run]  # by arm


@dataclass(frozen=True)
class Row:
    category: str
    arm: str
    replies: int
    tokens_per_second: float
    speedup: float  # over plain decoding of the same prompts
    tokens_per_pass: float
    same_text: int  # replies that equal plain decoding's, as far as they go
    largest_logit_gap: float | None  # between the two tokens where a reply parts from plain decoding


def compare(plain: OurArm, others: Sequence[Arm], prompts: Sequence[Prompt], max_tokens: int) -> dict[str, Any]:
    arms, load = [plain, *others], os.getloadavg()[0]
    encoded = [prompt_tokens(plain.tokenizer, prompt.messages) for prompt in prompts]
    trials, looping = [], 0
    with progress_bar() as bar:
        task = bar.add_task("Measuring", total=len(prompts))
        for arm in arms:
            arm.run(encoded[0], WARM_UP_TOKENS)
        for prompt, tokens in zip(prompts, encoded, strict=True):
            reference = plain.run(tokens, max_tokens)
            if is_looping(reference.tokens):
                looping += 1
            else:
                runs = {arm.name: run for arm in others if (run := arm.run(tokens, max_tokens))}
                trials.append(Trial(prompt.category, tokens, {plain.name: reference, **runs}))
            bar.advance(task)
    categories = dict.fromkeys(trial.category for trial in trials)
    rows = (_row(category, arm.name, plain, trials) for category in categories for arm in arms)
    return {
        "machine": {"system": platform.platform(), "cores": os.cpu_count(), "load_at_start": load},
        "model": plain.model.name,
        **{name: getattr(plain.model, name) for name in ("drafter", "weaver", "backend")},
        "max_tokens": max_tokens,
        "looping_replies_left_out": looping,
        "rows": [vars(row) for row in rows if row is not None],
    }


def _speed(runs: Sequence[Run]) -> float:
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.seconds for run in runs)


def _row(category: str, arm: str, plain: OurArm, trials: Sequence[Trial]) -> Row | None:
    chosen = [t for t in trials if t.category == category and arm in t.runs]
    chosen = [t for t in chosen if t.runs[arm].passes and t.runs[plain.name].passes]
    if not chosen:
        return None
    runs, references = ([trial.runs[name] for trial in chosen] for name in (arm, plain.name))
    gaps = [gap for trial in chosen if (gap := _logit_gap(plain, trial, arm)) is not None]
    return Row(
        category=category,
        arm=arm,
        replies=len(runs),
        tokens_per_second=_speed(runs),
        speedup=_speed(runs) / _speed(references),
        tokens_per_pass=sum(len(run.tokens) - 1 for run in runs) / sum(run.passes for run in runs),
        same_text=len(runs) - len(gaps),
        largest_logit_gap=max(gaps, default=None),
    )


def _logit_gap(plain: OurArm, trial: Trial, arm: str) -> float | None:
    ours, theirs = trial.runs[plain.name].tokens, trial.runs[arm].tokens
    parting = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if parting is None:
        return None
    (response,) = stream_generate(plain.model, plain.tokenizer, trial.prompt + ours[:parting], 1, tree_size=1)
    return abs(float(response.logprobs[ours[parting]] - response.logprobs[theirs[parting]]))
