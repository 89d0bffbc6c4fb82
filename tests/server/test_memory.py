"""Requests wait for memory, and neither a long reply nor many short ones harm the others."""

import pytest

from mlx_spec import generate
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.loading.load import load
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.server.errors import APIError
from mlx_spec.server.memory import MemoryBudget
from mlx_spec.server.worker import Job
from tests.support.models import EOS
from tests.support.requests import new_request
from tests.support.serving import worker_for

OPTIONS = {"logit_bias": {EOS: -99}, "prefill_step_size": 32, "tree_size": 4}  # Buffers grow by the trees too.


@pytest.fixture
def loaded(tiny):
    return load(tiny(max_position_embeddings=100_000))


def state_after(loaded, prompt, cache=None):
    request = new_request(*loaded, prompt, 2, OPTIONS)
    list(run_alone(request, cache))
    return request.sequence.state


def serve(loaded, limit, *prompts_and_lengths):
    """Run the requests together. Return the deliveries to each, and the most bytes that they took at once."""
    worker = worker_for(loaded[0], PrefixCache(0, 0), 8, memory=MemoryBudget(limit))
    deliveries = [[] for _ in prompts_and_lengths]
    for (prompt, max_tokens), own in zip(prompts_and_lengths, deliveries, strict=True):
        worker.reserve()
        worker.submit(Job(new_request(*loaded, prompt, max_tokens, OPTIONS), own.append))
    worker._add_submitted_jobs()
    peak = 0
    while worker.reserved_slots:
        worker._run_rounds()
        peak = max(peak, sum(request.sequence.state.nbytes for request in worker._running()))
    return deliveries, peak


def text_of(deliveries):
    return "".join(event.text for events in deliveries for event in events)


def test_long_prompts_take_turns_and_lose_nothing(loaded):
    prompts = [[token, *range(400), *range(400)] for token in range(4)]
    limit = int(1.7 * state_after(loaded, prompts[0]).nbytes)
    deliveries, peak = serve(loaded, limit, *[(prompt, 40) for prompt in prompts])
    assert list(map(text_of, deliveries)) == [generate(*loaded, prompt, max_tokens=40, **OPTIONS) for prompt in prompts]
    assert peak <= 1.1 * limit < serve(loaded, 10 * limit, *[(prompt, 40) for prompt in prompts])[1]


def test_a_reply_that_runs_away_is_cut_and_a_prompt_that_cannot_fit_is_refused(loaded):
    limit = state_after(loaded, list(range(400))).nbytes
    (endless, short), peak = serve(loaded, limit, ([1], -1), ([2], 50))
    assert (endless[-1][-1].finish_reason, text_of(short)) == (
        "length",
        generate(*loaded, [2], max_tokens=50, **OPTIONS),
    )
    assert peak <= 1.3 * limit
    ((error,),), _ = serve(loaded, limit, ([3] * 2000, 5))
    assert isinstance(error, APIError) and error.code == "context_length_exceeded"


@pytest.mark.parametrize(("kind", "backend"), [("llama", "auto"), ("llama", "mlx"), ("phi3", "auto")])
@pytest.mark.parametrize("limit", ["entries", "bytes"])
def test_short_requests_neither_copy_nor_evict_a_long_conversation(tiny, kind, backend, limit):
    loaded = load(tiny(kind, max_position_embeddings=100_000), backend=backend)
    long_prompt = [*range(400)] * 3
    nbytes = state_after(loaded, long_prompt).nbytes
    cache = PrefixCache(3, 2**40) if limit == "entries" else PrefixCache(99, int(1.5 * nbytes))
    long_state = state_after(loaded, long_prompt, cache)
    for token in range(12):
        prompt = [*range(10), *[400 + token] * 20]
        state = state_after(loaded, prompt, cache)
        assert state.tokens == state_after(loaded, prompt).tokens and state.nbytes < long_state.nbytes / 3
        cache.evict()
    assert state_after(loaded, [*long_prompt, 1], cache) is long_state
