import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import mlx.core as mx
import pytest

from mlx_spec import Chat, MlxSpecError, astream_generate, batch_generate, generate, load, stream_generate
from mlx_spec.generation.request import Request
from mlx_spec.generation.scheduler import PREFILL_BUDGET, Scheduler
from tests.support.models import FIXTURES, HYBRID

PROMPTS = ["one two one two", "three", "four five six " * 6, "seven eight"]
OPTIONS = {"max_tokens": 14, "temperature": 0.6, "seed": 3}


@pytest.fixture(scope="module", params=["qwen3_5", "gemma3_text"])
def drafted(request, tiny):
    return load(tiny(request.param), drafter=tiny(request.param, 6), precise=True)


def alone(loaded):
    return [generate(*loaded, prompt, tree_size=1, **OPTIONS) for prompt in PROMPTS]


def test_calls_from_several_threads_and_a_stream_that_moves_between_them(drafted):
    stream, pieces = stream_generate(*drafted, PROMPTS[0], tree_size=5, **OPTIONS), []
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: generate(*drafted, prompt, **OPTIONS), PROMPTS)) == alone(drafted)
    for _ in range(OPTIONS["max_tokens"]):
        with ThreadPoolExecutor(1) as pool:
            pieces.append(pool.submit(next, stream).result())
    assert "".join(response.text for response in pieces) == alone(drafted)[0]
    assert pieces[3].logprobs.size == 512


def test_generators_that_are_advanced_in_turn(drafted):
    rounds = zip(*(stream_generate(*drafted, prompt, tree_size=6, **OPTIONS) for prompt in PROMPTS), strict=True)
    assert ["".join(r.text for r in responses) for responses in zip(*rounds, strict=True)] == alone(drafted)


@pytest.mark.parametrize("tree_size", [5, "auto"])
def test_a_reply_does_not_depend_on_who_else_is_in_the_batch(drafted, tree_size):
    result = batch_generate(*drafted, PROMPTS, tree_size=tree_size, completion_batch_size=3, **OPTIONS)
    assert result.texts == alone(drafted)


def test_a_long_prompt_does_not_stall_the_others_and_a_failure_harms_none(llama):
    def fail(tokens, logits):
        raise KeyError("mine")

    batch, short = Scheduler(llama[0], 8, 8), Request(*llama, "one", 20, {"tree_size": 1})
    long, failing = Request(*llama, [5] * 300, 2), Request(*llama, "two", options={"logits_processors": [fail]})
    batch.waiting.append(short)
    pieces = [response.text for _, response in batch.step()]
    batch.waiting += [long, failing]
    while not short.sequence.finish_reason:
        own = [response.text for reply, response in batch.step() if reply is short]
        pieces += own
        assert len(own) == 1 and len(long.sequence.state.tokens) <= PREFILL_BUDGET * (len(pieces) - 1)
    assert "".join(pieces) == generate(*llama, "one", max_tokens=20)
    assert (long.sequence.finish_reason, type(failing.sequence.error)) == ("length", KeyError)


def test_the_async_stream_lets_the_event_loop_run_during_a_round(llama):
    turn = threading.Event()

    def wait_for_the_loop(tokens, logits):
        assert turn.wait(30)
        turn.clear()
        return logits

    async def main():
        async def tick():
            while True:
                turn.set()
                await asyncio.sleep(0.001)

        ticking = asyncio.create_task(tick())
        text = "".join([r.text async for r in astream_generate(*llama, "a", 6, logits_processors=[wait_for_the_loop])])
        ticking.cancel()
        with pytest.raises(MlxSpecError, match="empty"):
            await anext(astream_generate(*llama, ""))
        return text

    assert asyncio.run(main()) == generate(*llama, "a", max_tokens=6)


def test_closing_an_async_turn_early_leaves_the_chat_usable(drafted):
    chat = Chat(*drafted)

    async def main():
        async with aclosing(chat.astream("one", tree_size=6)) as responses:
            async for response in responses:
                if response.generation_tokens == 4:
                    return

    asyncio.run(main())
    cold = Chat(*drafted)
    cold.messages = list(chat.messages)
    warm = chat.send("two", max_tokens=6)
    assert warm.text == cold.send("two", max_tokens=6).text and warm.stats.cached_tokens > 0


@pytest.mark.parametrize("kind", ["tuned", "gpt_oss"])
def test_dropping_a_model_frees_its_memory(tiny, kind):
    def use():
        loaded = load(HYBRID, drafter=FIXTURES / "uzu_bundle") if kind == "tuned" else load(tiny(kind, 0))
        Chat(*loaded).send("one two one two", max_tokens=12, json_schema={"type": "string"})
        return mx.get_active_memory()

    use()
    gc.collect()
    before = mx.get_active_memory()
    gc.disable()  # an app should not have to wait for the collector
    try:
        held = use() - before
        assert held > 200_000 and mx.get_active_memory() - before < held / 10
    finally:
        gc.enable()
