"""The output parser splits a reply into reasoning, answer and tool calls."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import Chat, MlxSpecError, load, stream_generate
from mlx_spec.generation.output_parser import OutputParser
from tests.support.models import EOS
from tests.support.scripted import CALL, WEATHER, saying, write_thinker
from tests.support.trees import with_oracle


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return load(write_thinker(tmp_path_factory.mktemp("thinker")))


def parse(tokenizer, pieces, prompt="", tools=(WEATHER,)):
    """Return the reasoning, the answer, and the name and arguments of each tool call."""
    parser = OutputParser(tokenizer, tokenizer.encode(prompt), list(tools), follows_schema=False)
    reasoning = ""
    answer = ""
    calls = []
    for number, piece in enumerate(pieces, start=1):
        output = parser.add(piece, is_last=number == len(pieces))
        reasoning += output.reasoning
        answer += output.answer
        calls += [(call.name, call.arguments) for call in output.tool_calls]
    return reasoning, answer, calls


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("a", "<think>\nHm.</think>\n\nYes < no.", ("Hm.", "Yes < no.", [])),
        ("a<think>\n", "Hm.</think>Yes <thin", ("Hm.", "Yes <thin", [])),
        ("a<think></think>", "\nYes.", ("", "\nYes.", [])),
        ("a<think></think>", "Write <think> first.", ("", "Write <think> first.", [])),
        ("a", f"So:{CALL}\n{CALL}", ("", "So:", [("weather", {"city": "Oslo"})] * 2)),
        ("a", "<tool_call>{oops</tool_call>!", ("", "<tool_call>{oops</tool_call>!", [])),
        ("a", CALL[:30], ("", CALL[:30], [])),
    ],
)
@given(data=st.data())
def test_the_parts_do_not_depend_on_how_the_text_is_cut_into_tokens(thinker, prompt, text, expected, data):
    _, tokenizer = thinker
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert parse(tokenizer, pieces, prompt) == expected


def test_without_tools_a_tool_call_is_only_text(thinker):
    _, tokenizer = thinker
    assert parse(tokenizer, [CALL], tools=()) == ("", CALL, [])


def test_a_reply_to_an_open_think_tag_is_split_alike_with_and_without_drafts(thinker):
    model, tokenizer = thinker
    prompt = tokenizer.encode("Sum?<think>\n")
    text = "Let me see now.</think>\n\nIt is four."
    for size in (1, 8):
        drafting = with_oracle(model, prompt + tokenizer.encode(text))
        responses = list(stream_generate(drafting, tokenizer, prompt, tree_size=size, **saying(tokenizer, text)))
        assert "".join(response.text for response in responses) == text
        assert "".join(response.reasoning for response in responses) == "Let me see now."
        assert "".join(response.answer for response in responses) == "It is four."
    assert responses[-1].stats.tokens_per_pass > 1.5


def test_a_chat_calls_a_tool_and_is_given_its_result(thinker):
    def weather(city: str):
        """The weather now.

        Args:
            city: Where.
        """

    model, tokenizer = thinker
    chat = Chat(model, tokenizer, tools=[weather])
    reply = chat.send("Rain?", **saying(tokenizer, f"Ask.</think>{CALL}"))
    assert reply.reasoning == "Ask."
    assert reply.text == ""
    (call,) = reply.tool_calls
    assert call.name == "weather"
    assert call.arguments == {"city": "Oslo"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    assert chat.send(result, enable_thinking=False, **saying(tokenizer, "Yes.")).text == "Yes."
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "assistant"]
    cached_text = tokenizer.decode(chat._state.tokens)
    assert "<tools>weather<user>Rain?<assistant><tool_call>Oslo</tool_call><tool>wet" in cached_text


def test_tools_are_refused_for_a_model_that_has_no_format_for_them(llama):
    with pytest.raises(MlxSpecError, match="no format for the tool calls"):
        Chat(*llama, tools=[WEATHER]).send("Rain?")


def test_a_schema_applies_to_the_answer_and_not_to_the_reasoning(thinker):
    model, tokenizer = thinker
    (think_end,) = tokenizer.think_end_tokens

    def end_reasoning_soon(tokens, logits):
        logits[:, EOS] += 50  # The grammar must keep the reply from ending before it has an answer.
        if tokens.size > 40:
            logits[:, think_end] += 20
        return logits

    schema = {"enum": ["four", "five"]}
    reply = Chat(model, tokenizer).send("Sum?", json_schema=schema, logits_processors=[end_reasoning_soon])
    assert reply.reasoning
    assert json.loads(reply.text) in ("four", "five")
