"""Runs the arms of a benchmark on the same prompts, and sums up their runs.

The arms take turns on each prompt, so that a change in the machine's load affects all of them alike.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from mlx_spec.benchmark.arms import Arm, MlxLmArm, OurArm, Run
from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.engine.state import common_prefix_length
from mlx_spec.generation.api import stream_generate
from mlx_spec.generation.chat_template import prompt_tokens
from mlx_spec.generation.repetition import is_looping
from mlx_spec.progress import progress_bar
from mlx_spec.zoo.machine import GB

WARM_UP_PROMPT = "def mean(values):\n    return sum(values) / len(values)\n\n\ndef variance(values):"
WARM_UP_TOKENS = 48  # Our arms use these to time their tree sizes.
MLX_LM_WARM_UP_TOKENS = 2


class PromptRuns(NamedTuple):
    """One prompt, and the run of each arm that replied to it, by the arm's name."""

    category: str
    prompt: list[int]
    runs: dict[str, Run]


@dataclass(frozen=True)
class ReportRow:
    """The figures of one arm on one category of prompts. The names of the fields are the keys in the JSON report.

    Attributes:
        replies: The number of replies that the figures come from.
        tokens_per_second: The speed of decoding, from the first token to the last, over all those replies.
        spread: The standard deviation of the speeds of the single replies.
        speedup: The speed, divided by that of plain decoding on the same prompts.
        first_token_seconds: The median time to the first token, or None if the arm did not do its own prefill.
        draft_share: The share of the decoding time that went to drafting, or None if the arm does not report it.
        verify_share: Likewise for the target's passes. The two shares leave some time that went to neither.
        peak_memory_gb: The largest peak of MLX's memory in any of the replies.
        same_text: The number of replies that equal plain decoding's up to the end of the shorter of the two. It is
            None if the arm samples with other noise than ours.
        largest_logit_gap: Where a reply first differs from plain decoding's, the two tokens' logits are some distance
            apart. This is the largest such distance, or None if no reply differs.
    """

    category: str
    arm: str
    replies: int
    tokens_per_second: float
    spread: float
    speedup: float
    first_token_seconds: float | None
    tokens_per_pass: float
    draft_share: float | None
    verify_share: float | None
    peak_memory_gb: float
    same_text: int | None
    largest_logit_gap: float | None


def compare(
    plain: OurArm, others: Sequence[Arm], prompts: Sequence[ChatPrompt], max_tokens: int, seconds: float = math.inf
) -> dict[str, Any]:
    """Warm all arms up, and then time them on each prompt.

    Args:
        plain: Our plain decoding, which gives the reference speed and the reference text.
        others: The arms to compare with it.
        prompts: The prompts. One is left out if its plain reply loops, because loops flatter any drafter.
        max_tokens: The greatest length of a reply.
        seconds: After this time no further prompt is begun, provided that one has been measured.

    Returns:
        Two fields of the JSON report. `rows` has a `ReportRow`, as a dictionary, for each category and arm.
        `looping_replies` has the category and the number, counted from 1, of each prompt that was left out.
    """
    arms = [plain, *others]
    started = time.monotonic()
    encoded = [prompt_tokens(plain.tokenizer, prompt.messages) for prompt in prompts]
    measured: list[PromptRuns] = []
    looping = []
    with progress_bar() as bar:
        task = bar.add_task("Warming up", total=len(prompts) * len(arms))
        _warm_up(arms, plain.tokenizer.encode(WARM_UP_PROMPT), max_tokens)
        for index, (prompt, tokens) in enumerate(zip(prompts, encoded, strict=True)):
            if measured and time.monotonic() - started > seconds:
                break
            bar.update(task, completed=index * len(arms) + 1, description=prompt.category)
            plain_run = plain.run(tokens, max_tokens)
            if is_looping(plain_run.tokens):
                looping.append({"category": prompt.category, "prompt": index + 1})
                continue
            runs = {plain.name: plain_run}
            # The order alternates, so that no arm always runs first or last.
            order = others if index % 2 == 0 else others[::-1]
            for arm in order:
                run = arm.run(tokens, max_tokens)
                if run is not None:
                    runs[arm.name] = run
                bar.advance(task)
            measured.append(PromptRuns(prompt.category, tokens, runs))
    rows = _report_rows(plain, arms, measured)
    return {"looping_replies": looping, "rows": [asdict(row) for row in rows]}


def _warm_up(arms: Sequence[Arm], prompt: list[int], max_tokens: int) -> None:
    for arm in arms:
        if isinstance(arm, MlxLmArm):
            arm.run(prompt, MLX_LM_WARM_UP_TOKENS)
        else:
            arm.run(prompt, min(WARM_UP_TOKENS, max_tokens))


def _report_rows(plain: OurArm, arms: Sequence[Arm], measured: Sequence[PromptRuns]) -> list[ReportRow]:
    """Return a row for each category and each arm that has a timed reply in that category."""
    by_category: dict[str, list[PromptRuns]] = {}
    for result in measured:
        by_category.setdefault(result.category, []).append(result)
    rows = []
    for category, results in by_category.items():
        for arm in arms:
            timed = [result for result in results if _is_timed(result, arm) and _is_timed(result, plain)]
            if timed:
                rows.append(_report_row(category, arm, plain, timed))
    return rows


def _is_timed(result: PromptRuns, arm: Arm) -> bool:
    """Return whether `arm` has a speed on this prompt. A reply of a single token has none."""
    return arm.name in result.runs and result.runs[arm.name].seconds > 0


def _report_row(category: str, arm: Arm, plain: OurArm, results: Sequence[PromptRuns]) -> ReportRow:
    runs = [result.runs[arm.name] for result in results]
    plain_runs = [result.runs[plain.name] for result in results]
    waits = [run.first_token_seconds for run in runs if run.first_token_seconds is not None]
    gaps = _logit_gaps(plain, arm, results) if arm.is_comparable else []
    return ReportRow(
        category=category,
        arm=arm.name,
        replies=len(runs),
        tokens_per_second=_speed(runs),
        spread=statistics.pstdev(_speed([run]) for run in runs),
        speedup=_speed(runs) / _speed(plain_runs),
        first_token_seconds=statistics.median(waits) if waits else None,
        tokens_per_pass=sum(run.decoded_tokens for run in runs) / sum(run.passes for run in runs),
        draft_share=_share_of_time([run.draft_seconds for run in runs], runs),
        verify_share=_share_of_time([run.verify_seconds for run in runs], runs),
        peak_memory_gb=max(run.peak_bytes for run in runs) / GB,
        same_text=len(runs) - len(gaps) if arm.is_comparable else None,
        largest_logit_gap=max(gaps, default=None),
    )


def _speed(runs: Sequence[Run]) -> float:
    return sum(run.decoded_tokens for run in runs) / sum(run.seconds for run in runs)


def _share_of_time(seconds: Sequence[float | None], runs: Sequence[Run]) -> float | None:
    """Return the sum of `seconds` as a share of the runs' decoding time, or None if any of them is unknown."""
    known = [value for value in seconds if value is not None]
    if len(known) < len(seconds):
        return None
    return sum(known) / sum(run.seconds for run in runs)


def _logit_gaps(plain: OurArm, arm: Arm, results: Sequence[PromptRuns]) -> list[float]:
    """For each reply of `arm` that differs from plain decoding's, return how far apart the two tokens' logits are.

    The logits are ours, at the first position that differs. A small gap means that the two tokens were almost tied,
    so that rounding can explain the difference.
    """
    gaps = []
    for result in results:
        expected = result.runs[plain.name].tokens
        actual = result.runs[arm.name].tokens
        shared = common_prefix_length(expected, actual)
        if shared == min(len(expected), len(actual)):
            continue
        prompt = result.prompt + expected[:shared]
        (response,) = stream_generate(plain.model, plain.tokenizer, prompt, max_tokens=1, tree_size=1)
        gap = response.logprobs[expected[shared]] - response.logprobs[actual[shared]]
        gaps.append(abs(float(gap)))
    return gaps
