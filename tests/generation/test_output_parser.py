"""Reasoning, answer and tool calls come back apart."""

import json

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


def sort(tokenizer, pieces, prompt="", tools=(WEATHER,)):
    sorter = OutputParser(tokenizer, tokenizer.encode(prompt), list(tools), follows_schema=False)
    parts = [sorter.add(piece, is_last=number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls = [call[:2] for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.answer for part in parts), calls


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
def test_however_the_text_is_cut_into_tokens(thinker, prompt, text, expected, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    assert sort(thinker[1], [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], prompt) == expected


def test_without_tools_a_call_is_only_text(thinker):
    assert sort(thinker[1], [CALL], tools=()) == ("", CALL, [])


def test_an_open_think_tag_is_split_alike_with_and_without_a_drafter(thinker):
    model, tokenizer = thinker
    text, prompt = "Let me see now.</think>\n\nIt is four.", tokenizer.encode("Sum?<think>\n")
    results = []
    for size in (1, 8):
        drafted = with_oracle(model, prompt + tokenizer.encode(text))
        responses = list(stream_generate(drafted, tokenizer, prompt, tree_size=size, **saying(tokenizer, text)))
        results.append(["".join(getattr(r, part) for r in responses) for part in ("text", "reasoning", "answer")])
    assert results == [[text, "Let me see now.", "It is four."]] * 2
    assert responses[-1].stats.tokens_per_pass > 1.5


def test_a_chat_calls_a_tool_and_is_given_its_result(thinker):
    def weather(city: str):
        """The weather now.

        Args:
            city: Where.
        """

    chat = Chat(*thinker, tools=[weather])
    reply = chat.send("Rain?", **saying(thinker[1], f"Ask.</think>{CALL}"))
    assert (reply.reasoning, reply.text, reply.tool_calls[0][:2]) == ("Ask.", "", ("weather", {"city": "Oslo"}))
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "wet"}
    assert chat.send(result, enable_thinking=False, **saying(thinker[1], "Yes.")).text == "Yes."
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "assistant"]
    assert "<tools>weather<user>Rain?<assistant><tool_call>Oslo</tool_call><tool>wet" in thinker[1].decode(
        chat._state.tokens
    )


def test_tools_are_refused_for_a_model_that_has_no_format_for_them(llama):
    with pytest.raises(MlxSpecError, match="no format for the tool calls"):
        Chat(*llama, tools=[WEATHER]).send("Rain?")


def test_a_schema_holds_once_the_reasoning_has_ended(thinker):
    (closing,) = thinker[1].think_end_tokens

    def close_soon(tokens, logits):
        logits[:, EOS] += 50
        logits[:, closing] += 20 * (tokens.size > 40)
        return logits

    reply = Chat(*thinker).send("Sum?", json_schema={"enum": ["four", "five"]}, logits_processors=[close_soon])
    assert reply.reasoning and json.loads(reply.text) in ("four", "five")
