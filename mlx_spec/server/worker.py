"""The thread that runs the engine. It hands on each round's tokens, and never waits for a client."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.state import SequenceState
from mlx_spec.errors import MlxSpecError
from mlx_spec.generation.output_parser import ToolCall
from mlx_spec.generation.prefix_cache import PrefixCache
from mlx_spec.generation.request import Request
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.server.errors import APIError

logger = logging.getLogger(__name__)


class Event(NamedTuple):
    """A response without its arrays, so that those of a client that has stopped reading take little memory."""

    token: int
    text: str
    answer: str
    reasoning: str
    tool_calls: list[ToolCall]
    from_draft: bool
    finish_reason: str | None
    cached_tokens: int
    logprobs: list[tuple[int, float]]  # if asked for: the token's own, and then the likeliest


@dataclass(eq=False)
class Job:
    reply: Request | None  # until it has ended
    deliver: Callable[[list[Event] | APIError], None]  # called on the worker's thread
    top_logprobs: int | None = None
    one_call: bool = False  # the first tool call ends it
    cancelled: threading.Event = field(default_factory=threading.Event)


class Worker(threading.Thread):
    def __init__(self, model: Model, prefixes: PrefixCache, size: int, prompts_at_once: int, most_waiting: int) -> None:
        super().__init__(name="mlx-spec engine", daemon=True)
        self._model, self._prefixes, self._batch = model, prefixes, Scheduler(model, size, prompts_at_once, self._find)
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: dict[Request, Job] = {}
        self._capacity, self._lock, self._is_stopping = size + most_waiting, threading.Lock(), False
        self.load = 0  # requests that hold a place

    def reserve(self) -> None:
        """A place, which `submit` hands on and `release` gives back."""
        with self._lock:
            if self._is_stopping:
                raise _shutting_down()
            if self.load >= self._capacity:
                raise APIError(429, "The server's queue is full. Try again in a moment.", code="rate_limit_exceeded")
            self.load += 1

    def release(self) -> None:
        with self._lock:
            self.load -= 1

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)
        if self._is_stopping:
            job.deliver(_shutting_down())

    def stop(self) -> None:
        self._is_stopping = True
        self._arrivals.put(None)

    @property
    def cached_bytes(self) -> int:
        return self._prefixes.nbytes

    def run(self) -> None:
        while not self._is_stopping:
            self._take_arrivals()
            try:
                self._round()
            except Exception as error:  # noqa: BLE001 - a pass that fails takes its own requests with it, and no more
                unstarted = [reply for reply in self._batch.running if not reply.has_started]
                for reply in unstarted or list(self._jobs.keys() - self._batch.waiting or self._jobs):
                    self._end(reply, _failure(error))
        for reply in list(self._jobs):
            self._end(reply, _shutting_down())

    def _take_arrivals(self) -> None:
        if not self._jobs and self._arrivals.empty():
            mx.clear_cache()
        while (not self._jobs and not self._is_stopping) or not self._arrivals.empty():
            if (job := self._arrivals.get()) is not None and job.reply is not None:
                self._jobs[job.reply] = job
                self._batch.add(job.reply)

    def _find(self, reply: Request) -> SequenceState | None:
        others = (other.sequence for other in self._batch.running if other is not reply)
        with engine_stream():
            return self._prefixes.find(reply, (other.state for other in others if other.error is None))

    def _round(self) -> None:
        for reply in [reply for reply, job in self._jobs.items() if job.cancelled.is_set()]:
            self._end(reply)
        events = defaultdict(list)
        for reply, response in self._batch.step():
            if response.tool_calls and self._jobs[reply].one_call:
                reply.stop()
                response.finish_reason = "stop"
                del response.tool_calls[1:]
            events[reply].append(self._event(response, self._jobs[reply].top_logprobs))
        for reply in list(self._batch.running):
            job, generation = self._jobs[reply], reply.sequence
            if generation.finish_reason:  # first, so that a client's next request finds its place and its prefix
                self._end(reply, None if generation.error is None else _failure(generation.error))
            if reply in events and generation.error is None:
                job.deliver(events[reply])

    def _end(self, reply: Request, refusal: APIError | None = None) -> None:
        job = self._jobs.pop(reply)
        if refusal is None and reply in self._batch.running:
            self._prefixes.keep(reply.sequence.state, reply.prompt)
        self._batch.remove(reply)
        job.reply = None
        self.release()
        if refusal is not None:
            job.deliver(refusal)

    def _event(self, response: GenerationResponse, top: int | None) -> Event:
        logprobs = []
        if top is not None:
            with engine_stream():
                ids, values = self._model.target.backend.top_k(response.logprobs[None], max(top, 1))
                best = list(zip(map(int, ids[0]), map(float, values[0]), strict=True))[:top]
                logprobs = [(response.token, float(response.logprobs[response.token])), *best]
        parts = response.text, response.answer, response.reasoning, response.tool_calls
        ending = response.from_draft, response.finish_reason, response.stats.cached_tokens
        return Event(response.token, *parts, *ending, logprobs)


def _shutting_down() -> APIError:
    return APIError(503, "The server is shutting down.")


def _failure(error: Exception) -> APIError:
    if isinstance(error, MlxSpecError):
        return APIError(400, str(error))
    logger.error(f"A request failed: {error!r}")
    return APIError(500, "The server failed on this request. Its log says why.")
