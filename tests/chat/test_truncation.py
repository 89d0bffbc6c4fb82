"""A chat that may truncate goes on when its context is full, and loses no message."""

import json
from dataclasses import replace

import pytest

from mlx_spec import Chat, MlxSpecError
from tests.support.families import call_message

TEXT = "one two three four five six"


def test_the_oldest_turns_are_left_out_of_the_prompt_and_kept_in_the_history(llama, caplog, tmp_path):
    chat = Chat(*llama, system="Be brief.", truncate=True)
    truncations = 0
    for number in range(20):
        omitted_before = len(chat.omitted)
        reply = chat.send(f"{number} {TEXT}", max_tokens=5)
        assert reply.generation_tokens == 5
        assert chat.omitted == chat.messages[1 : 1 + len(chat.omitted)]
        shortened = Chat(*llama)
        shortened.messages = [chat.messages[0], *chat.messages[1 + len(chat.omitted) : -1]]
        assert shortened.messages[1]["role"] == "user"
        assert shortened.send(max_tokens=5).text == reply.text
        if len(chat.omitted) > omitted_before:
            truncations += 1
            assert 140 < reply.prompt_tokens <= 200
        elif number:
            assert reply.prompt_tokens - reply.stats.cached_tokens < 60
    assert 2 <= truncations <= 4
    assert caplog.text.count("The context is full") == truncations
    chat.save(tmp_path / "chat.json")
    assert len(json.loads((tmp_path / "chat.json").read_text())["messages"]) == 41

    del chat.messages[3:]
    chat.send("Again", max_tokens=1)
    assert chat.omitted == []


def test_a_reply_that_filled_the_context_is_no_dead_end(llama):
    chat = Chat(*llama, truncate=True)
    assert chat.send("Go", max_tokens=-1).finish_reason == "length"
    assert chat.send("On", max_tokens=3).text == Chat(*llama).send("On", max_tokens=3).text
    assert len(chat.messages) == 4


def test_a_tools_result_is_not_parted_from_its_call(family):
    model, tokenizer = family("qwen3.5")
    chat = Chat(replace(model, context_length=700), tokenizer, truncate=True)
    for _ in range(3):
        chat.messages += [{"role": "user", "content": TEXT}, call_message(("read", {}))]
        chat.messages.append({"role": "tool", "tool_call_id": "call0", "content": TEXT * 12})
    chat.send(max_tokens=50)
    assert len(chat.omitted) == 6


def test_a_message_that_cannot_fit_by_itself_is_refused_and_changes_nothing(llama, caplog):
    chat = Chat(*llama, truncate=True)
    chat.send(TEXT, max_tokens=2)
    with pytest.raises(MlxSpecError, match="context length is 400"):
        chat.send(TEXT * 40)
    assert (len(chat.messages), chat.omitted, caplog.text) == (2, [], "")
