"""Replies that share the engine's rounds. They join and leave between two of them."""

from collections.abc import Callable, Iterator
from contextlib import closing

from mlx_spec.engine.loop import advance
from mlx_spec.engine.state import SequenceState
from mlx_spec.generation.request import Request
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.model import Model

SHARED_CHUNK = 64  # prompt tokens in a round for which others are waiting

Source = Callable[[Request], SequenceState | None]


class Scheduler:
    def __init__(self, model: Model, size: int, prompts_at_once: int, source: Source | None = None) -> None:
        """`source` finds a context that has read some of a reply's prompt. With one, all contexts are kept whole."""
        self._model, self._size, self._prompts_at_once, self._source = model, size, prompts_at_once, source
        self.waiting: list[Request] = []
        self.running: list[Request] = []

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def remove(self, reply: Request) -> None:
        for replies in (self.waiting, self.running):
            if reply in replies:
                replies.remove(reply)

    def step(self) -> Iterator[tuple[Request, GenerationResponse]]:
        """One round. A reply that has ended, by an error too, stays in `running` until it is removed."""
        live = [reply for reply in self.running if not reply.generation.finish_reason]
        decoding, reading = ([r for r in live if bool(r.generation.generated) == state] for state in (True, False))
        self._admit(reading)
        # The shortest first, so that a long prompt holds up no other.
        room = SHARED_CHUNK if decoding else None
        for reply in sorted(reading, key=_unread):
            size = min(room or reply.settings.prefill_step_size, reply.settings.prefill_step_size)
            reply.generation.chunk_size, room = size, size - _unread(reply)
            decoding.append(reply)
            if room <= 0:
                break
        replies = {reply.generation: reply for reply in decoding}
        if replies:
            with closing(advance(self._model.target, list(replies))) as picks:
                for generation, pick in picks:
                    response = None
                    with generation.ending_on_error():
                        response = replies[generation].respond(pick)
                    if response is not None:
                        yield replies[generation], response

    def _admit(self, reading: list[Request]) -> None:
        for reply in list(self.waiting):
            if len(self.running) >= self._size or len(reading) >= self._prompts_at_once:
                return
            if self._source is not None and any(_is_reading_ahead(other, reply) for other in reading):
                continue
            self.waiting.remove(reply)
            self.running.append(reply)
            reply.start(self._source and self._source(reply), is_kept=self._source is not None)
            reading.append(reply)


def _unread(reply: Request) -> int:
    return len(reply.prompt) - len(reply.generation.context.tokens)


def _is_reading_ahead(other: Request, reply: Request) -> bool:
    """Whether `other` is about to read a good stretch of `reply`'s prompt, which is then worth waiting for."""
    end = len(other.generation.context.tokens) + SHARED_CHUNK
    return end < min(len(reply.prompt), len(other.prompt)) and reply.prompt[:end] == other.prompt[:end]
