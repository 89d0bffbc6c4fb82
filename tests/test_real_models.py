"""Runs the real SmolLM2 models and the examples in the docs. The models are downloaded once into the hub's cache."""

import re
import shlex
from functools import partial
from pathlib import Path

import mlx_lm
import pytest

from bench import check_pairing
from mlx_spec import Chat, draft, load, stream_generate
from mlx_spec.cli.main import run
from mlx_spec.kernels import select
from mlx_spec.prompting.chat_template import prompt_tokens, user_turn
from mlx_spec.zoo.cards import read_card
from tests.support.models import load_mlx_lm_model

PROMPT = "Write a python function to merge two sorted lists"


def tokens_of(responses):
    return [response.token for response in responses]


def test_greedy_text_with_the_ngram_cache_equals_mlx_lms_in_float32():
    model, tokenizer = load("smollm2-135m", drafter=None, precise=True)
    prompt = tokenizer.encode("def add(a, b):\n    return a + b\n\ndef sub(a, b):")
    expected = list(mlx_lm.stream_generate(load_mlx_lm_model(model.folder), tokenizer, prompt, 24))
    responses = list(stream_generate(model, tokenizer, prompt, 24, tree_size=4))
    assert tokens_of(responses) == tokens_of(expected)
    assert [response.text for response in responses] == [response.text for response in expected]
    assert responses[-1].stats.tokens_per_pass > 1.2


@pytest.fixture(scope="module")
def bundled():
    # Only the CPU kernels give the same bits for any number of rows, so a GPU has to compute in float32.
    model, tokenizer = load("smollm2-360m", lookup=False, precise=select.on_gpu())
    assert model.drafter == model.weaver == "smollm2-360m (bundled)"
    return model, tokenizer


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_p": 0.95, "seed": 1}], ids=["greedy", "sampled"])
def test_the_bundled_drafter_gives_the_text_of_plain_decoding_in_fewer_passes(bundled, options):
    prompt = prompt_tokens(bundled[1], user_turn(PROMPT))
    plain = tokens_of(stream_generate(*bundled, prompt, 80, tree_size=1, **options))
    for size in ("auto", 8, 24):
        drafted = list(stream_generate(*bundled, prompt, 80, tree_size=size, **options))
        assert tokens_of(drafted) == plain
        if size != "auto":  # How much "auto" drafts depends on the clock.
            assert drafted[-1].stats.tokens_per_pass > 2.5


def test_a_second_turn_drafts_from_the_cached_state(bundled):
    chats = {size: Chat(*bundled) for size in (1, 8)}
    second_replies = {}
    for size, chat in chats.items():
        chat.send(PROMPT, max_tokens=30, tree_size=size)
        second_replies[size] = chat.send("Now write one that reverses a string.", max_tokens=40, tree_size=size)
    assert chats[1].messages == chats[8].messages
    assert second_replies[8].stats.cached_tokens > 30
    assert second_replies[8].stats.tokens_per_pass > 1.5


def test_the_135m_model_has_a_bundled_drafter_and_can_itself_draft_for_the_360m_model(bundled):
    small, tokenizer = load("smollm2-135m", lookup=False, precise=select.on_gpu())
    prompt = prompt_tokens(tokenizer, user_turn(PROMPT))
    assert small.drafter == "smollm2-135m (bundled)"
    for model, options in ((small, {}), (bundled[0], {"draft_model": small})):
        plain = list(stream_generate(model, tokenizer, prompt, 40, tree_size=1, **options))
        drafted = list(stream_generate(model, tokenizer, prompt, 40, tree_size=8, **options))
        assert tokens_of(drafted) == tokens_of(plain)
        assert drafted[-1].stats.tokens_per_pass > 1.25


@pytest.mark.slow
def test_check_pairing_passes_a_good_drafter_and_fails_a_weak_one_or_one_without_a_weaver(monkeypatch):
    assert check_pairing.check("smollm2-360m", max_tokens=40) is None
    monkeypatch.setattr(check_pairing, "PROMPTS", ["Tell a story about the sea."])  # Prose is hard to draft.
    assert "which is under 4" in check_pairing.check("smollm2-135m", max_tokens=20)
    monkeypatch.setattr(check_pairing, "load", partial(load, weaver=None))
    assert "without a Weaver" in check_pairing.check("smollm2-360m")


def examples(page, language):
    text = (Path(__file__).parents[1] / page).read_text()
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "docs/python.md", "docs/tools.md", "docs/from-mlx-lm.md", "docs/long-contexts.md"),
        pytest.param("docs/images.md", marks=pytest.mark.slow),
    ],
)
def test_the_python_examples_in_the_docs_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {})
    assert len(capsys.readouterr().out) > 10


def test_the_command_line_examples_in_the_docs_run(capsys):
    lines = "".join(examples("docs/cli.md", "sh")).splitlines()
    assert [run(shlex.split(line)[1:]) for line in lines] == [0, 0]
    assert capsys.readouterr().out.startswith(('"red"', '"blue"'))


def test_the_example_drafter_in_the_docs_drafts_and_keeps_the_text():
    names = {}
    exec(examples("docs/adding.md", "python")[0], names)  # It compares the texts itself.
    assert len(draft(names["drafted"], [1, 2, 3], tree_size=6)) == 6


def test_the_example_card_in_the_docs_can_be_read(tmp_path):
    (tmp_path / "new.toml").write_text(examples("docs/adding.md", "toml")[0])
    assert str(read_card(tmp_path / "new.toml").pairings[0].drafter) == "owner/drafter/speculator"
