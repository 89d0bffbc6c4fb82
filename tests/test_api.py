"""The public functions: their arguments, their output and their imports."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import requires

import mlx.core as mx
import mlx_lm
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
def test_the_error_for_a_bad_argument_names_it_and_is_a_value_error(llama, prompt, options, message):
    with pytest.raises(MlxSpecError, match=message) as caught:
        generate(*llama, prompt, **options)
    assert isinstance(caught.value, ValueError)


def test_a_model_that_mlx_lm_loaded_is_refused(tiny):
    with pytest.raises(MlxSpecError, match=r"mlx_spec\.load"):
        generate(*mlx_lm.load(str(tiny())), "a")


def test_every_kind_of_prompt_and_tokenizer_gives_the_same_text(llama):
    model, tokenizer = llama
    ids = tokenizer.encode("hello there")
    expected = generate(model, tokenizer._tokenizer, ids, max_tokens=6)  # This is Hugging Face's own tokenizer.
    for prompt in ("hello there", ids, mx.array(ids)):
        assert generate(model, tokenizer, prompt, max_tokens=6) == expected


def test_load_prints_nothing_and_generate_prints_only_when_verbose(tiny, capsys):
    model, tokenizer, config = load(tiny(), return_config=True)
    assert config["model_type"] == "llama"
    text = generate(model, tokenizer, "a", max_tokens=5)
    assert capsys.readouterr() == ("", "")
    generate(model, tokenizer, "a", verbose=True, max_tokens=5)
    assert capsys.readouterr().out.startswith(f"==========\n{text}\n==========\nPrompt: ")


def test_progress_is_reported_before_each_prefill_chunk_and_at_the_end(llama):
    calls = []

    def report(processed, total):
        calls.append((processed, total))

    generate(*llama, [1] * 10, max_tokens=3, prefill_step_size=4, prompt_progress_callback=report)
    assert calls == [(0, 10), (4, 10), (8, 10), (10, 10)]


def test_a_model_that_one_thread_loaded_runs_on_others_and_a_stream_can_move_between_them(tiny):
    with ThreadPoolExecutor(1) as pool:
        loaded = pool.submit(load, tiny("qwen3_5")).result()
    prompts = [[first, 5, 6] for first in range(4)]

    def reply_to(prompt):
        return generate(*loaded, prompt, max_tokens=20)

    expected = [reply_to(prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply_to, prompts)) == expected
        stream = stream_generate(*loaded, prompts[0], max_tokens=20)
        responses = []
        for _ in range(10):
            responses.append(next(stream))
            responses.append(pool.submit(next, stream).result())
    assert "".join(response.text for response in responses) == expected[0]
    assert responses[1].logprobs.argmax().item() == responses[1].token


def test_the_context_length_follows_yarn_scaling_and_a_nested_text_config():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert context_length({"max_position_embeddings": 40960, "rope_scaling": yarn}) == 131072
    assert context_length({"text_config": {"max_position_embeddings": 7}}) == 7


def test_every_exported_name_exists():
    assert all(callable(getattr(mlx_spec, name)) for name in mlx_spec.__all__)


def test_the_command_starts_without_importing_mlx_or_pytorch(tmp_path):
    # PyTorch is not installed, so an empty stand-in reveals an import that would use it wherever it is installed.
    (tmp_path / "torch.py").touch()
    search_path = [str(tmp_path), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    script = """
import sys
import mlx_spec.cli.main
print({"mlx.core", "mlx_lm", "torch"} & set(sys.modules))
import torch
print(torch.__file__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == ["set()", str(tmp_path / "torch.py")]


def all_dependencies(distribution, extra):
    """Return the names of all packages that installing `distribution[extra]` brings, directly or not."""
    seen = set()
    pending = [(distribution, extra)]
    while pending:
        name, extra = pending.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        for requirement in map(Requirement, requires(name) or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                dependency = canonicalize_name(requirement.name)
                pending += [(dependency, its_extra) for its_extra in ("", *requirement.extras)]
    return {name for name, _ in seen}


def test_installing_the_package_does_not_install_pytorch():
    dependencies = all_dependencies("mlx-spec", extra="serve")
    assert {"mlx-lm", "transformers", "fastapi"} <= dependencies
    assert "torch" not in dependencies
