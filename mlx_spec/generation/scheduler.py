"""The scheduler: continuous batching with chunked prefill. It is the only caller of the engine's `run_round`.

A single stream, `batch_generate`, the server and the trainer all add requests to a scheduler and call `step`.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing

from mlx_spec.engine.loop import run_round
from mlx_spec.generation.request import Request
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.prefix.cache import LONG_STRETCH, PrefixCache

COMPARED_PROMPTS = 32  # A request that starts keeps checkpoints for so many of those that wait behind it.

Admits = Callable[[Request, list[Request]], bool]


class Scheduler:
    """Runs requests in shared rounds. They may join and leave between any two rounds.

    Attributes:
        waiting: The requests that have not been started, in the order of their arrival.
        running: The requests that have been started. One that has finished stays here until it is removed.
    """

    def __init__(
        self,
        model: Model,
        max_running: int = 1,
        max_prefilling: int = 1,
        prefix_cache: PrefixCache | None = None,
        prefill_budget: int | None = None,
        admits: Admits | None = None,
    ) -> None:
        """Make an empty scheduler.

        Args:
            model: The model of all its requests.
            max_running: How many requests may run at once.
            max_prefilling: How many of those may be in their prefill.
            prefix_cache: Gives each request the start of its prompt, and takes its state when it is removed. No request
                may then have text in a `prompt_cache`, which a state's tokens do not show.
            prefill_budget: How many prompt tokens a round may have while some request is decoding. By default the
                backend decides.
            admits: Tells whether there is memory for a request beside the running ones. Later requests wait behind it.
        """
        self._model = model
        self._max_running = max_running
        self._max_prefilling = max_prefilling
        self._prefix_cache = prefix_cache
        self._admits = admits
        self._prefill_budget = prefill_budget or model.target.backend.prefill_budget
        self.waiting: list[Request] = []
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        if request in self.running:
            self.running.remove(request)
            request.keep_reply()
        if self._prefix_cache is not None and request.has_valid_state:
            self._prefix_cache.keep(request.sequence.state, request.prompt)

    def put_back(self, request: Request) -> None:
        """Make a request that is in its prefill the first to wait. It will start from the beginning."""
        self.remove(request)
        request.forget_start()
        self.waiting.insert(0, request)

    def finished(self) -> list[Request]:
        """Return the requests that have ended, also by an error, and that have not been removed."""
        return [request for request in self.running if request.is_finished]

    def step(self, others_are_decoding: bool = False) -> Generator[tuple[Request, GenerationResponse], None, None]:
        """Run one round, and yield each new token's response with its request.

        Closing the generator early is safe: each sequence keeps exactly the tokens that were yielded.

        Args:
            others_are_decoding: Whether another model's replies wait for this round, so that its prefill must be short.
        """
        batch = self._schedule(others_are_decoding)
        if not batch:
            return
        request_of = {request.sequence: request for request in batch}
        _set_in_round(batch, True)
        try:
            with closing(run_round(self._model.target, list(request_of))) as tokens:
                for sequence, sampled in tokens:
                    request = request_of[sequence]
                    response = None
                    with sequence.ending_on_error():
                        response = request.respond(sampled)
                    if response is not None:
                        yield request, response
        except GeneratorExit:
            _set_in_round(batch, False)
            raise
        _set_in_round(batch, False)

    def _schedule(self, others_are_decoding: bool) -> list[Request]:
        """Return the requests of the next round: all that are decoding, and as many prefill chunks as fit."""
        self.start_waiting()
        decoding = [request for request in self._unfinished() if request.sequence.is_decoding]
        prefilling = self._prefilling()
        if not prefilling:
            return decoding

        budget = self._prefill_budget
        if not decoding and not others_are_decoding:
            budget = max(budget, *(request.settings.prefill_step_size for request in prefilling))
        chunk_sizes = _share_out(budget, prefilling)
        for request, chunk_size in chunk_sizes.items():
            request.sequence.chunk_size = chunk_size
        return decoding + [request for request in prefilling if chunk_sizes[request]]

    def _unfinished(self) -> list[Request]:
        return [request for request in self.running if not request.is_finished]

    def _prefilling(self) -> list[Request]:
        return [request for request in self._unfinished() if not request.sequence.is_decoding]

    def start_waiting(self) -> None:
        """Start as many waiting requests as the limits allow. Each `step` begins with this."""
        if self.waiting and not self.running:
            with engine_stream():  # Earlier replies may have gone without a kernel that the warm-up did not foresee.
                self._model.target.backend.prepare_kernels()
        prefilling = self._prefilling()
        for request in list(self.waiting):
            if len(self.running) >= self._max_running or len(prefilling) >= self._max_prefilling:
                return
            if self._admits is not None and not self._admits(request, self.running):
                return
            if self._prefix_cache is not None and any(_is_prefilling_prefix(other, request) for other in prefilling):
                continue
            self.waiting.remove(request)
            self.running.append(request)
            self._start(request)
            prefilling.append(request)

    def _start(self, request: Request) -> None:
        state = request.new_state()
        branch_points: list[int] = []
        if self._prefix_cache is not None:
            self._prefix_cache.evict()
            running = [other.sequence.state for other in self.running if other.has_valid_state]
            waiting = [other.prompt for other in self.waiting[:COMPARED_PROMPTS]]
            state, branch_points = self._prefix_cache.find(request.prompt, state, running, waiting)
        request.start(state, branch_points)


def run_alone(request: Request, prefix_cache: PrefixCache | None = None) -> Generator[GenerationResponse, None, None]:
    """Run `request` as a batch of one, and yield its responses."""
    scheduler = Scheduler(request.options.model, prefix_cache=prefix_cache)
    scheduler.add(request)
    report_progress = request.options.report_progress or _ignore_progress
    prompt_length = len(request.prompt)
    try:
        scheduler.start_waiting()
        while not request.is_finished:
            if not request.sequence.is_decoding:
                report_progress(len(request.sequence.state.tokens), prompt_length)
            with closing(scheduler.step()) as responses:
                for _, response in responses:
                    if response.generation_tokens == 1:
                        report_progress(prompt_length, prompt_length)
                    yield response
    except GeneratorExit:  # After any other exception, the caller's cache stays as it was.
        request.update_prompt_cache()
        raise
    finally:
        scheduler.remove(request)
    request.raise_if_failed()
    request.update_prompt_cache()


def _ignore_progress(processed: int, total: int) -> None:
    pass


def _set_in_round(batch: list[Request], is_in_round: bool) -> None:
    for request in batch:
        request.is_in_round = is_in_round


def _remaining_prompt(request: Request) -> int:
    return len(request.prompt) - len(request.sequence.state.tokens)


def _share_out(budget: int, prefilling: list[Request]) -> dict[Request, int]:
    """Divide a round's prompt tokens among requests, which are in the order in which they started.

    The oldest gets up to half, so that short prompts cannot starve it. The rest goes to the shortest first, so that a
    long prompt holds up no other.
    """
    wanted = {request: min(_remaining_prompt(request), request.settings.prefill_step_size) for request in prefilling}
    shares = dict.fromkeys(prefilling, 0)
    oldest = prefilling[0]
    shares[oldest] = min(wanted[oldest], math.ceil(budget / 2))
    for request in sorted(prefilling, key=_remaining_prompt):
        shares[request] = min(wanted[request], shares[request] + budget - sum(shares.values()))
    return shares


def _is_prefilling_prefix(other: Request, request: Request) -> bool:
    """Return whether `other` is about to prefill a stretch of `request`'s prompt that is long enough to wait for."""
    end = len(other.sequence.state.tokens) + LONG_STRETCH
    if end >= min(len(request.prompt), len(other.prompt)):
        return False
    return request.prompt.prefix_key[:end] == other.prompt.prefix_key[:end]
