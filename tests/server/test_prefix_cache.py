"""The prefix cache reads each token once, also across a restart, and never changes the text."""

import logging
import os
import signal
import stat
from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_spec import Chat, MlxSpecError, load
from mlx_spec.generation.request import Request
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.prefix import store as prefix_store
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prefix.store import PrefixStore, state_identity
from mlx_spec.targets.wrapped import detect
from tests.server.test_safety import make_worker, serve_on_this_thread
from tests.support.architectures import SLIDING
from tests.support.families import FAMILIES, call_message, tool, write_family
from tests.support.models import FIXTURES, HYBRID, QWEN4_MLX, assert_same_bits
from tests.support.requests import new_request
from tests.support.serving import Server

LONG = {"max_position_embeddings": 9000}
KINDS = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5", {}),
    "windowed": ("llama", {"sliding_window": 6, "layer_types": SLIDING}),
    "shared caches": ("gemma4_text", {}),
    "sparse attention": ("qwen4", {}),
    "wrapped and windowed": ("cohere2", {}),
    "wrapped and recurrent": ("lfm2", {}),
}
TOKENS = np.random.default_rng(0).integers(0, 500, 900).tolist()
GB = 10**9


def words(count, seed=0):
    return " ".join(map(str, np.random.default_rng(seed).integers(0, 99, count)))


@pytest.fixture(scope="module")
def models(tiny):
    def folder(kind, settings):
        return QWEN4_MLX if kind == "qwen4" else tiny(kind, **settings, **LONG)

    return cache(lambda name: load(folder(*KINDS[name]), precise=True))


def served(prefix_cache, request):
    """Run a request as the server does, and check its text. Return the number of cached tokens."""
    (deliveries,) = serve_on_this_thread(make_worker(request.options.model, prefix_cache), request)
    cold = Request(replace(request.prompt, is_reused=False, checkpoints=()), request.options)
    assert request.sequence.tokens[len(request.prompt) :] == [response.token for response in run_alone(cold)]
    return deliveries[-1][-1].stats.cached_tokens


def turn(loaded, messages, **options):
    return new_request(*loaded, messages, 6, options, is_reused=True)


@pytest.mark.parametrize(
    ("family", "kind"), [*((family, "hybrid") for family in FAMILIES), ("qwen3.5", "windowed")], ids=str
)
def test_each_step_of_a_tool_loop_is_prefilled_once_although_the_reasoning_is_not_sent_back(tmp_path, family, kind):
    loaded = load(write_family(tmp_path, family, KINDS[kind][0], **KINDS[kind][1]), precise=True)
    prefix_cache = PrefixCache(10, GB)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": words(60)}]
    messages += [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "Read the files."}]
    last_length = 0
    for step in range(6):
        request = turn(loaded, messages, tools=[tool("read", path={"type": "string"})])
        assert served(prefix_cache, request) >= last_length - 64
        last_length = len(request.prompt)
        messages.append(call_message(("read", {"path": str(step)})))
        messages.append({"role": "tool", "tool_call_id": "call0", "content": words(40, seed=step)})
    # Our plain convention adds an example at the first result, so the first step looks like another conversation.
    assert len(prefix_cache._entries) == (2 if family == "no-tools" else 1)
    assert len(prefix_cache._entries[-1].state.resume_points.checkpoints) <= 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_question_about_the_same_document_prefills_little_more_than_itself(models, kind):
    loaded = models(kind)
    document = words(500)
    document_length = len(loaded[1].encode("<user>" + document))
    prefix_cache = PrefixCache(10, GB)
    chat = Chat(*loaded)
    for number, question in enumerate([words(150, seed=1), "Why?", "How many?"]):
        messages = [{"role": "user", "content": f"{document}\n{question}"}]
        chat.messages.clear()
        cached = [served(prefix_cache, turn(loaded, messages)), chat.send(messages, max_tokens=2).stats.cached_tokens]
        if number:
            assert min(cached) > document_length - 256 > 1000


def test_prompts_that_differ_early_are_resumed_there_from_the_third_on(models):
    loaded = models("hybrid")
    prefix_cache = PrefixCache(10, GB)
    requests = [new_request(*loaded, TOKENS[:300] + [token] * 100, max_tokens=2) for token in (1, 2, 3)]
    assert [served(prefix_cache, request) for request in requests] == [0, 0, 300]


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed"])
def test_with_a_draft_model_neither_model_prefills_the_history_again(tmp_path, monkeypatch, kind):
    folder = write_family(tmp_path, "qwen3.5", KINDS[kind][0], **KINDS[kind][1])
    model, tokenizer = load(folder, precise=True)
    small, _ = load(folder, precise=True)
    rows = []
    verify = small.target.verify
    monkeypatch.setattr(small.target, "verify", lambda inputs: rows.append(len(inputs[0].tree)) or verify(inputs))
    chat = Chat(model, tokenizer)
    options = {"draft_model": small, "max_tokens": 4, "tree_size": 3}
    first = chat.send(words(200), **options)
    assert sum(rows) > 500
    rows.clear()
    second = chat.send("More", **options)
    assert second.stats.cached_tokens > first.prompt_tokens - 16
    assert 0 < sum(rows) < 100
    assert second.stats.tokens_per_pass > 1

    chat.send("Again", draft_model=small, max_tokens=30)
    assert model.policy_history.costs is not model.drafting_with(small, 6).policy_history.costs


def test_the_drafters_window_comes_back_after_a_long_reply_is_dropped():
    loaded = load(HYBRID, drafter=FIXTURES / "dflash", model_config=LONG, precise=True)
    prefix_cache = PrefixCache(10, GB)
    request = new_request(*loaded, TOKENS[:150], max_tokens=300, options={"logit_bias": {511: -99}}, is_reused=True)
    served(prefix_cache, request)
    state = request.sequence.state
    with engine_stream():
        windows = [cache for cache in state.draft_state.caches if cache.window.size]
        assert windows
        assert all(cache.dropped > 149 for cache in windows)
        state.rewind(149)
    for cache_of_layer in state.draft_state.caches:
        assert cache_of_layer.offset == 149
        assert cache_of_layer.length >= cache_of_layer.window.size


def test_the_newest_conversation_is_kept_over_the_budget_and_evictions_are_logged(models, caplog):
    caplog.set_level(logging.INFO)
    loaded = models("dense")
    prefix_cache = PrefixCache(10, max_bytes=1000)
    cached = [served(prefix_cache, new_request(*loaded, [token] * 100, max_tokens=1)) for token in (1, 1, 2, 2, 1)]
    assert cached == [0, 99, 0, 99, 0]
    assert caplog.text.count("over --prompt-cache-bytes, so it evicts a conversation of 100 tokens") == 2


def test_a_conversation_is_continued_without_a_copy_of_its_cache(models):
    loaded = models("dense")
    prefix_cache = PrefixCache(10, GB)
    requests = [new_request(*loaded, prompt, max_tokens=1) for prompt in (TOKENS[:200], TOKENS[:300], TOKENS[:50])]
    assert [served(prefix_cache, request) for request in requests] == [0, 200, 49]
    assert requests[0].sequence.state is requests[1].sequence.state is not requests[2].sequence.state


def after_restart(loaded, folder, prompt, max_bytes=GB, **options):
    """Serve one request with a prefix cache that has nothing in memory, shut down, and return the cached tokens."""
    prefix_cache = PrefixCache(10, GB, PrefixStore(folder, max_bytes, state_identity(loaded[0])))
    request = new_request(*loaded, prompt, max_tokens=8, options={"tree_size": 4, **options}, is_reused=True)
    cached = served(prefix_cache, request)
    prefix_cache.close()
    return cached


def assert_resumed_from_disk(loaded, folder, **options):
    assert after_restart(loaded, folder, TOKENS[:600], **options) == 0
    assert 512 <= after_restart(loaded, folder, TOKENS[:590] + TOKENS[:99], **options) <= 590
    assert len(list(folder.glob("*.safetensors"))) == 1  # The conversation's new file has replaced the old one.


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("hybrid", {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 100}),
        ("hybrid", {"kv_budget": 64, "kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 300}),
        ("dense", {"kv_budget": 64}),
    ],
    ids=str,
)
def test_every_kind_of_state_comes_back_from_disk(models, tmp_path, kind, options):
    assert_resumed_from_disk(models(kind), tmp_path, **options)


@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.parametrize("options", [{"max_kv_size": 20}, {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 9}])
def test_mlx_lms_limited_caches_come_back_from_disk(tiny, tmp_path, monkeypatch, falls_back, options):
    if falls_back:
        monkeypatch.setattr(detect, "_matches_plain_decoding", lambda *_: False)
        options = {**options, "prefill_step_size": 256}  # The result of mlx-lm's own rotating cache depends on it.
    assert_resumed_from_disk(load(tiny("olmoe", head_dim=32, **LONG), precise=True), tmp_path, **options)


@pytest.mark.parametrize("drafter", ["uzu_bundle", "dflash", "dspine", "target_qwen3_5", "small"])
def test_a_drafter_proposes_the_same_after_it_comes_back_from_disk(tiny, tmp_path, drafter):
    folder = tiny("qwen3_5", **LONG) if drafter == "small" else FIXTURES / drafter
    model, tokenizer = load(HYBRID, drafter=folder, model_config=LONG, precise=True, lookup=False)
    store = PrefixStore(tmp_path, GB, state_identity(model))
    first = new_request(model, tokenizer, TOKENS[:400], max_tokens=9, options={"tree_size": 4}, is_reused=True)
    in_memory = PrefixCache()
    served(in_memory, first)
    state = first.sequence.state

    def first_draft(prefix_cache):
        request = new_request(model, tokenizer, [*TOKENS[:399], 7, 8], 9, {"tree_size": 6})
        responses = run_alone(request, prefix_cache)
        assert next(responses).stats.cached_tokens == 399
        return next(responses)._sampled.tree

    with engine_stream():
        store.save(state, 390)
    expected = first_draft(in_memory)
    actual = first_draft(PrefixCache(store=store))
    assert len(expected) == 6
    assert actual.tokens == expected.tokens
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_sixteen_bit_caches_come_back_from_disk_bit_for_bit(tiny, tmp_path):
    loaded = load(tiny("qwen3_5", dtype=mx.bfloat16, **LONG))
    request = new_request(*loaded, TOKENS[:100], max_tokens=5)
    list(run_alone(request))
    store = PrefixStore(tmp_path, GB, state_identity(loaded[0]))
    with engine_stream():
        state = request.sequence.state
        store.save(state, 90)
        later = new_request(*loaded, [*state.tokens, 1])
        restored = later.new_state()
        assert store.fill(restored, later.prompt, better_than=0)
        expected = tree_flatten(state.cache.snapshot())
        assert 2 in {value.itemsize for _, value in expected if isinstance(value, mx.array)}
        for (_, one), (_, other) in zip(tree_flatten(restored.cache.snapshot()), expected, strict=True):
            assert_same_bits(one, other)


def test_a_file_is_only_for_the_same_weights_adapter_and_settings(tiny, models, tmp_path):
    loaded = models("dense")
    after_restart(loaded, tmp_path, TOKENS[:300])
    folder = loaded[0].folder
    others = [
        load(tiny(bits=8, **LONG), precise=True),
        load(folder, model_config={"rope_theta": 500.0}, precise=True),
        load(folder, drafter=tiny(bits=8, **LONG), precise=True),
    ]
    for other in others:
        assert after_restart(other, tmp_path, TOKENS[:300]) == 0
    assert after_restart(loaded, tmp_path, TOKENS[:300], kv_bits=8, kv_group_size=32, quantized_kv_start=0) == 0
    assert after_restart(load(folder, precise=True), tmp_path, TOKENS[:300]) == 299


def flip_a_bit(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "cut short": lambda data: data[:-100],
    "empty": lambda data: b"",
    "a bit of an array": lambda data: flip_a_bit(data, len(data) - 5000),
    "a number in the tree": lambda data: data.replace(b'dropped\\": 0', b'dropped\\": 1', 1),
    "a type in the header": lambda data: data.replace(b'earliest\\": 0', b'earliest\\":[]', 1),
    "a later version": lambda data: data.replace(b'"format_version":"1"', b'"format_version":"2"'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_a_miss(models, tmp_path, damage):
    after_restart(models("dense"), tmp_path, TOKENS[:300])
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    assert after_restart(models("dense"), tmp_path, TOKENS[:300]) == 0
    assert after_restart(models("dense"), tmp_path, TOKENS[:300]) == 299


def test_the_folder_keeps_to_its_size_and_only_our_least_recently_used_files_go(models, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    loaded = models("dense")
    theirs = tmp_path / "prefix-mine.safetensors"
    theirs.write_bytes(bytes(10**6))
    os.utime(theirs, (0, 0))
    after_restart(loaded, tmp_path, [1] * 100)
    max_bytes = int(2.5 * sum(path.stat().st_size for path in tmp_path.glob("*.safetensors") if path != theirs))
    cached = [after_restart(loaded, tmp_path, [token] * 100, max_bytes) for token in (2, 1, 3, 1, 2)]
    assert cached == [0, 99, 0, 99, 0]
    assert caplog.text.count("To stay within --disk-cache-bytes") == 2
    after_restart(loaded, tmp_path, TOKENS, max_bytes)
    assert "907 tokens" in caplog.text
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert theirs.stat().st_size == 10**6


def test_a_file_is_not_read_for_a_few_tokens(models, tmp_path, monkeypatch):
    after_restart(models("dense"), tmp_path, TOKENS)
    (path,) = tmp_path.glob("*.safetensors")
    monkeypatch.setattr(prefix_store, "BYTES_PER_SAVED_TOKEN", path.stat().st_size // 100)
    assert after_restart(models("dense"), tmp_path, [*TOKENS[:50], *[1] * 50]) == 0
    assert after_restart(models("dense"), tmp_path, [*TOKENS[:150], *[1] * 50]) == 150


def test_a_disk_that_fails_only_costs_a_prefill(models, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert after_restart(models("dense"), tmp_path / "file" / "folder", TOKENS[:100]) == 0
    assert "could not be stored" in caplog.text


def test_a_write_that_fails_deletes_no_file(models, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise MlxSpecError("No space left on device")

    after_restart(models("dense"), tmp_path, TOKENS[:100])
    (path,) = tmp_path.glob("*.safetensors")
    monkeypatch.setattr(prefix_store, "write_snapshot", fill_the_disk)
    assert after_restart(models("dense"), tmp_path, TOKENS[:120], int(1.5 * path.stat().st_size)) == 100
    assert list(tmp_path.glob("*.safetensors")) == [path]


def test_a_folder_that_has_been_deleted_comes_back_private(models, tmp_path):
    after_restart(models("dense"), tmp_path / "gone", TOKENS[:100])
    assert stat.S_IMODE((tmp_path / "gone").stat().st_mode) == 0o700


def test_a_server_continues_a_conversation_after_a_restart(tiny, tmp_path):
    folder = tmp_path / "new" / "prefixes"
    body = {"messages": [{"role": "user", "content": words(80)}], "max_tokens": 8, "temperature": 0}
    answers = []
    for _ in range(2):
        with Server("--model", tiny("qwen3_5"), "--precise", "--prompt-cache-dir", folder) as server:
            answers.append(server.ask("/v1/chat/completions", body)[1])
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(timeout=30) == 0
    cold, warm = answers
    assert warm["choices"] == cold["choices"]
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == warm["usage"]["prompt_tokens"] - 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
