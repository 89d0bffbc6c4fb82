"""The thread that runs each model's scheduler. It delivers each round's tokens, and never waits for a client."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.errors import MlxSpecError, NaNError
from mlx_spec.formats.parts import Part
from mlx_spec.generation.request import Request
from mlx_spec.generation.response import GenerationResponse, GenerationStats
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.kernels.backend import IDLE_SECONDS
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.server.errors import APIError, ContextOverflow
from mlx_spec.server.memory import MemoryBudget

logger = logging.getLogger(__name__)

MEMORY_FLAG = "--kv-cache-bytes"


class TokenLogprob(NamedTuple):
    token: int
    logprob: float


class TokenEvent(NamedTuple):
    """A `GenerationResponse` without its arrays, so that a client that has stopped reading holds little memory.

    Attributes:
        generation_tokens: The length of the reply so far. It is 0 in the one event of a request that only prefills.
        logprobs: The sampled token, and then the likeliest tokens. It is empty unless the client asked for them.
    """

    text: str
    parts: list[Part]
    is_eos: bool
    from_draft: bool
    finish_reason: str | None
    stop_string: str | None
    has_filled_context: bool
    generation_tokens: int
    generation_tps: float
    stats: GenerationStats
    logprobs: list[TokenLogprob]


Delivery = list[TokenEvent] | APIError  # a request's tokens of one round, or the error that has ended it


@dataclass(eq=False)
class Job:
    """A request, with the means by which the worker and the request's HTTP handler reach each other.

    Attributes:
        request: The request. It becomes None when it ends, so that a slow client does not keep its KV cache alive.
        deliver: Passes a delivery to the handler. It is called on the worker's thread, so it must not block.
        top_logprobs: How many of the likeliest tokens to report with each token, or None for no log-probabilities.
        cancelled: The handler sets this to end the request before the next round.
        on_end: The worker calls this once it no longer holds the request.
    """

    request: Request | None
    deliver: Callable[[Delivery], None]
    top_logprobs: int | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    on_end: Callable[[], None] = lambda: None


class _Engine(NamedTuple):
    """What the worker has for one model."""

    scheduler: Scheduler
    prefix_cache: PrefixCache


class Worker(threading.Thread):
    """Runs the requests of all clients. The models that have requests take turns, a round each.

    A handler first calls `reserve`, and then either `submit` or `release`. All public methods may be called from any
    thread. The schedulers and the prefix caches change only under the engine's lock.

    Attributes:
        reserved_slots: The number of requests that are being prepared, are waiting or are running.
        max_slots: The greatest number of those.
        cached_bytes: The size of the states in the prefix caches.
    """

    def __init__(self, memory: MemoryBudget, max_running: int, max_prefilling: int, max_waiting: int) -> None:
        """Make a worker that has no models, and whose thread has not been started.

        Args:
            memory: Limits the states of the requests that run.
            max_running: How many requests may run at once.
            max_prefilling: How many of one model's may be in their prefill.
            max_waiting: How many more requests may wait.
        """
        super().__init__(name="mlx-spec engine", daemon=True)
        self._memory = memory
        self._max_running = max_running
        self._max_prefilling = max_prefilling
        self._engines: dict[Model, _Engine] = {}  # the least recently used first
        self.cached_bytes = 0
        self._submitted: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None only wakes the thread.
        self._jobs: dict[Request, Job] = {}  # the job of each request in a scheduler
        self._open_jobs: set[Job] = set()  # those, and the jobs that are still in `_submitted`
        self._is_stopping = False
        self.max_slots = max_running + max_waiting
        self._slots_lock = threading.Lock()
        self.reserved_slots = 0

    def add_model(self, model: Model, prefix_cache: PrefixCache) -> None:
        scheduler = Scheduler(model, self._max_running, self._max_prefilling, prefix_cache, admits=self._admits)
        with engine_stream():
            self._engines[model] = _Engine(scheduler, prefix_cache)
        self._submitted.put(None)  # Its kernels may need tuning.

    def remove_model(self, model: Model) -> None:
        """Drop a model that has no requests. Its prefixes go to its store, if it has one."""
        with engine_stream():
            engine = self._engines.pop(model, None)  # A worker that has stopped has removed all.
            self._limit_prefix_caches()
        if engine is not None:
            engine.prefix_cache.close()

    def check_running(self) -> None:
        """Raise an `APIError` if the server is shutting down."""
        if self._is_stopping:
            raise _shutdown_error()

    def reserve(self, count: int = 1) -> None:
        """Reserve slots for `count` requests, or raise an `APIError` if the server is full or is shutting down."""
        self.check_running()
        with self._slots_lock:
            if self.reserved_slots + count > self.max_slots:
                raise APIError(429, "The server's queue is full. Try again in a moment.", code="rate_limit_exceeded")
            self.reserved_slots += count

    def release(self, count: int = 1) -> None:
        """Give back reserved slots."""
        with self._slots_lock:
            self.reserved_slots -= count

    def submit(self, job: Job) -> None:
        """Queue a job for which a slot has been reserved. The worker releases the slot when the job ends."""
        self._open_jobs.add(job)
        self._submitted.put(job)
        if self._is_stopping:  # The thread may have ended already, and would then never see the job.
            job.deliver(_shutdown_error())

    def stop(self) -> None:
        """Make the thread end after its current round. The open requests get an error at once: a round can be long."""
        self._is_stopping = True
        for job in list(self._open_jobs):
            job.deliver(_shutdown_error())
        self._submitted.put(None)

    def run(self) -> None:
        while not self._is_stopping:
            self._add_submitted_jobs()
            self._run_rounds()
        with engine_stream():
            for request in list(self._jobs):
                self._end(request)
        for model in list(self._engines):
            self.remove_model(model)

    def _add_submitted_jobs(self) -> None:
        """Add the submitted jobs to their schedulers. If there is nothing to run, wait for a job or for `stop`."""
        if not self._jobs and self._submitted.empty():
            mx.clear_cache()  # An idle server gives MLX's spare buffers back to the system.
        while self._is_idle() or not self._submitted.empty():
            self._add(self._wait_for_job())

    def _add(self, job: Job | None) -> None:
        if job is not None and job.request is not None:
            model = job.request.options.model
            with engine_stream():
                self._jobs[job.request] = job
                self._engines[model] = self._engines.pop(model)
                self._engines[model].scheduler.add(job.request)

    def _wait_for_job(self) -> Job | None:
        """Return the next entry of the queue. While there is none, tune the kernels, one short step at a time."""
        backends = [model.target.backend for model in list(self._engines)]
        backend = next((backend for backend in backends if backend.compiles_kernels), None)  # All share one autotuner.
        has_tuned = True
        while backend is not None and has_tuned:
            with suppress(queue.Empty):
                return self._submitted.get(timeout=IDLE_SECONDS)
            with engine_stream():
                has_tuned = backend.tune_once()
        return self._submitted.get()

    def _is_idle(self) -> bool:
        return not self._jobs and not self._is_stopping

    def _running(self) -> list[Request]:
        """Return the requests that have started, the oldest first."""
        running = {request for engine in self._engines.values() for request in engine.scheduler.running}
        return [request for request in self._jobs if request in running]

    def _admits(self, request: Request, _: list[Request]) -> bool:
        running = self._running()
        return len(running) < self._max_running and self._memory.admits(request, running)

    def _scheduler_of(self, request: Request) -> Scheduler:
        return self._engines[request.options.model].scheduler

    def _run_rounds(self) -> None:
        """Run a round of each model that has requests. The model of the oldest that waits may start one first."""
        schedulers = list(dict.fromkeys(map(self._scheduler_of, sorted(self._jobs, key=attrgetter("has_started")))))
        while schedulers:
            with engine_stream():  # A model that is loading gets its turns between rounds, and not between tokens.
                try:
                    self._run_round(schedulers[0])
                except Exception as error:  # noqa: BLE001 - a round that fails ends its own requests, not the server
                    self._end_failed_round(schedulers[0], error)
                del schedulers[0]  # Its model may be unloaded as soon as the lock is free.

    def _run_round(self, scheduler: Scheduler) -> None:
        """End the cancelled requests, run one round of the scheduler's others, and deliver its tokens."""
        for request, job in list(self._jobs.items()):
            if job.cancelled.is_set():
                self._end(request)
        events_by_job = self._step(scheduler)
        # A request ends before its last tokens are delivered, so that the client's next request finds the slot free
        # and the state in the prefix cache.
        for request in scheduler.finished():
            error = request.sequence.error
            if error is None:
                self._end(request)
            else:
                events_by_job.pop(self._jobs[request], None)
                self._end(request, _error_for_client(error))
        for job, events in events_by_job.items():
            job.deliver(events)
        self._keep_within_memory()
        self._limit_prefix_caches()

    def _limit_prefix_caches(self) -> None:
        """Keep all the prefix caches within one limit. The most recently used model has the first claim on it."""
        total = 0
        for engine in reversed(self._engines.values()):
            engine.prefix_cache.evict(used_elsewhere=total)
            total += engine.prefix_cache.nbytes
        self.cached_bytes = total

    def _keep_within_memory(self) -> None:
        running = self._running()
        request = self._memory.request_to_drop(running)
        if request is None:
            return
        if request.sequence.is_decoding:
            logger.warning(f"A reply is cut after {request.sequence.generated:,} tokens to stay within {MEMORY_FLAG}.")
            request.cut("memory")
        elif len(running) > 1:
            self._scheduler_of(request).put_back(request)
        else:
            length = len(request.sequence.state.tokens)
            message = f"This server has memory for about {length} tokens. Shorten the prompt, or raise {MEMORY_FLAG}."
            request.forget_start()
            self._end(request, ContextOverflow(message, len(request.prompt), length))

    def _step(self, scheduler: Scheduler) -> dict[Job, list[TokenEvent]]:
        """Step the scheduler, and return the new tokens of each job that has any."""
        events_by_job = defaultdict(list)
        is_decoding = any(request.sequence.is_decoding for request in self._running())
        with closing(scheduler.step(others_are_decoding=is_decoding)) as responses:
            for request, response in responses:
                job = self._jobs[request]
                events_by_job[job].append(self._token_event(request, response, job.top_logprobs))
        return events_by_job

    def _end_failed_round(self, scheduler: Scheduler, error: Exception) -> None:
        """End the requests that `error` concerns, and as few others as possible."""
        # A request that is running but has no sequence raised the error as it started, before the round began.
        failed = [request for request in scheduler.running if not request.has_started]
        # If nothing was running, the same error would come again in every round.
        failed = failed or list(scheduler.running) or list(scheduler.waiting)
        for request in failed:
            self._end(request, _error_for_client(error))

    def _end(self, request: Request, error: APIError | None = None) -> None:
        """Remove `request` and release its slot. Deliver `error` if there is one."""
        job = self._jobs.pop(request)
        self._open_jobs.discard(job)
        self._scheduler_of(request).remove(request)
        job.request = None
        self.release()
        job.on_end()
        if error is not None:
            job.deliver(error)

    def _token_event(self, request: Request, response: GenerationResponse, top_logprobs: int | None) -> TokenEvent:
        return TokenEvent(
            text=response.text,
            parts=response.parts,
            is_eos=response.token in request.settings.eos_ids,
            from_draft=response.from_draft,
            finish_reason=response.finish_reason,
            stop_string=response.stop_string,
            has_filled_context=request.has_filled_context,
            generation_tokens=response.generation_tokens,
            generation_tps=response.generation_tps,
            stats=response.stats,
            logprobs=[] if top_logprobs is None else self._logprobs(request, response, top_logprobs),
        )

    def _logprobs(self, request: Request, response: GenerationResponse, count: int) -> list[TokenLogprob]:
        """Return the log-probability of the sampled token, and then those of the `count` likeliest tokens."""
        with engine_stream():
            # The backend's `top_k` takes a batch of rows, and gives at least one token for each.
            tokens, logprobs = request.options.model.target.backend.top_k(response.logprobs[None], max(count, 1))
            likeliest = []
            for token, logprob in zip(tokens[0], logprobs[0], strict=True):
                likeliest.append(TokenLogprob(int(token), float(logprob)))
            sampled = TokenLogprob(response.token, float(response.logprobs[response.token]))
        return [sampled, *likeliest[:count]]


def _shutdown_error() -> APIError:
    return APIError(503, "The server is shutting down. Send the request again once it has restarted.")


def _error_for_client(error: Exception) -> APIError:
    """Return what the client is told about `error`. An unexpected error is logged, and its text is not sent."""
    if isinstance(error, MlxSpecError):
        return APIError(500 if isinstance(error, NaNError) else 400, str(error))
    logger.error(f"A request failed: {error!r}")
    return APIError(500, "The server failed on this request. Its log says why.")
