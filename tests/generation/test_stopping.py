import shutil

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_spec import load, stream_generate
from mlx_spec.generation.repetition import is_looping
from mlx_spec.generation.stop_strings import TextStream
from tests.support.models import EOS
from tests.support.trees import with_oracle

PROMPT = [1, 2, 3]


def recite(model, tokenizer, script, **options):
    """The reply of a model that is made to say `script`, which the drafter knows."""
    tokens = iter(script)
    drafting = with_oracle(model, PROMPT + script, accuracy=1)
    options = {"sampler": lambda _: mx.array([next(tokens)]), "tree_size": 32, **options}
    return list(stream_generate(drafting, tokenizer, PROMPT, **options))


@pytest.mark.parametrize("eos", [EOS, 300, 301])
def test_every_eos_id_stops_inside_a_path(tiny, tmp_path, eos):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [300, 301]}')
    model, tokenizer = load(folder)
    words, cache = tokenizer.encode("Hi you"), model.make_cache()
    responses = recite(model, tokenizer, [*words, eos, 5, 6, 7], prompt_cache=cache)
    assert "".join(r.text for r in responses) == "Hi you"
    assert [r.finish_reason for r in responses] == [None] * len(words) + ["stop"]
    assert (responses[-1].token, responses[-1].stats.passes) == (eos, 1)
    assert cache[0].offset == len(PROMPT) + len(words) + 1


@pytest.mark.parametrize("limit", [1, 2, 7])
def test_max_tokens_inside_a_path(llama, limit):
    responses = recite(*llama, list(range(40, 60)), max_tokens=limit)
    assert [r.finish_reason for r in responses] == [None] * (limit - 1) + ["length"]


def test_a_stop_string_across_tokens_inside_a_path(llama):
    responses = recite(*llama, llama[1].encode("ONE, TW. TWO THREE"), stop=["TWO", "THREE"])
    assert "".join(r.text for r in responses) == "ONE, TW. "
    assert (len(responses), responses[-1].finish_reason, responses[-1].stats.passes) == (12, "stop", 1)


def test_text_held_for_a_stop_string_comes_out_at_the_end(llama):
    assert "".join(r.text for r in recite(*llama, [*llama[1].encode("A ST"), EOS], stop="STOP")) == "A ST"


def test_characters_are_never_split(llama):
    text = "Größe 日本語 🙂👍🏽!"
    responses = recite(*llama, [*llama[1].encode(text), EOS])
    assert "".join(r.text for r in responses) == text
    assert "" in [r.text for r in responses[:-1]]


def test_the_context_length_ends_a_reply(llama):
    responses = list(stream_generate(*llama, [5] * 395, max_tokens=-1))
    assert (len(responses), responses[-1].finish_reason) == (5, "length")


@settings(max_examples=200)
@given(text=st.text("AB🙂", max_size=12), stop=st.text("AB🙂", min_size=1, max_size=3))
def test_the_stream_is_the_text_up_to_its_stop(llama, text, stop):
    stream, pieces = TextStream(llama[1].detokenizer, [stop]), []
    for token in llama[1].encode(text):
        if not stream.stopped:
            pieces.append(stream.add(token))
    assert "".join(pieces) + stream.finish() == text.partition(stop)[0]
    assert stream.stopped == (stop in text)


def test_loops_are_told_from_a_repeated_passage():
    passage = list(range(40))
    assert is_looping(passage * 3)
    assert is_looping([1, 2] * 20)
    assert not is_looping(passage * 2)
    assert not is_looping([])
