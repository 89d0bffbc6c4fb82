import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx_lm
import pytest

import mlx_spec
from mlx_spec import MlxSpecError, generate, load, stream_generate
from mlx_spec.checkpoints.target import context_length


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "string or a list"),
        ("a\udcff", {}, "Unicode"),
        ([1] * 401, {}, "context length is 400"),
        ([512], {}, "token id"),
        ([-1], {}, "token id"),
        (mx.array([[1, 2]]), {}, "token id"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"max_tokens": -2}, "max_tokens"),
        ("a", {"tree_size": 65}, "1 to 64"),
        ("a", {"tree_size": "big"}, "tree_size"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"top_k": 1.5}, "top_k"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"prefill_step_size": 0}, "prefill_step_size"),
        ("a", {"sampler": mx.argmax, "temperature": 1}, "not both"),
        ("a", {"temp": 1}, "no keyword 'temp'"),
        ("a", {"kv_bits": 4}, "cannot be quantized"),
        ("a", {"input_embeddings": 1}, "does not support input_embeddings"),
        ("a", {"prompt_cache": []}, "prompt_cache"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_argument_is_named(llama, prompt, options, message):
    with pytest.raises(MlxSpecError, match=message) as caught:
        generate(*llama, prompt, **options)
    assert isinstance(caught.value, ValueError)


def test_a_stock_model_is_refused(tiny):
    with pytest.raises(MlxSpecError, match=r"mlx_spec\.load"):
        generate(*mlx_lm.load(str(tiny())), "a")


def test_every_kind_of_prompt_and_tokenizer(llama):
    model, tokenizer = llama
    ids = tokenizer.encode("hello there")
    texts = [generate(model, tokenizer, prompt, max_tokens=6) for prompt in ("hello there", ids, mx.array(ids))]
    assert texts == [generate(model, tokenizer._tokenizer, ids, max_tokens=6)] * 3


def test_it_prints_only_when_asked(tiny, capsys):
    model, tokenizer, config = load(tiny(), return_config=True)
    text = generate(model, tokenizer, "a", max_tokens=5)
    assert (config["model_type"], *capsys.readouterr()) == ("llama", "", "")
    generate(model, tokenizer, "a", verbose=True, max_tokens=5)
    assert capsys.readouterr().out.startswith(f"==========\n{text}\n==========\nPrompt: ")


def test_prefill_progress(llama):
    calls = []
    generate(*llama, [1] * 10, max_tokens=3, prefill_step_size=4, prompt_progress_callback=lambda *a: calls.append(a))
    assert calls == [(0, 10), (4, 10), (8, 10), (10, 10)]


def test_replies_run_in_threads_and_move_between_them(tiny):
    with ThreadPoolExecutor(1) as pool:
        pair = pool.submit(load, tiny("qwen3_5")).result()
    expected = [generate(*pair, [n, 5, 6], max_tokens=20) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: generate(*pair, [n, 5, 6], max_tokens=20), range(4))) == expected
        responses = stream_generate(*pair, [0, 5, 6], max_tokens=20)
        moved = [pool.submit(next, responses).result() if n % 2 else next(responses) for n in range(20)]
    assert "".join(response.text for response in moved) == expected[0]
    assert moved[1].logprobs.argmax().item() == moved[1].token


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert context_length({"max_position_embeddings": 40960, "rope_scaling": yarn}) == 131072
    assert context_length({"text_config": {"max_position_embeddings": 7}}) == 7


def test_the_public_names_exist_and_need_no_pytorch():
    assert all(callable(getattr(mlx_spec, name)) for name in mlx_spec.__all__)
    script = "import sys, mlx_spec.cli.main; print({'mlx.core', 'mlx_lm', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
