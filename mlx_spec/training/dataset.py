"""The target's own greedy replies, with the hidden states that it had while it wrote them."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.engine.loop import advance, prefill
from mlx_spec.engine.protocols import DraftRequest, Target
from mlx_spec.engine.sequence import Generation, SampledToken
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.files import write_safetensors
from mlx_spec.generation.chat_template import Message, prompt_tokens, user_turn
from mlx_spec.generation.repetition import SPAN, is_looping
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.training.prompts import Task, follow_up, follow_up_name

BATCH, BATCH_BYTES = 32, 1.5e9  # replies that are written at once, and the memory that their caches may take
PREFILL_STEP = 128
SOFT_LABELS = 8
WRITTEN_PROMPT_TOKENS = 56
KEPT_PROMPT_TOKENS = 256  # the end of a prompt whose states are stored


class StoredReply(NamedTuple):
    tokens: np.ndarray  # [T]: the end of the prompt, and the reply
    states: mx.array  # [T - 1, (taps + 1) * H]: the taps, and then the final state. It is read when first used.
    label_ids: np.ndarray  # [reply, SOFT_LABELS]: the target's likeliest tokens, its pick first
    label_logprobs: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "StoredReply":
        arrays: Any = mx.load(str(path))
        return cls._make(arrays[name] if name == "states" else np.array(arrays[name]) for name in cls._fields)

    @property
    def first(self) -> int:
        """Where the reply starts."""
        return len(self.tokens) - len(self.label_ids)


def most_bytes(taps: int, hidden: int, max_tokens: int) -> int:
    """The size that no reply's file exceeds."""
    return 1000 + (KEPT_PROMPT_TOKENS + max_tokens) * (2 * (taps + 1) * hidden + 4 + 8 * SOFT_LABELS)


@dataclass
class Recorder:
    """A drafter that proposes nothing and keeps what it is shown."""

    target_layer_ids: Sequence[int]
    states: list[mx.array] = field(default_factory=list)
    labels: list[tuple[mx.array, mx.array]] = field(default_factory=list)

    def start(self) -> "Recorder":
        return self.fork()

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.states)

    def fork(self) -> "Recorder":
        return Recorder(self.target_layer_ids, list(self.states))

    def rewind(self, length: int) -> None:
        raise NotImplementedError("A recording is never cut short.")

    def observe(self, features: mx.array, final: mx.array) -> None:
        self.states.append(mx.concatenate([features, final], axis=1).astype(mx.bfloat16))
        if not self.labels[1:] and sum(part.shape[0] for part in self.states[1:]) >= KEPT_PROMPT_TOKENS:
            del self.states[0]
        mx.async_eval(self.states[-1], self.labels[-1:])

    def propose(self, tokens: Sequence[int], wanted: DraftRequest) -> Tree:
        return Tree.chain(tokens[-1:])


def reply_paths(folder: Path, tasks: Iterable[Task]) -> list[Path]:
    names = (name for task in tasks for name in (task.name, follow_up_name(task.name))[: 1 + task.followed])
    return [folder / f"{name}.safetensors" for name in names]


class _Job(NamedTuple):
    task: Task
    generation: Generation
    is_reply: bool  # or else the target is writing the prompt


class ReplyWriter:
    def __init__(
        self, target: Target, tokenizer: Any, target_layer_ids: Sequence[int], max_tokens: int, seed: int
    ) -> None:
        self._target, self._tokenizer, self._seed = target, tokenizer, seed
        self._settings = SequenceSettings(
            max_tokens, eos_ids=frozenset(tokenizer.eos_token_ids), prefill_step_size=PREFILL_STEP
        )
        marker = "\ue000"
        self._opening = tokenizer.decode(prompt_tokens(tokenizer, user_turn(marker))).partition(marker)[0]
        # What every prompt starts with is read once.
        self._blank, self._opened = (SequenceState(target, Recorder(target_layer_ids)) for _ in range(2))
        pairs = zip(*(prompt_tokens(tokenizer, user_turn(text)) for text in ("a", "1")), strict=False)
        shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        prefill(target, self._opened, shared[:-1], PREFILL_STEP)
        self.position_bytes = self._measure_position()

    def _measure_position(self) -> float:
        """The memory that a position takes, with its share of any recurrent state."""
        before, context = mx.get_active_memory(), self._blank.fork()
        prefill(self._target, context, [0] * PREFILL_STEP, PREFILL_STEP)
        mx.synchronize()
        return max(mx.get_active_memory() - before, 0) / PREFILL_STEP

    def write(self, tasks: Sequence[Task], folder: Path, on_reply: Callable[[], None]) -> None:
        """Save the replies that are missing from `folder`."""
        waiting = [task for task in reversed(tasks) if not all(map(Path.exists, reply_paths(folder, [task])))]
        running: list[_Job] = []
        while waiting or running:
            while waiting and len(running) < BATCH and sum(map(self._most_bytes, running)) < BATCH_BYTES:
                running.append(self._start(waiting.pop(), folder))
            replies = {job.generation for job in running if job.is_reply}
            for generation, pick in advance(self._target, [job.generation for job in running]):
                if generation in replies:
                    self._record(generation, pick)
            for job in [job for job in running if job.generation.finish_reason]:
                if job.generation.error is not None:
                    raise job.generation.error
                running.remove(job)
                if not job.is_reply:
                    prompt = job.task.opener + self._decode(job.generation.tokens[job.generation.prompt_length :])
                    running.append(self._answer(job.task, user_turn(prompt.strip())))
                    continue
                self._save(job.generation, reply_paths(folder, [job.task])[0])
                on_reply()
                if job.task.followed:
                    waiting.append(job.task)

    def _most_bytes(self, job: _Job) -> float:
        return (job.generation.prompt_length + self._settings.max_tokens) * self.position_bytes

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _start(self, task: Task, folder: Path) -> _Job:
        rng = random.Random(f"{self._seed}:{task.name}:text")
        if (path := reply_paths(folder, [task])[0]).exists():
            reply = StoredReply.read(path)
            request = follow_up(self._decode(reply.tokens[reply.first :].tolist()), rng)
            return self._answer(Task(follow_up_name(task.name)), user_turn(request))
        if task.messages is not None:
            return self._answer(task, task.messages)
        tokens = self._tokenizer.encode(self._opening + task.opener, add_special_tokens=False)
        sampling = SamplingParams(temperature=1.0, min_p=0.02, seed=rng.getrandbits(64))
        settings = replace(self._settings, max_tokens=WRITTEN_PROMPT_TOKENS, sampling=sampling)
        return _Job(task, self._generation(tokens, settings), is_reply=False)

    def _answer(self, task: Task, messages: list[Message]) -> _Job:
        return _Job(task, self._generation(prompt_tokens(self._tokenizer, messages), self._settings), is_reply=True)

    def _generation(self, prompt: list[int], settings: SequenceSettings) -> Generation:
        prompt = prompt or [self._tokenizer.eos_token_id]
        context = self._opened if self._opened.reusable(prompt) == len(self._opened.tokens) else self._blank
        return Generation(context.fork(), prompt, settings, self._target.backend)

    def _record(self, generation: Generation, pick: SampledToken) -> None:
        recorder: Any = generation.context.draft
        recorder.labels.append(self._target.backend.top_k(pick.logits[pick.row][None], SOFT_LABELS))
        if generation.generated % SPAN == 0 and is_looping(generation.tokens[generation.prompt_length :]):
            generation.finish_reason = "stop"

    def _save(self, generation: Generation, path: Path) -> None:
        recorder: Any = generation.context.draft
        kept = min(generation.prompt_length, KEPT_PROMPT_TOKENS) + generation.generated
        ids, logprobs = (mx.concatenate(list(column)) for column in zip(*recorder.labels, strict=True))
        states = mx.concatenate(recorder.states)
        arrays = {"tokens": mx.array(generation.tokens[-kept:]), "states": states[states.shape[0] - kept + 1 :]}
        write_safetensors(path, {**arrays, "label_ids": ids, "label_logprobs": logprobs})
