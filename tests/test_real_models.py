"""SmolLM2 itself, downloaded once into the hub's cache."""

import re
import shlex
from functools import partial
from pathlib import Path

import mlx_lm
import pytest

from bench import check_pairing
from mlx_spec import Chat, load, stream_generate
from mlx_spec.cli.main import run
from mlx_spec.generation.chat_template import prompt_tokens, user_turn
from mlx_spec.kernels import select
from mlx_spec.zoo.cards import read_card
from tests.support.models import load_mlx_lm_model

PROMPT = "Write a python function to merge two sorted lists"


def test_precise_greedy_text_is_mlx_lms_in_float32():
    model, tokenizer = load("smollm2-135m", drafter=None, precise=True)
    prompt = tokenizer.encode("def add(a, b):\n    return a + b\n\ndef sub(a, b):")
    ours = list(stream_generate(model, tokenizer, prompt, 24))
    stock = list(mlx_lm.stream_generate(load_mlx_lm_model(model.folder), tokenizer, prompt, 24))
    assert [(r.token, r.text) for r in ours] == [(r.token, r.text) for r in stock]
    assert ours[-1].stats.tokens_per_pass > 1.2  # by lookup


@pytest.fixture(scope="module")
def bundled():
    """Only the CPU kernels give the same bits for any number of rows, so a GPU has to compute in float32."""
    model, tokenizer = load("smollm2-360m", lookup=False, precise=select.on_gpu())
    assert model.drafter == model.weaver == "smollm2-360m (bundled)"
    return model, tokenizer


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_p": 0.95, "seed": 1}], ids=["greedy", "sampled"])
def test_the_bundled_pair_gives_plain_text_in_fewer_passes(bundled, options):
    prompt = prompt_tokens(bundled[1], user_turn(PROMPT))
    plain = [response.token for response in stream_generate(*bundled, prompt, 80, tree_size=1, **options)]
    for size in ("auto", 8, 24):
        drafted = list(stream_generate(*bundled, prompt, 80, tree_size=size, **options))
        assert [response.token for response in drafted] == plain
        assert size == "auto" or drafted[-1].stats.tokens_per_pass > 2.5  # the clock decides the first


def test_a_second_turn_drafts_on_the_kept_context(bundled):
    chats = {size: Chat(*bundled) for size in (1, 8)}
    for size, chat in chats.items():
        chat.send(PROMPT, max_tokens=30, tree_size=size)
        last = chat.send("Now write one that reverses a string.", max_tokens=40, tree_size=size)
    assert chats[1].messages == chats[8].messages
    assert last.stats.tokens_per_pass > 1.5


def test_the_small_pair_and_a_small_model_draft(bundled):
    small, tokenizer = load("smollm2-135m", lookup=False, precise=select.on_gpu())
    prompt = prompt_tokens(tokenizer, user_turn(PROMPT))
    assert small.drafter == "smollm2-135m (bundled)"
    for model, options in ((small, {}), (bundled[0], {"draft_model": small})):
        plain, drafted = (list(stream_generate(model, tokenizer, prompt, 40, tree_size=n, **options)) for n in (1, 8))
        assert [r.token for r in drafted] == [r.token for r in plain]
        assert drafted[-1].stats.tokens_per_pass > 1.25


def test_the_weekly_check_passes_a_good_pair_and_fails_a_weak_one_or_one_without_a_weaver(monkeypatch):
    assert check_pairing.check("smollm2-360m", max_tokens=40) is None
    monkeypatch.setattr(check_pairing, "PROMPTS", check_pairing.PROMPTS[:1])
    assert "which is under 4" in check_pairing.check("smollm2-135m", max_tokens=20)
    monkeypatch.setattr(check_pairing, "load", partial(load, weaver=None))
    assert "without a Weaver" in check_pairing.check("smollm2-360m")


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/from-mlx-lm.md"])
def test_the_python_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {})
    assert len(capsys.readouterr().out) > 20


def test_the_command_lines_examples_run(capsys):
    lines = "".join(examples("docs/cli.md", "sh")).splitlines()
    assert [run(shlex.split(line)[1:]) for line in lines] == [0, 0]
    assert capsys.readouterr().out.startswith(('"red"', '"blue"'))


def test_the_example_of_a_card_is_read(tmp_path):
    (tmp_path / "new.toml").write_text(examples("docs/adding.md", "toml")[0])
    assert str(read_card(tmp_path / "new.toml").pairings[0].drafter) == "owner/drafter/speculator"
