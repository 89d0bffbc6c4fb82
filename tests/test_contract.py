"""Scripts that were written for mlx-lm. Each runs on both libraries, and has to give the same."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache, trim_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

import mlx_spec
from tests.support.architectures import SLIDING
from tests.support.models import EOS

TEXT = "one two one two one two one"
MODELS = {
    "dense": ("llama", 0, {}),
    "windowed": ("llama", 0, {"sliding_window": 6, "layer_types": SLIDING}),
    "hybrid": ("qwen3_5", 0, {}),
    "wrapped": ("gpt_oss", 0, {}),
    "recurrent": ("lfm2", 0, {}),
}


@pytest.fixture(params=MODELS)
def folder(request, tiny):
    kind, bits, overrides = MODELS[request.param]
    return str(tiny(kind, bits, **overrides))


def fields(responses):
    names = "text", "token", "prompt_tokens", "generation_tokens", "finish_reason"
    return [[getattr(response, name) for name in names] for response in responses]


def streams(library, model, tokenizer):
    prompts = TEXT, tokenizer.encode(TEXT), mx.array(tokenizer.encode(TEXT))
    return [fields(library.stream_generate(model, tokenizer, prompt, max_tokens=9)) for prompt in prompts]


def reads_logprobs(library, model, tokenizer):
    processors = make_logits_processors({3: 2.0}, repetition_penalty=1.5, presence_penalty=0.3, frequency_penalty=0.2)
    responses = library.stream_generate(model, tokenizer._tokenizer, TEXT, max_tokens=9, logits_processors=processors)
    values = [value for r in responses for value in (r.token, r.logprobs[3].item(), r.logprobs.size)]
    return pytest.approx(values, abs=2e-3) if library is mlx_lm else values


def stops_at_any_end_token(library, model, tokenizer):
    tokenizer.add_eos_token(str(list(library.stream_generate(model, tokenizer, TEXT, max_tokens=4))[-1].token))
    return fields(library.stream_generate(model, tokenizer, TEXT, max_tokens=-1))


def samples_and_reports_progress(library, model, tokenizer):
    calls, sampler = [], make_sampler(temp=0.7, top_k=1)
    options = {"sampler": sampler, "prefill_step_size": 3, "prompt_progress_callback": lambda *c: calls.append(c)}
    return library.generate(model, tokenizer, TEXT, max_tokens=6, **options), calls[0], calls[-1]


def continues_a_cache_that_it_left_early(library, model, tokenizer):
    cache = make_prompt_cache(model)
    for response in library.stream_generate(model, tokenizer, TEXT, prompt_cache=cache):
        if response.generation_tokens == 5:
            break
    offsets = [getattr(layer, "offset", None) for layer in cache]
    trimmed = trim_prompt_cache(cache, 2)
    return (
        offsets,
        trimmed,
        [library.generate(model, tokenizer, " one", max_tokens=7, prompt_cache=cache) for _ in "ab"],
    )


def batches(library, model, tokenizer):
    prompts = [tokenizer.encode(text) for text in (TEXT, "two", "three four")]
    first = library.batch_generate(
        model, tokenizer, prompts, max_tokens=[3, 8, 5], return_token_ids=True, return_prompt_caches=True
    )
    more = [library.batch_generate(model, tokenizer, prompts, first.caches, 4, return_token_ids=True) for _ in "ab"]
    return first.texts, first.token_ids, first.stats.generation_tokens, [result.token_ids for result in more]


def prints_when_verbose(library, model, tokenizer):
    return library.generate(model, tokenizer, TEXT, True, max_tokens=3, max_kv_size=None)


def refuses_what_is_empty(library, model, tokenizer):
    for prompt, limit in (([], 5), (TEXT, 0)):
        with pytest.raises(ValueError, match=r"prompt|max_tokens|tokens"):
            library.generate(model, tokenizer, prompt, max_tokens=limit)


SCRIPTS = (
    streams,
    reads_logprobs,
    stops_at_any_end_token,
    samples_and_reports_progress,
    continues_a_cache_that_it_left_early,
    batches,
    prints_when_verbose,
    refuses_what_is_empty,
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_the_same_after_its_import_is_changed(script, folder):
    ours, theirs = (script(library, *library.load(folder)) for library in (mlx_spec, mlx_lm))
    assert ours == theirs


@pytest.mark.parametrize(
    ("folder", "options"),
    [*((name, {}) for name in MODELS), ("hybrid", {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0})],
    indirect=["folder"],
)
def test_each_library_goes_on_from_a_cache_file_of_the_other(folder, options, tmp_path):
    texts, file = set(), str(tmp_path / "cache.safetensors")
    for writer, reader in ((mlx_lm, mlx_lm), (mlx_lm, mlx_spec), (mlx_spec, mlx_lm)):
        model, tokenizer = writer.load(folder)
        writer.generate(
            model, tokenizer, TEXT, max_tokens=5, prompt_cache=(cache := make_prompt_cache(model)), **options
        )
        save_prompt_cache(file, cache)
        texts.add(reader.generate(*reader.load(folder), TEXT, max_tokens=12, prompt_cache=load_prompt_cache(file)))
    assert len(texts) == 1


def test_the_other_exports_and_keywords(tiny, llama):
    assert set(mlx_lm.__all__) - {"__version__"} <= set(mlx_spec.__all__)
    assert mlx_spec.convert is mlx_lm.convert
    assert mlx_spec.load(tiny(), return_config=True)[2]["eos_token_id"] == EOS
    assert mlx_spec.generate(*llama, TEXT, max_tokens=9, max_kv_size=4) == mlx_spec.generate(*llama, TEXT, max_tokens=9)
    with pytest.raises(mlx_spec.MlxSpecError, match="max_kv_size"):
        mlx_spec.generate(*mlx_spec.load(tiny("qwen2")), TEXT, max_kv_size=4)
    with pytest.raises(mlx_spec.MlxSpecError, match="another model"):
        mlx_spec.generate(*llama, TEXT, prompt_cache=mlx_spec.load(tiny("qwen3_5"))[0].make_cache())


def test_a_cache_of_mlx_lms_has_no_state_for_the_drafter_and_needs_none(tiny):
    stock, tokenizer = mlx_lm.load(str(tiny("llama", 0)))
    caches = [make_prompt_cache(stock) for _ in range(2)]
    for cache in caches:
        mlx_lm.generate(stock, tokenizer, TEXT, max_tokens=2, prompt_cache=cache)
    ours = mlx_spec.load(tiny("llama", 0), drafter=tiny("llama", 8))
    drafted = list(mlx_spec.stream_generate(*ours, TEXT * 4, 30, prompt_cache=caches[0], tree_size=16))
    assert fields(drafted) == fields(mlx_lm.stream_generate(stock, tokenizer, TEXT * 4, 30, prompt_cache=caches[1]))
    assert drafted[-1].stats.tokens_per_pass > 1.2
