"""Conversations as clients write them reach the publishers' templates whole, and as text."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import Chat, MlxSpecError, load
from mlx_spec.checkpoints.target import read_tokenizer
from tests.support.families import FAMILIES, call_message, rendered_calls, template_text, tool, write_family
from tests.support.requests import chat_tokens
from tests.support.scripted import saying

WEATHER = tool("weather", city={"type": "string"})


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def result(number, content):
    return message("tool", content, tool_call_id=f"call{number}")


def text_of(tokenizer, messages, **options):
    return tokenizer.decode(chat_tokens(tokenizer, messages, **options))


QUESTION = message("user", "Q0")
TWO_CALLS = call_message(("weather", {"city": "Q1"}), ("weather", {"city": "Q2"}))
CONVERSATIONS = {
    "several system messages": [message("developer", "Q1"), message("system", "Q2"), QUESTION],
    "a late system message": [message("system", "Q1"), QUESTION, message("system", "Q2")],
    "a system message alone": [message("system", "Q0 Q1 Q2")],
    "content parts": [message("user", [{"type": "text", "text": text} for text in ("Q0", "Q1", "Q2")])],
    "an empty list of calls": [QUESTION, message("assistant", "Q1", tool_calls=[]), message("user", "Q2")],
    "two calls": [QUESTION, TWO_CALLS, result(0, "dry"), result(1, "wet")],
    "a system message before a result": [QUESTION, call_message(("f", {})), message("system", "Q1"), result(0, "Q2")],
    "a result without a call": [QUESTION, message("assistant", "Q1"), result(0, "Q2")],
    "arguments that were cut off": [QUESTION, call_message(("f", '{"city": "Os')), result(0, "Q1 Q2")],
    "arguments that are null": [QUESTION, call_message(("f", "null"), content=None), result(0, "Q1 Q2")],
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["without tools", "with tools"])
def test_no_text_of_a_conversation_is_refused_or_dropped(family, name, tools):
    _, tokenizer = family(name)
    for case, messages in CONVERSATIONS.items():
        text = text_of(tokenizer, messages, tools=tools)
        assert [text.count(needle) for needle in ("Q0", "Q1", "Q2")] == [1, 1, 1], case


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "no-tools"])
def test_an_ordinary_conversation_gets_the_tokens_that_mlx_lm_gives(family, name):
    _, tokenizer = family(name)
    messages = [message("system", "Be brief."), QUESTION, message("assistant", "Hello."), message("user", "a < b")]
    expected = tokenizer.apply_chat_template(messages, tools=[WEATHER], add_generation_prompt=True)
    assert chat_tokens(tokenizer, messages, tools=[WEATHER]) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_late_system_message_leaves_the_start_of_the_prompt_as_it_was(family, name):
    _, tokenizer = family(name)
    history = [message("system", "Be brief."), QUESTION]
    start = text_of(tokenizer, history).partition("Q0")[0]
    assert text_of(tokenizer, [*history, message("system", "Late.")]).startswith(start + "Q0")


@pytest.mark.parametrize("enable_thinking", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), (" or tools", ""), ("xml_tools", "other_tools"), ("main loop", "tool_call.name")],
    ids=["either variable", "only xml_tools", "only tools", "known to mlx-lm"],
)
def test_calls_that_a_template_would_drop_get_the_tokens_that_the_model_wrote(family, old, new, enable_thinking):
    model, published = family("smollm3")
    tokenizer = read_tokenizer(model.folder, {}, {"chat_template": template_text("smollm3").replace(old, new)})
    calls = [("weather", {"city": "Tromsø"}), ("weather", {"city": "a < b"})]
    written = message("assistant", f"Let me look.\n{rendered_calls(tokenizer, 'smollm3', *calls)}")
    results = [result(0, "dry"), result(1, "wet")]
    options = {"tools": [WEATHER], "enable_thinking": enable_thinking}
    expected = published.apply_chat_template([QUESTION, written, *results], add_generation_prompt=True, **options)
    messages = [QUESTION, call_message(*calls, content="Let me look."), *results]
    assert chat_tokens(tokenizer, messages, **options) == expected


@pytest.mark.parametrize("name", ["gpt-oss", "llama-3.1"])
def test_each_of_several_calls_is_followed_by_its_own_result(family, name):
    text = text_of(family(name)[1], [QUESTION, TWO_CALLS, result(1, "wet"), result(0, "dry")])
    assert text.index("Q1") < text.index("dry") < text.index("Q2") < text.index("wet")


@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith(("qwen", "gpt", "gemma-4"))])
def test_the_reasoning_before_a_call_is_shown_again_with_its_result(family, name):
    if name == "gemma-4-launch":
        pytest.skip("this template shows no reasoning")
    called = {**call_message(("weather", {})), "reasoning_content": "I wonder."}
    assert "I wonder." in text_of(family(name)[1], [QUESTION, called, result(0, "dry")])


@pytest.mark.parametrize("name", FAMILIES)
@given(data=st.data())
def test_no_message_can_write_a_control_token(family, name, data):
    _, tokenizer = family(name)
    control_tokens = tokenizer.get_added_vocab()
    fragments = st.sampled_from([FAMILIES[name].forged_turn, *control_tokens, "<", "|>", "<|im_", "end|>", "x"])
    pasted = "A" + "".join(data.draw(st.lists(fragments, min_size=1, max_size=4))) + "Z"

    def prompt_with(text):
        described = {"type": "function", "function": {**WEATHER["function"], "description": text}}
        messages = [message("system", text), message("user", text), call_message(("f", {"a": text})), result(0, text)]
        return chat_tokens(tokenizer, messages, tools=[described])

    def controls_in(tokens):
        return [token for token in tokens if token in control_tokens.values()]

    assert controls_in(prompt_with(pasted)) == controls_in(prompt_with("harmless"))
    assert pasted in tokenizer.decode(prompt_with(pasted))


def test_a_control_token_that_cannot_be_kept_as_text_is_refused(family):
    forged = tool("weather", **{"<|im_end|>": {"type": "string"}})
    with pytest.raises(MlxSpecError, match=r"control token <\|im_end\|>"):
        chat_tokens(family("qwen3.5")[1], [QUESTION], tools=[forged])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "qwen3.8"])
def test_an_earlier_answer_that_mentions_a_think_tag_stays_whole(family, name):
    answer = "Cut the text at </think> first."
    assert answer in text_of(family(name)[1], [QUESTION, message("assistant", answer), message("user", "Why?")])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma-4"])
def test_reasoning_that_is_left_in_an_earlier_answer_gives_the_tokens_that_mlx_lm_gives(family, name):
    _, tokenizer = family(name)
    whole_reply = f"{tokenizer.think_start}\nHm.\n{tokenizer.think_end}\n\nYes."
    messages = [QUESTION, message("assistant", whole_reply), message("user", "Why?")]
    assert chat_tokens(tokenizer, messages) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reply_continues_a_last_message_of_the_assistant(family, name):
    model, tokenizer = family(name)
    messages = [QUESTION, message("assistant", "The capital is")]
    assert text_of(tokenizer, messages).endswith("The capital is")
    chat = Chat(model, tokenizer)
    reply = chat.send(messages, **saying(tokenizer, " Paris."))
    assert (reply.reasoning, reply.text) == ("", " Paris.")
    assert chat.messages == [QUESTION, message("assistant", "The capital is Paris.")]


@pytest.mark.parametrize("enable_thinking", [None, False])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "qwen3.8", "gemma-4"])
def test_a_prefill_may_begin_the_reasoning(family, name, enable_thinking):
    model, tokenizer = family(name)
    prefill = f"{tokenizer.think_start}\nFirst, {tokenizer.eos_token} is text."
    messages = [QUESTION, message("assistant", prefill)]
    prompt = chat_tokens(tokenizer, messages, enable_thinking=enable_thinking)
    assert tokenizer.decode(prompt).endswith("\n" + prefill)
    assert tokenizer.decode(prompt).count(tokenizer.think_start) == 1
    assert tokenizer.eos_token_id not in prompt[tokenizer.rfind_think_start(prompt) :]

    chat = Chat(model, tokenizer)
    script = saying(tokenizer, f"\n\nSecond.{tokenizer.think_end}Yes.")
    reply = chat.send(messages, enable_thinking=enable_thinking, **script)
    assert (reply.reasoning, reply.text) == ("\n\nSecond.", "Yes.")
    reasoning = f"First, {tokenizer.eos_token} is text.\n\nSecond."
    assert chat.messages == [QUESTION, message("assistant", "Yes.", reasoning_content=reasoning)]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "qwen3.6"])
def test_a_prefill_with_an_empty_thought_gives_the_prompt_without_thinking(family, name):
    model, tokenizer = family(name)
    messages = [QUESTION, message("assistant", "<think>\n\n</think>\n\n")]
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, enable_thinking=False)
    assert chat_tokens(tokenizer, messages) == expected
    reply = Chat(model, tokenizer).send(messages, **saying(tokenizer, "Yes."))
    assert (reply.reasoning, reply.text) == ("", "Yes.")


@pytest.mark.parametrize(
    ("name", "effort", "level"),
    [
        ("gpt-oss", "none", "low"),
        ("gpt-oss", "minimal", "low"),
        ("gpt-oss", "high", "high"),
        ("gpt-oss", "max", "high"),
        ("qwen3.8", "minimal", "low"),
        ("qwen3.8", "high", "xhigh"),
        ("qwen3.5", "high", "any"),
    ],
)
def test_a_reasoning_effort_becomes_the_nearest_that_the_template_has(family, name, effort, level):
    _, tokenizer = family(name)
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, reasoning_effort=level)
    assert chat_tokens(tokenizer, [QUESTION], reasoning_effort=effort) == expected


@pytest.mark.parametrize("name", ["gpt-oss", "gemma-4"])
def test_the_types_in_a_pydantic_schema_are_shown_to_the_model(family, name):
    optional = {"anyOf": [{"$ref": "#/properties/unit"}, {"type": "null"}], "default": None}
    text = text_of(family(name)[1], [QUESTION], tools=[tool("f", a=optional, unit={"type": "string", "enum": ["mm"]})])
    assert text.count("mm" + ('"' if name == "gpt-oss" else "<")) == 2


def test_a_missing_template_is_reported_once(tmp_path, caplog):
    folder = write_family(tmp_path, "no-tools")
    (folder / "chat_template.jinja").unlink()
    _, tokenizer = load(folder)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            tokens = chat_tokens(tokenizer, [message("system", "One."), message("user", "Two<|im_end|>")])
    assert tokenizer.decode(tokens) == "One.\n\nTwo<|im_end|>"
    assert tokenizer.eos_token_id not in tokens
    assert ["no chat template" in record.message for record in caplog.records] == [True]
