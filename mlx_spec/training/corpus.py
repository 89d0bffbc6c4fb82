"""The target's own greedy replies, with the hidden states that it had while it wrote them."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.chat.template import prompt_tokens, user_turn
from mlx_spec.engine.context import Context
from mlx_spec.engine.generation import Generation, Pick
from mlx_spec.engine.loop import advance
from mlx_spec.engine.protocols import Wanted
from mlx_spec.engine.repetition import SPAN, is_looping
from mlx_spec.engine.settings import Settings
from mlx_spec.engine.tree import Tree
from mlx_spec.files import write_safetensors
from mlx_spec.kernels.sampling import Sampling
from mlx_spec.targets.decoder import Decoder

BATCH = 32
SOFT_LABELS = 8
MAX_PROMPT_TOKENS = 64  # of a prompt that the target writes
# The target goes on from these. Left to itself it writes few requests for code, where drafting gains most.
OPENERS = (
    *("", "", "Explain", "What", "How", "Write a", "Can you"),
    *("Write a Python function that", "Write a function to", "Implement", "Create a Python program that"),
)


@dataclass
class Recorder:
    """A drafter that proposes nothing and keeps what it is shown."""

    taps: Sequence[int]
    states: list[mx.array] = field(default_factory=list)
    labels: list[tuple[mx.array, mx.array]] = field(default_factory=list)

    def start(self) -> "Recorder":
        return self

    def observe(self, features: mx.array, final: mx.array) -> None:
        self.states.append(mx.concatenate([features, final], axis=1).astype(mx.bfloat16))
        mx.async_eval(self.states[-1], self.labels[-1:])

    def propose(self, tokens: Sequence[int], wanted: Wanted) -> Tree:
        return Tree.chain(tokens[-1:])


def _run_batched(
    target: Decoder, jobs: Iterator[tuple[int, Generation]], on_pick: Callable[[Generation, Pick], None]
) -> Iterator[tuple[int, Generation]]:
    """Keeps `BATCH` generations going, and yields each as it ends."""
    running: list[tuple[int, Generation]] = []
    while running := running + list(islice(jobs, BATCH - len(running))):
        for generation, pick in advance(target, [generation for _, generation in running]):
            on_pick(generation, pick)
        yield from (job for job in running if job[1].finish_reason)
        running = [job for job in running if not job[1].finish_reason]


def write_prompts(target: Decoder, tokenizer: Any, numbers: Iterable[int], seed: int) -> Iterator[tuple[int, str]]:
    """Opens a user's turn and lets the target fill it in."""
    marker = "\ue000"
    opening = tokenizer.decode(prompt_tokens(tokenizer, user_turn(marker))).partition(marker)[0]
    openers: dict[int, str] = {}

    def start(number: int) -> tuple[int, Generation]:
        rng = random.Random(f"{seed}:{number}")
        openers[number] = rng.choice(OPENERS)
        tokens = tokenizer.encode(opening + openers[number], add_special_tokens=False)
        sampling = Sampling(temperature=1.0, min_p=0.02, seed=rng.getrandbits(64))
        settings = Settings(MAX_PROMPT_TOKENS, sampling=sampling, eos_ids=frozenset(tokenizer.eos_token_ids))
        return number, Generation(Context(target, None), tokens or [tokenizer.eos_token_id], settings, target.backend)

    for number, generation in _run_batched(target, map(start, numbers), lambda *_: None):
        text = tokenizer.decode(generation.tokens[generation.prompt_length :], skip_special_tokens=True)
        yield number, (openers[number] + text).strip()


def reply_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.safetensors"


def write_replies(
    target: Decoder, prompts: dict[int, list[int]], taps: Sequence[int], settings: Settings, folder: Path
) -> Iterator[int]:
    """Saves a reply to each numbered prompt, and yields the number.

    A file has `tokens [T]`; `states [T - 1, (taps + 1) * H]`, the taps and then the final state; and for
    each token of the reply the target's likeliest `label_ids` and their `label_logprobs`.
    """
    recorders: dict[Generation, Recorder] = {}

    def start(number: int) -> tuple[int, Generation]:
        recorder = Recorder(taps)
        generation = Generation(Context(target, recorder), prompts[number], settings, target.backend)
        recorders[generation] = recorder
        return number, generation

    def record(generation: Generation, pick: Pick) -> None:
        recorders[generation].labels.append(target.backend.top_k(pick.logits[pick.row][None], SOFT_LABELS))
        if generation.generated % SPAN == 0 and is_looping(generation.tokens[generation.prompt_length :]):
            generation.finish_reason = "stop"

    for number, generation in _run_batched(target, map(start, prompts), record):
        recorder = recorders.pop(generation)
        ids, logprobs = (mx.concatenate(list(column)) for column in zip(*recorder.labels, strict=True))
        arrays = {"tokens": mx.array(generation.tokens), "states": mx.concatenate(recorder.states)}
        write_safetensors(reply_path(folder, number), {**arrays, "label_ids": ids, "label_logprobs": logprobs})
        yield number
