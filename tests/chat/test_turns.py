"""A Chat's kept caches never show in its text."""

import json
from contextlib import closing
from functools import cache
from itertools import islice

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from mlx_spec import Chat, MlxSpecError, load, stream_generate
from mlx_spec.generation.chat_template import prompt_tokens, user_turn
from tests.support.architectures import SLIDING
from tests.support.models import edit_json
from tests.support.scripted import WEATHER, saying, write_thinker

LONG = {"max_position_embeddings": 4000}
MODELS = {
    "dense": ("llama", LONG),
    "windowed": ("llama", {**LONG, "sliding_window": 6, "layer_types": SLIDING}),
    "hybrid": ("qwen3_5", LONG),
    "wrapped and windowed": ("gemma3_text", LONG),
    "wrapped and recurrent": ("lfm2", LONG),
}
WORDS = st.sampled_from(["one", "two three", "four five six seven"])
SCHEMAS = st.sampled_from([None, None, {"type": "array", "items": {"type": "boolean"}}])


@pytest.fixture(scope="module")
def models(tiny):
    @cache
    def loaded(name):
        kind, overrides = MODELS[name]
        return load(tiny(kind, 4, **overrides), drafter=tiny(kind, 6, **overrides), precise=True)

    return loaded


@pytest.mark.parametrize("name", MODELS)
def test_any_mix_of_turns_edits_and_stops_equals_cold_plain_runs(models, name):
    loaded, drafted = models(name), []

    class Conversation(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.chat = Chat(*loaded, system="Be brief.")

        @rule(
            text=WORDS,
            size=st.sampled_from([1, 3, 8, "auto"]),
            taken=st.integers(1, 12),
            schema=SCHEMAS,
            heat=st.sampled_from([0, 0.8]),
        )
        def turn(self, text, size, taken, schema, heat):
            options = {"max_tokens": 10, "json_schema": schema, "temperature": heat, "seed": taken}
            prompt = prompt_tokens(loaded[1], self.chat.messages + user_turn(text))
            cold = list(islice(stream_generate(*loaded, prompt, tree_size=1, **options), taken))
            with closing(self.chat.stream(text, tree_size=size, **options)) as responses:
                warm = list(islice(responses, taken))
            assert [response.token for response in warm] == [response.token for response in cold]
            assert self.chat.messages[-1]["content"] == "".join(response.text for response in cold)
            drafted.extend(response.from_draft for response in warm if size != 1)

        @rule(place=st.integers(0, 9), text=WORDS)
        def edit(self, place, text):
            self.chat.messages[place % len(self.chat.messages)]["content"] = text

        @precondition(lambda self: len(self.chat.messages) > 1)
        @rule()
        def take_back(self):
            del self.chat.messages[-2:]

    run_state_machine_as_test(Conversation, settings=settings(max_examples=6, stateful_step_count=9))
    assert 0.2 < sum(drafted) / len(drafted) < 0.95


@pytest.mark.parametrize("name", MODELS)
def test_a_turn_reads_only_what_is_new_though_the_template_drops_the_reasoning(name, tmp_path):
    kind, overrides = MODELS[name]
    model, tokenizer = load(write_thinker(tmp_path, kind, **overrides))
    chat, question = Chat(model, tokenizer, system="Some rules. " * 10), "A long question. " * 10

    def unread(text):
        last = chat.send(text, **saying(tokenizer, "Thinking it over at some length.</think>Yes."))
        return last.prompt_tokens - last.stats.cached_tokens

    def length(text):
        return len(tokenizer.encode(text))

    assert unread(question) > 100
    assert unread("Next") <= length("Yes.<user>Next<assistant><think>\n") + 2
    del chat.messages[-2:]
    assert unread("Other") <= length("Other<assistant><think>\n") + 2
    chat.messages[1]["content"] = "Short"
    assert unread("Last") <= length("Short<assistant>Yes.<user>Other<assistant>Yes.<user>Last<assistant><think>\n") + 2


def test_at_the_context_limit_it_says_so_and_keeps_the_history(llama):
    chat = Chat(*llama)
    assert chat.send("Go", max_tokens=-1).finish_reason == "length"
    before = json.dumps(chat.messages)
    with pytest.raises(MlxSpecError, match="context length is 400"):
        chat.send("On")
    assert json.dumps(chat.messages) == before
    chat.messages.clear()
    assert chat.send("On", max_tokens=3).text == Chat(*llama).send("On", max_tokens=3).text


def test_a_saved_chat_goes_on_as_the_first_would(llama, tmp_path):
    first, second = Chat(*llama, system="Sé breve"), Chat(*llama)
    first.send("one", max_tokens=5)
    first.save(tmp_path / "chat.json")
    second.load(tmp_path / "chat.json")
    assert second.send("two", max_tokens=5).text == first.send("two", max_tokens=5).text
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(MlxSpecError, match="not a saved chat"):
        first.save(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_format_1_of_a_saved_chat_opens(llama, tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "reasoning_content": "c"}]
    saved = {"format_version": 1, "kind": "mlx-spec chat", "model": llama[0].name, "weights": "0"}
    (tmp_path / "chat.json").write_text(json.dumps({**saved, "messages": messages, "tools": [WEATHER]}))
    (chat := Chat(*llama)).load(tmp_path / "chat.json")
    assert (chat.messages, chat.tools) == (messages, [WEATHER])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: edit_json(path, messages=[{"role": "user"}]), "damaged"),
        (lambda path: edit_json(path, format_version=2), "later mlx-spec"),
        (lambda path: path.unlink(), "Cannot read"),
        (None, "another model"),
    ],
)
def test_a_chat_that_cannot_be_loaded_changes_nothing(llama, tiny, tmp_path, spoil, words):
    Chat(*(llama if spoil else load(tiny("qwen3"))), system="Theirs").save(path := tmp_path / "chat.json")
    if spoil:
        spoil(path)
    chat = Chat(*llama, system="Ours")
    with pytest.raises(MlxSpecError, match=words):
        chat.load(path)
    assert chat.messages == [{"role": "system", "content": "Ours"}]
