"""Writes and reads the training data: the target's own replies, with the hidden states that it had meanwhile."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.drafters.proposal import without_drafter
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.protocols import DraftInput, PendingDraft
from mlx_spec.engine.state import SequenceState, common_prefix_length
from mlx_spec.files import write_safetensors
from mlx_spec.generation.chat_template import PLACEHOLDER, Message, prompt_tokens, user_turn
from mlx_spec.generation.options import GenerationOptions
from mlx_spec.generation.repetition import SPAN, is_looping
from mlx_spec.generation.request import Request
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.model import Model
from mlx_spec.training.prompts import Task, follow_up, follow_up_name

BATCH_SIZE = 32  # the most replies that are written at once
BATCH_BYTES = 1.5e9  # the memory that their KV caches and recorded hidden states may take
PREFILL_STEP = 128
SOFT_LABELS = 8  # So many of the target's likeliest tokens are stored for each position of a reply.
WRITTEN_PROMPT_TOKENS = 56  # the most that the target adds to an opener when it writes a prompt
KEPT_PROMPT_TOKENS = 256  # Only the last so many tokens of a prompt are stored.


class StoredReply(NamedTuple):
    """One reply's file. The fields' names are those of its arrays."""

    tokens: np.ndarray  # [T]: the end of the prompt, and then the reply
    # [T - 1, (target layer ids + 1) * hidden size]: the auxiliary hidden states, and then the final hidden state.
    # It is loaded from the file when it is first evaluated.
    states: mx.array
    label_ids: np.ndarray  # [reply length, SOFT_LABELS]: the target's likeliest tokens, the likeliest first
    label_logprobs: np.ndarray  # shaped like `label_ids`

    @classmethod
    def read(cls, path: Path) -> "StoredReply":
        arrays = mx.load(str(path))
        assert isinstance(arrays, dict)
        return cls(
            tokens=np.array(arrays["tokens"]),
            states=arrays["states"],
            label_ids=np.array(arrays["label_ids"]),
            label_logprobs=np.array(arrays["label_logprobs"]),
        )

    @property
    def length(self) -> int:
        """The number of tokens in the reply, without its prompt."""
        return len(self.label_ids)

    @property
    def start(self) -> int:
        """The index in `tokens` of the reply's first token."""
        return len(self.tokens) - self.length


def max_reply_bytes(aux_layers: int, hidden_size: int, max_tokens: int) -> int:
    """Return the size that no reply's file exceeds, if the outputs of `aux_layers` of the target's layers are kept."""
    header_bytes = 1000
    state_bytes = 2 * (aux_layers + 1) * hidden_size  # bfloat16
    token_bytes = 4
    label_bytes = 8 * SOFT_LABELS  # an id and a log-probability each
    return header_bytes + (KEPT_PROMPT_TOKENS + max_tokens) * (state_bytes + token_bytes + label_bytes)


@dataclass
class Recorder:
    """A drafter that proposes nothing, and keeps the hidden states that it observes. It is also its own draft state.

    Attributes:
        states: The hidden states of each pass.
        labels: The ids and log-probabilities of each generated token's soft labels. `ReplyWriter` appends them.
    """

    target_layer_ids: Sequence[int]
    states: list[mx.array] = field(default_factory=list)
    labels: list[tuple[mx.array, mx.array]] = field(default_factory=list)

    def start(self) -> "Recorder":
        return self.fork()

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.states)

    @property
    def is_in_prompt(self) -> bool:
        """Whether the hidden states that `observe` is given now are those of the prompt.

        `ReplyWriter` appends to `labels` when a token is generated, which is before the pass that gave the token is
        observed. The prompt's last chunk gives the first token, so that chunk arrives with one entry in `labels`.
        """
        return len(self.labels) <= 1

    def fork(self) -> "Recorder":
        return Recorder(self.target_layer_ids, list(self.states))

    def rewind(self, length: int) -> None:
        raise NotImplementedError("A recording cannot be rewound.")

    def observe(self, aux_hidden: mx.array, final_hidden: mx.array) -> None:
        self.states.append(mx.concatenate([aux_hidden, final_hidden], axis=1).astype(mx.bfloat16))
        if self.is_in_prompt and sum(chunk.shape[0] for chunk in self.states[1:]) >= KEPT_PROMPT_TOKENS:
            del self.states[0]  # The later chunks hold all of the prompt that will be stored.
        mx.async_eval(self.states[-1], self.labels[-1:])

    def submit(self, inputs: Sequence[DraftInput]) -> list[PendingDraft]:
        return [without_drafter(part) for part in inputs]


def reply_paths(folder: Path, tasks: Iterable[Task]) -> list[Path]:
    """Return the file of each task's reply, and after it that of its follow-up if it has one."""
    paths = []
    for task in tasks:
        paths.append(_reply_path(folder, task))
        if task.has_follow_up:
            paths.append(_follow_up_path(folder, task))
    return paths


def _reply_path(folder: Path, task: Task) -> Path:
    return folder / f"{task.name}.safetensors"


def _follow_up_path(folder: Path, task: Task) -> Path:
    return folder / f"{follow_up_name(task.name)}.safetensors"


class _Stage(Enum):
    """What the target writes for a task. The stages come in this order, and each is one request."""

    PROMPT = auto()  # It completes the task's opener, and nothing is stored. A user's prompt skips this stage.
    REPLY = auto()  # It answers the prompt, and the reply is stored.
    FOLLOW_UP = auto()  # If the task has a follow-up, it answers a prompt that quotes the reply. That is stored too.


class _Assignment(NamedTuple):
    """One stage of one task."""

    task: Task
    stage: _Stage


def _first_stage(task: Task, folder: Path) -> _Stage:
    """Return the stage at which an unfinished task starts. A run that was stopped may have stored its reply."""
    if _reply_path(folder, task).exists():
        return _Stage.FOLLOW_UP
    if task.messages is not None:
        return _Stage.REPLY
    return _Stage.PROMPT


class ReplyWriter:
    """Has the target write replies in batches, and stores each with its hidden states.

    Attributes:
        position_bytes: The memory that one position of a running reply takes.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: TokenizerWrapper,
        target_layer_ids: Sequence[int],
        max_tokens: int,
        seed: int,
        temperature: float = 0.0,
    ) -> None:
        """Prepare to write replies.

        Args:
            model: The target. Its own drafter is not used.
            tokenizer: Its tokenizer.
            target_layer_ids: The layers whose outputs are stored.
            max_tokens: The greatest length of a reply.
            seed: Decides the prompts that the target writes, and the follow-up tasks.
            temperature: The replies' sampling temperature. They are sampled with the seed 0.
        """
        # Without a context length, a follow-up task that has grown too long cannot end a whole run with an error.
        self._model = replace(model, trained_drafter=Recorder(target_layer_ids), lookup=False, context_length=None)
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._seed = seed
        self._temperature = temperature
        self._opening = tokenizer.decode(prompt_tokens(tokenizer, user_turn(PLACEHOLDER))).partition(PLACEHOLDER)[0]
        self._shared_state = self._prefill_shared_prefix()
        self.position_bytes = self._measure_position()

    def _prefill_shared_prefix(self) -> SequenceState:
        """Prefill what the chat template puts before every user's message, so that this is done only once."""
        one, other = (prompt_tokens(self._tokenizer, user_turn(text)) for text in ("a", "1"))
        shared = one[: common_prefix_length(one, other)]
        state = SequenceState(self._model.target, self._model.default_drafter)
        prefill(self._model.target, state, shared[:-1], PREFILL_STEP)
        return state

    def _measure_position(self) -> float:
        """Return the memory that a position takes, with its share of any recurrent state."""
        before = mx.get_active_memory()
        state = SequenceState(self._model.target, self._model.default_drafter)
        prefill(self._model.target, state, [0] * PREFILL_STEP, PREFILL_STEP)
        mx.synchronize()
        return max(mx.get_active_memory() - before, 0) / PREFILL_STEP

    def write(self, tasks: Sequence[Task], folder: Path, on_reply: Callable[[], None]) -> None:
        """Write the replies to `tasks` that are missing from `folder`, and call `on_reply` after each.

        Each task goes through the stages of `_Stage`, and many tasks run at once.
        """
        unfinished = [task for task in tasks if not all(map(Path.exists, reply_paths(folder, [task])))]
        # This is a stack: its last entry starts next.
        waiting = [_Assignment(task, _first_stage(task, folder)) for task in reversed(unfinished)]
        # Nobody waits for these replies, so prefill is not rationed.
        scheduler = Scheduler(
            self._model,
            max_running=BATCH_SIZE,
            max_prefilling=BATCH_SIZE,
            find_prefix=self._find_prefix,
            prefill_budget=BATCH_SIZE * PREFILL_STEP,
        )
        running: dict[Request, _Assignment] = {}

        def submit(request: Request, assignment: _Assignment) -> None:
            running[request] = assignment
            scheduler.add(request)

        while waiting or running:
            while waiting and self._has_room(list(running)):
                assignment = waiting.pop()
                submit(self._request_for(assignment, folder), assignment)
            for request, response in scheduler.step():
                if running[request].stage is not _Stage.PROMPT:
                    self._record(request, response)
            for request in scheduler.finished():
                request.raise_if_failed()
                scheduler.remove(request)
                task, stage = running.pop(request)
                if stage is _Stage.PROMPT:
                    # The written prompt is not stored, so its reply does not wait: it takes this request's place.
                    prompt = task.opener + self._decode(request.sequence.tokens[len(request.prompt) :])
                    submit(self._reply_request(user_turn(prompt.strip())), _Assignment(task, _Stage.REPLY))
                elif stage is _Stage.REPLY:
                    self._save(request, _reply_path(folder, task))
                    on_reply()
                    if task.has_follow_up:
                        waiting.append(_Assignment(task, _Stage.FOLLOW_UP))
                else:
                    self._save(request, _follow_up_path(folder, task))
                    on_reply()

    def _has_room(self, requests: list[Request]) -> bool:
        positions = sum(len(request.prompt) + self._max_tokens for request in requests)
        return len(requests) < BATCH_SIZE and positions * self.position_bytes < BATCH_BYTES

    def _find_prefix(self, request: Request) -> SequenceState | None:
        """Return a copy of the shared prefix if the prompt starts with all of it. A recording cannot be rewound."""
        if request.reusable(self._shared_state) < len(self._shared_state.tokens):
            return None
        return self._shared_state.fork()

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _request_for(self, assignment: _Assignment, folder: Path) -> Request:
        """Return the request for an assignment that was waiting."""
        task, stage = assignment
        rng = random.Random(f"{self._seed}:{task.name}:text")
        if stage is _Stage.PROMPT:
            tokens = self._tokenizer.encode(self._opening + task.opener, add_special_tokens=False)
            sampling: GenerationOptions = {"temperature": 1.0, "min_p": 0.02, "seed": rng.getrandbits(64)}
            return self._request(tokens, WRITTEN_PROMPT_TOKENS, sampling)
        if stage is _Stage.REPLY:
            assert task.messages is not None  # Only the reply to a user's prompt ever waits.
            return self._reply_request(task.messages)
        reply = StoredReply.read(_reply_path(folder, task))
        prompt = follow_up(self._decode(reply.tokens[reply.start :].tolist()), rng)
        return self._reply_request(user_turn(prompt))

    def _reply_request(self, messages: list[Message]) -> Request:
        prompt = prompt_tokens(self._tokenizer, messages)
        return self._request(prompt, self._max_tokens, {"temperature": self._temperature, "seed": 0})

    def _request(self, prompt: list[int], max_tokens: int, sampling: GenerationOptions) -> Request:
        if not prompt:  # A model without a chat template has nothing before the user's message.
            prompt = [self._tokenizer.eos_token_id]
        options: GenerationOptions = {**sampling, "tree_size": 1, "prefill_step_size": PREFILL_STEP}
        return Request(self._model, self._tokenizer, prompt, max_tokens, options)

    def _record(self, request: Request, response: GenerationResponse) -> None:
        """Keep the target's likeliest tokens as soft labels, and stop a reply that has fallen into a loop."""
        sampled = response._sampled
        labels = self._model.target.backend.top_k(sampled.logits[sampled.row][None], SOFT_LABELS)
        _recorder_of(request).labels.append(labels)
        if response.generation_tokens % SPAN == 0 and is_looping(request.sequence.tokens[len(request.prompt) :]):
            request.stop()

    def _save(self, request: Request, path: Path) -> None:
        recorder = _recorder_of(request)
        kept = min(len(request.prompt), KEPT_PROMPT_TOKENS) + request.sequence.generated
        states = mx.concatenate(recorder.states)
        arrays = {
            "tokens": mx.array(request.sequence.tokens[-kept:]),
            "states": states[states.shape[0] - kept + 1 :],  # The last token has no hidden state.
            "label_ids": mx.concatenate([ids for ids, _ in recorder.labels]),
            "label_logprobs": mx.concatenate([logprobs for _, logprobs in recorder.labels]),
        }
        write_safetensors(path, arrays)


def _recorder_of(request: Request) -> Recorder:
    recorder = request.sequence.state.draft_state
    assert isinstance(recorder, Recorder)
    return recorder
