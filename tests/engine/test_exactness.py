"""Drafting changes the speed and never the text."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors

from mlx_spec import load, stream_generate
from mlx_spec.engine.loop import run_round
from mlx_spec.engine.sequence import Sequence
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.kernels.sampling import SamplingParams
from tests.support.models import FIXTURES, HYBRID, assert_close, load_mlx_lm_model
from tests.support.trees import Oracle, with_oracle

PROMPT = list(range(70, 83))
KINDS = ["llama", "qwen3", "qwen3_5", "qwen3_5_moe"]
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "min_p": 0.01, "seed": 5}


def tokens_of(responses):
    return [response.token for response in responses]


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("backend_name", ["auto", "mlx"])
@pytest.mark.parametrize("kind", KINDS)
def test_drafted_text_is_plain_text(tiny, kind, backend_name, options):
    model, tokenizer = load(tiny(kind), backend=backend_name)
    plain = list(stream_generate(model, tokenizer, PROMPT, 40, tree_size=1, **options))
    assert len(plain) == 40
    assert plain[-1].stats.tokens_per_pass == 1
    for size in (2, 5, 16, 64):
        drafting = with_oracle(model, PROMPT + tokens_of(plain), accuracy=0.6 if size < 16 else 0.2)
        drafted = list(stream_generate(drafting, tokenizer, PROMPT, 40, tree_size=size, prefill_step_size=5, **options))
        assert [(r.token, r.text, r.finish_reason) for r in drafted] == [
            (r.token, r.text, r.finish_reason) for r in plain
        ]
        assert 1 < drafted[-1].stats.passes < 33
        assert sum(r.from_draft for r in drafted) == 39 - drafted[-1].stats.passes


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("backend_name", ["auto", "mlx"])
@pytest.mark.parametrize(
    "weaver", [None, FIXTURES / "weaver_v1", FIXTURES / "uzu_bundle"], ids=["none", "v1", "bundle"]
)
def test_with_the_real_drafter_code(weaver, backend_name, options):
    model, tokenizer = load(HYBRID, drafter=FIXTURES / "dflash", weaver=weaver, backend=backend_name, precise=True)
    plain, *drafted = (stream_generate(model, tokenizer, PROMPT, 12, tree_size=n, **options) for n in (1, 3, 64))
    assert [tokens_of(responses) for responses in drafted] == [tokens_of(plain)] * 2


@pytest.mark.parametrize("backend_name", ["auto", "mlx"])
@pytest.mark.parametrize("kind", KINDS)
def test_text_and_state_are_stock_mlx_lms_wherever_a_reply_stops(tiny, kind, backend_name):
    (model, tokenizer), stock = load(tiny(kind), backend=backend_name, precise=True), load_mlx_lm_model(tiny(kind))
    expected = tokens_of(mlx_lm.stream_generate(stock, tokenizer, PROMPT, 14))
    drafting, inside_a_path = with_oracle(model, PROMPT + expected), 0
    for count in range(1, 15):
        cache, stock_cache = make_prompt_cache(drafting), make_prompt_cache(stock)
        responses = stream_generate(drafting, tokenizer, PROMPT, 30, tree_size=6, prompt_cache=cache)
        taken = [next(responses) for _ in range(count)]
        responses.close()
        inside_a_path += taken[-1].from_draft
        assert tokens_of(taken) == expected[:count]
        stock(mx.array([PROMPT + expected[:count]]), cache=stock_cache)
        for ours, theirs in zip(cache, stock_cache, strict=True):
            if hasattr(theirs, "offset"):
                assert ours.offset == theirs.offset
                assert_close(ours.keys, theirs.keys[:, :, : theirs.offset])
                assert_close(ours.values, theirs.values[:, :, : theirs.offset])
            else:
                assert_close(ours[0], theirs[0])
                assert_close(ours[1], theirs[1])
    assert 4 <= inside_a_path <= 12


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_prompt_cache_goes_on_where_it_stopped(tiny, kind):
    model, tokenizer = load(tiny(kind))
    cache = model.make_cache()
    first = tokens_of(stream_generate(model, tokenizer, PROMPT, 5, prompt_cache=cache))
    whole = tokens_of(stream_generate(model, tokenizer, [*PROMPT, *first, 8, 9], 12, **SAMPLED))
    drafting = with_oracle(model, [8, 9, *whole])
    assert tokens_of(stream_generate(drafting, tokenizer, [8, 9], 12, prompt_cache=cache, **SAMPLED)) == whole


def test_a_callers_functions_see_what_plain_decoding_shows_them(tiny):
    (model, tokenizer), stock = load(tiny(), precise=True), load_mlx_lm_model(tiny())

    def run(stream, model, **options):
        histories, shown = [], []

        def spy(tokens, logits):
            histories.append(tokens.tolist())
            return logits

        def second_best(logprobs):
            shown.append(logprobs)
            return mx.argsort(logprobs, axis=-1)[:, -2]

        processors = [spy, *make_logits_processors(repetition_penalty=1.5)]
        responses = list(
            stream(model, tokenizer, PROMPT, 20, sampler=second_best, logits_processors=processors, **options)
        )
        return responses, histories, shown

    expected, _, stock_shown = run(mlx_lm.stream_generate, stock)
    text = PROMPT + tokens_of(expected)
    responses, histories, shown = run(stream_generate, with_oracle(model, text), tree_size=8)
    assert tokens_of(responses) == tokens_of(expected)
    assert responses[-1].stats.tokens_per_pass > 2
    assert histories == [text[: len(PROMPT) + n] for n in range(20)]
    assert_close(mx.concatenate(shown), mx.concatenate(stock_shown[:20]))
    assert_close(mx.stack([r.logprobs for r in responses]), mx.stack([r.logprobs for r in expected]))


def test_a_processor_leaves_the_noise_where_it_was(llama):
    model, tokenizer = llama
    expected = tokens_of(stream_generate(model, tokenizer, PROMPT, 20, **SAMPLED))
    drafting, unchanged = with_oracle(model, PROMPT + expected), [lambda _, logits: logits]
    assert (
        tokens_of(stream_generate(drafting, tokenizer, PROMPT, 20, logits_processors=unchanged, **SAMPLED)) == expected
    )


def test_the_seed_decides_the_text(llama):
    texts = [tokens_of(stream_generate(*llama, PROMPT, 10, temperature=1.0, seed=s)) for s in (1, 1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(map(tuple, texts))) == 4


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_reply_does_not_depend_on_its_batch(tiny, kind):
    model, tokenizer = load(tiny(kind))
    prompts, generations, expected = [PROMPT, PROMPT[:2], PROMPT * 3], [], []
    for seed, prompt in enumerate(prompts):
        expected.append(prompt + tokens_of(stream_generate(model, tokenizer, prompt, 15, temperature=0.7, seed=seed)))
        settings = SequenceSettings(15, 3 * seed + 1, SamplingParams(0.7, seed=seed), prefill_step_size=8)
        generations.append(
            Sequence(SequenceState(model.target, Oracle(expected[-1])), prompt, settings, model.target.backend)
        )
    while running := [generation for generation in generations if not generation.finish_reason]:
        list(run_round(model.target, running))
    assert [generation.tokens for generation in generations] == expected
