"""`kv_bits`, `max_kv_size` and `kv_budget` save memory, and give a text that depends on nothing but the request."""

from functools import cache, partial
from unittest.mock import Mock

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_spec import Chat, MlxSpecError, batch_generate, generate, load, stream_generate
from mlx_spec.generation import kv_calibration
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.targets.native import eviction
from mlx_spec.targets.native.decoder import NativeTarget
from tests.support.architectures import SLIDING
from tests.support.arrays import normal
from tests.support.models import FIXTURES, HYBRID, QWEN4_MLX, assert_close
from tests.support.requests import kept_state, new_request
from tests.support.trees import with_oracle

LONG = {"max_position_embeddings": 4000, "head_dim": 32}
PROMPT = np.random.default_rng(0).integers(0, 500, 240).tolist()
FOUR_BITS = {"kv_bits": 4, "kv_group_size": 32}
CASES = {
    "bits from the start": ("llama", {**FOUR_BITS, "quantized_kv_start": 0}),
    "bits within the prompt": ("qwen3_5", {**FOUR_BITS, "quantized_kv_start": 50}),
    "bits within the reply": ("llama", {**FOUR_BITS, "quantized_kv_start": 250}),
    "bits, shared caches": ("gemma4_text", {**FOUR_BITS, "quantized_kv_start": 50}),
    "bits, sinks": ("gpt_oss", {**FOUR_BITS, "quantized_kv_start": 50}),
    "bits, sparse attention": ("qwen4", {**FOUR_BITS, "quantized_kv_start": 50}),
    "bits, wrapped": ("olmoe", {**FOUR_BITS, "quantized_kv_start": 50}),
    "window": ("qwen3", {"max_kv_size": 20}),
    "window, wrapped": ("mimo", {"max_kv_size": 20}),
    "budget": ("llama", {"kv_budget": 48}),
    "budget, hybrid": ("qwen3_5", {"kv_budget": 48}),
    "budget, shared caches": ("gemma4_text", {"kv_budget": 48}),
    "budget and bits": ("qwen3", {"kv_budget": 48, **FOUR_BITS, "quantized_kv_start": 200}),
}
each_case = pytest.mark.parametrize(("kind", "options"), CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def models(tiny):
    return cache(lambda kind: load(QWEN4_MLX if kind == "qwen4" else tiny(kind, **LONG), precise=kind != "llama"))


def tokens_of(responses):
    return [response.token for response in responses]


def assert_same_reply(model, actual, expected):
    assert tokens_of(actual) == tokens_of(expected)
    is_bit_exact = model.backend == "cpu" and isinstance(model.target, NativeTarget)
    logprobs = [mx.stack([response.logprobs for response in reply]) for reply in (actual, expected)]
    assert_close(*logprobs, atol=0 if is_bit_exact else 0.02)


@each_case
def test_the_reply_depends_on_neither_the_drafts_nor_the_prefill_chunks_nor_the_batch(models, kind, options):
    model, tokenizer = models(kind)
    plain = list(stream_generate(model, tokenizer, PROMPT, 40, tree_size=1, **options))
    assert tokens_of(plain) != tokens_of(stream_generate(model, tokenizer, PROMPT, 40, tree_size=1))

    drafting = with_oracle(model, PROMPT + tokens_of(plain))
    drafted = list(stream_generate(drafting, tokenizer, PROMPT, 40, tree_size=12, prefill_step_size=37, **options))
    assert 1.5 < drafted[-1].stats.tokens_per_pass < 12
    assert_same_reply(model, drafted, plain)
    batch = batch_generate(drafting, tokenizer, [[7], PROMPT], max_tokens=40, return_token_ids=True, **options)
    assert batch.token_ids[1] == tokens_of(plain)


@each_case
def test_the_reply_does_not_depend_on_the_earlier_turns_of_a_chat(models, kind, options):
    model, tokenizer = models(kind)
    chat = Chat(model, tokenizer, system="Some rules. " * 20)
    cached = []
    for text in ("A long question. " * 12, "More", None, "Another question. " * 3, "More"):
        if text is None:
            del chat.messages[1:]
            continue
        fresh = Chat(model, tokenizer)
        fresh.messages = list(chat.messages)
        reply = list(chat.stream(text, max_tokens=20, **options))
        assert_same_reply(model, reply, list(fresh.stream(text, max_tokens=20, **options)))
        cached.append(reply[0].stats.cached_tokens)
    assert cached[1] > 250
    assert cached[3] > 100


def test_a_quantization_is_tried_once_for_a_model(tiny, monkeypatch):
    model, tokenizer = load(tiny())
    stream_generate(model, tokenizer, "a", **FOUR_BITS)
    monkeypatch.setattr(model.target, "verify", Mock(side_effect=AssertionError))
    stream_generate(model, tokenizer, "a", **FOUR_BITS)
    with pytest.raises(MlxSpecError, match="cannot be quantized"):
        stream_generate(model, tokenizer, "a", kv_bits=8, kv_group_size=32)


@pytest.mark.parametrize("kind", ["qwen3", "mimo"])
@pytest.mark.parametrize(("prompt_length", "mlx_lm_step_size"), [(9, 2048), (60, 1)])
def test_max_kv_size_gives_mlx_lms_tokens(tiny, models, kind, prompt_length, mlx_lm_step_size):
    prompt = PROMPT[:prompt_length]
    theirs = mlx_lm.load(str(tiny(kind, **LONG)))
    expected = tokens_of(
        mlx_lm.stream_generate(*theirs, prompt, 300, max_kv_size=12, prefill_step_size=mlx_lm_step_size)
    )
    model, tokenizer = models(kind)
    drafting = with_oracle(model, prompt + expected)
    ours = list(stream_generate(drafting, tokenizer, prompt, 300, max_kv_size=12, tree_size=16))
    assert tokens_of(ours) == expected
    assert ours[-1].stats.tokens_per_pass > 2


@pytest.mark.parametrize("kind", ["qwen3", "mimo"])
def test_each_library_continues_a_rotating_cache_that_the_other_filled(tiny, models, kind):
    theirs = mlx_lm.load(str(tiny(kind, **LONG)))

    ours = models(kind)
    libraries = {"mlx-lm": partial(mlx_lm.stream_generate, *theirs), "mlx-spec": partial(stream_generate, *ours)}

    def continuation(writer, reader):
        prompt_cache = make_prompt_cache(theirs[0], 12) if writer == "mlx-lm" else ours[0].make_cache(12)
        list(libraries[writer](PROMPT[:5], 150, prompt_cache=prompt_cache))
        return tokens_of(libraries[reader]([3], 30, prompt_cache=prompt_cache))

    expected = continuation("mlx-lm", "mlx-lm")
    assert continuation("mlx-lm", "mlx-spec") == expected
    assert continuation("mlx-spec", "mlx-lm") == expected


def bytes_after(loaded, length, **options):
    request = new_request(*loaded, (PROMPT * 10)[:length], max_tokens=3, options={"tree_size": 4, **options})
    list(run_alone(request))
    return request.sequence.state.nbytes


def test_sliding_layers_stop_growing(tiny):
    windowed = load(tiny(sliding_window=16, layer_types=SLIDING, **LONG))
    full = load(tiny(**LONG))
    growth = [bytes_after(loaded, 2048) - bytes_after(loaded, 512) for loaded in (windowed, full)]
    assert growth[0] == growth[1] / 2 > 0  # One of the two layers slides.


@pytest.mark.parametrize("drafter", ["dflash", "uzu_bundle", "target_qwen3_5", "small"])
def test_with_a_budget_neither_the_target_nor_its_drafter_grows(tiny, drafter):
    folder = tiny("qwen3_5", **LONG) if drafter == "small" else FIXTURES / drafter
    loaded = load(HYBRID, drafter=folder, model_config={"max_position_embeddings": 4000})
    assert loaded[0].drafter is not None
    assert bytes_after(loaded, 1536, kv_budget=64) == bytes_after(loaded, 512, kv_budget=64)
    assert bytes_after(loaded, 1536, kv_budget=64) < bytes_after(loaded, 1536) / 2


def test_with_a_budget_an_mtp_head_that_does_not_draft_holds_few_hidden_states():
    loaded = load(HYBRID, drafter=HYBRID, model_config={"max_position_embeddings": 4000}, precise=True)
    chat = Chat(*loaded)
    chat.send("one two " * 300, max_tokens=200, tree_size=1, kv_budget=64, logit_bias={511: -99})
    state = kept_state(chat).draft_state
    backlog = sum(part.shape[0] for part in state.backlog)
    assert backlog <= 128
    assert state.cache.offset + backlog == len(kept_state(chat).tokens)

    fresh = Chat(*loaded)
    fresh.messages = list(chat.messages)
    options = {"max_tokens": 12, "kv_budget": 64}
    assert chat.send("On", tree_size=6, **options).text == fresh.send("On", tree_size=1, **options).text


def test_a_budget_that_is_never_reached_changes_nothing(models):
    assert generate(*models("llama"), PROMPT, kv_budget=512) == generate(*models("llama"), PROMPT)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_expected_attention_is_the_papers_trigonometric_series(interleaved):
    """The paper sums |center| |key| cos(frequency * distance + phase) over the bands, from keys before RoPE."""
    rope = Rope(Rope.plain(8, 100).periods, interleaved=interleaved)
    spec = AttentionSpec(2, 1, 8, 1.0, rope)
    centers = normal(2, 8, seed=1)
    keys = normal(1, 20, 8, seed=2)

    def as_complex(x):
        x = np.array(x)
        return x[..., ::2] + 1j * x[..., 1::2] if interleaved else x[..., :4] + 1j * x[..., 4:]

    products = as_complex(centers)[:, None, None] * as_complex(keys)[0, :, None].conj()  # [head, key, 1, band]
    distances = 25 + np.array(eviction.DISTANCES) - np.arange(20)[:, None]
    angles = distances[..., None] / np.array(rope.periods, np.float64) + np.angle(products)
    expected = (np.abs(products) * np.cos(angles)).sum(-1).mean(-1)
    assert_close(eviction.center_scores(rope.rotate(keys[None], 0)[0], centers, spec, 25)[0], expected, 5e-3)
    assert_close(eviction.band_magnitudes(keys, spec), np.abs(as_complex(keys)))


def test_the_key_that_the_queries_point_at_survives_with_the_sinks_and_the_latest(models):
    model, tokenizer = models("qwen3_5")
    budget = kv_calibration.calibrated_budget(model, tokenizer, 32)
    ((index, statistics),) = budget.statistics.items()
    cache = model.target.make_cache()
    keys = 0.01 * normal(2, 128, 32)
    keys[0, 40, 8:] = 100 * statistics.centers[0, 8:]  # RoPE leaves these channels alone.
    keys[1, 70, 8:] = 100 * statistics.centers[7, 8:]
    values = normal(2, 128, 32, seed=1)
    values[..., 0] = mx.arange(128) / 1024
    cache.states[index].restore(keys, values)
    budget.evict(cache, position=128)
    positions = (cache.states[index].export()[1][..., 0] * 1024).tolist()
    for kept, favorite in zip(positions, (40, 70), strict=True):
        assert len(kept) == 32
        assert kept == sorted(kept)
        assert {0, 1, 2, 3, favorite, favorite + 1, *range(122, 128)} <= set(kept)


def test_the_calibration_is_kept_and_a_damaged_one_is_made_again(tiny, empty_cache, monkeypatch):
    measure = Mock(wraps=kv_calibration._measure)
    monkeypatch.setattr(kv_calibration, "_measure", measure)

    def reply():
        return generate(*load(tiny()), PROMPT, max_tokens=20, kv_budget=32)

    assert reply() == reply()
    assert measure.call_count == 1
    (path,) = (empty_cache / "queries").iterdir()
    first = reply()
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert reply() == first
    assert measure.call_count == 2


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("mimo", {"kv_budget": 64}, "kv_budget needs our own layers"),
        ("llama", {"kv_budget": 8}, "kv_budget must be a whole number of 32 or more"),
        ("llama", {"kv_budget": True}, "kv_budget must be"),
        ("qwen3", {"max_kv_size": 4}, "max_kv_size must be a whole number of 5 or more"),
        ("qwen3", {"max_kv_size": 64, "kv_budget": 64}, "max_kv_size does not work together with kv_budget"),
        ("qwen3", {"max_kv_size": 64, **FOUR_BITS}, "max_kv_size does not work together with kv_bits"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused_by_name(models, kind, options, message):
    with pytest.raises(MlxSpecError, match=message):
        stream_generate(*models(kind), "a", **options)


def test_a_budget_is_refused_with_a_callers_cache(llama):
    with pytest.raises(MlxSpecError, match="prompt_cache cannot hold what kv_budget leaves"):
        stream_generate(*llama, "a", kv_budget=64, prompt_cache=llama[0].make_cache())
