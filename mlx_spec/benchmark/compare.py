"""Runs the arms in turn on each prompt, so that a change in the machine's load falls on all alike."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_spec.benchmark.runners import Arm, OurArm, Run, StockArm
from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.generation.api import stream_generate
from mlx_spec.generation.chat_template import prompt_tokens
from mlx_spec.generation.repetition import is_looping
from mlx_spec.progress import progress_bar

WARM_UP_TOKENS, STOCK_WARM_UP_TOKENS = 48, 2  # ours time their tree sizes in these
WARM_UP = "def mean(values):\n    return sum(values) / len(values)\n\n\ndef variance(values):"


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
    spread: float  # the standard deviation of the replies' own speeds
    speedup: float  # over plain decoding of the same prompts
    first_token_seconds: float | None  # the median
    tokens_per_pass: float
    draft_share: float | None  # of the time from the first token to the last; the rest is neither
    verify_share: float | None
    peak_memory_gb: float
    same_text: int | None  # replies that equal plain decoding's, as far as they go
    largest_logit_gap: float | None  # between the two tokens where a reply parts from plain decoding


def compare(
    plain: OurArm, others: Sequence[Arm], prompts: Sequence[ChatPrompt], max_tokens: int, seconds: float = math.inf
) -> dict[str, Any]:
    """No further prompt is begun after so many `seconds`."""
    arms, started = [plain, *others], time.monotonic()
    encoded = [prompt_tokens(plain.tokenizer, prompt.messages) for prompt in prompts]
    trials, looping = list[Trial](), list[dict[str, Any]]()
    with progress_bar() as bar:
        task = bar.add_task("Warming up", total=len(prompts) * len(arms))
        for arm in arms:
            count = STOCK_WARM_UP_TOKENS if isinstance(arm, StockArm) else min(WARM_UP_TOKENS, max_tokens)
            arm.run(plain.tokenizer.encode(WARM_UP), count)
        for number, (prompt, tokens) in enumerate(zip(prompts, encoded, strict=True)):
            if trials and time.monotonic() - started > seconds:
                break
            bar.update(task, completed=number * len(arms) + 1, description=prompt.category)
            runs = {plain.name: plain.run(tokens, max_tokens)}
            if is_looping(runs[plain.name].tokens):
                looping.append({"category": prompt.category, "prompt": number + 1})
                continue
            for arm in reversed(others) if number % 2 else others:
                if run := arm.run(tokens, max_tokens):
                    runs[arm.name] = run
                bar.advance(task)
            trials.append(Trial(prompt.category, tokens, runs))
    categories = dict.fromkeys(trial.category for trial in trials)
    rows = (_row(category, arm, plain, trials) for category in categories for arm in arms)
    return {"looping_replies": looping, "rows": [vars(row) for row in rows if row is not None]}


def _speed(runs: Sequence[Run]) -> float:
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.seconds for run in runs)


def _share(runs: Sequence[Run], name: str) -> float | None:
    parts = [getattr(run, name) for run in runs]
    return None if None in parts else sum(parts) / sum(run.seconds for run in runs)


def _row(category: str, arm: Arm, plain: OurArm, trials: Sequence[Trial]) -> Row | None:
    chosen = [t for t in trials if t.category == category and arm.name in t.runs]
    chosen = [t for t in chosen if t.runs[arm.name].seconds and t.runs[plain.name].seconds]
    if not chosen:
        return None
    runs, references = ([trial.runs[name] for trial in chosen] for name in (arm.name, plain.name))
    is_comparable = getattr(arm, "is_comparable", True)
    gaps = [gap for trial in chosen if is_comparable and (gap := _logit_gap(plain, trial, arm.name)) is not None]
    waits = [run.first_token_seconds for run in runs if run.first_token_seconds is not None]
    return Row(
        category=category,
        arm=arm.name,
        replies=len(runs),
        tokens_per_second=_speed(runs),
        spread=statistics.pstdev(_speed([run]) for run in runs),
        speedup=_speed(runs) / _speed(references),
        first_token_seconds=statistics.median(waits) if waits else None,
        tokens_per_pass=sum(len(run.tokens) - 1 for run in runs) / sum(run.passes for run in runs),
        draft_share=_share(runs, "draft_seconds"),
        verify_share=_share(runs, "verify_seconds"),
        peak_memory_gb=max(run.peak_bytes for run in runs) / 1e9,
        same_text=len(runs) - len(gaps) if is_comparable else None,
        largest_logit_gap=max(gaps, default=None),
    )


def _logit_gap(plain: OurArm, trial: Trial, arm: str) -> float | None:
    ours, theirs = trial.runs[plain.name].tokens, trial.runs[arm].tokens
    parting = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if parting is None:
        return None
    (response,) = stream_generate(plain.model, plain.tokenizer, trial.prompt + ours[:parting], 1, tree_size=1)
    return abs(float(response.logprobs[ours[parting]] - response.logprobs[theirs[parting]]))
