"""OpenAI's own client against a running server. The Python API gives the expected text."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from mlx_spec import Chat, load, stream_generate
from mlx_spec.generation.output_parser import ToolCall
from mlx_spec.server.formatter import CompletionFormatter
from mlx_spec.server.worker import TokenEvent
from tests.support.models import EOS
from tests.support.scripted import WEATHER, write_thinker
from tests.support.serving import Server

MODEL = "default_model"
NO_THINKING = {"reasoning_effort": "none"}
HELLO = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("served"), "qwen3_5", max_position_embeddings=1000)


@pytest.fixture(scope="module")
def library(folder):
    return load(folder, drafter=None, precise=True)


@pytest.fixture(scope="module")
def server(folder):
    reply_flags = ["--tree-size", 4, "--max-tokens", 12, "--temp", 0]
    with Server("--model", folder, "--drafter", folder, "--precise", *reply_flags) as server:
        yield server


def expected(library, messages=HELLO, enable_thinking=False, **options):
    chat = Chat(*library)
    return chat.send(messages, enable_thinking=enable_thinking, tree_size=1, **{"max_tokens": 12, **options})


def chat(server, messages=HELLO, **options):
    return server.client().chat.completions.create(model=MODEL, messages=messages, **{**NO_THINKING, **options})


def test_models_and_health(server, folder):
    assert [model.id for model in server.client().models.list()] == [str(folder)]
    assert server.ask("/health")[1]["status"] == "ok"


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 20},
        {"temperature": 0.9, "top_p": 0.8, "seed": 5},
        {"presence_penalty": 1.5, "frequency_penalty": 1.0, "logit_bias": {9: 3}},
    ],
    ids=str,
)
def test_a_chat_whole_and_streamed(server, library, options):
    whole = chat(server, **options)
    reference = expected(library, **options)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    streamed_text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert whole.choices[0].message.content == streamed_text == reference.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (reference.prompt_tokens, reference.generation_tokens)
    assert 0 < last.usage.completion_tokens_details.accepted_prediction_tokens < last.usage.completion_tokens


def test_completions_with_a_stop_and_logprobs(server, library):
    responses = list(stream_generate(*library, "one two", 12))
    (choice,) = server.client().completions.create(model=MODEL, prompt="one two", logprobs=2).choices
    assert choice.text == "".join(response.text for response in responses)
    logprobs = [response.logprobs[response.token].item() for response in responses]
    assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-3)
    stop = next(response.text for response in responses[3:] if response.text.isalpha())
    (cut,) = server.client().completions.create(model=MODEL, prompt=library[1].encode("one two"), stop=stop).choices
    assert (cut.text, cut.finish_reason) == (choice.text.partition(stop)[0], "stop")
    entries = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert entries
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].token == entry.token


def test_reasoning_is_returned_apart_from_the_content(server, library):
    message = chat(server, reasoning_effort=None).choices[0].message
    assert (message.reasoning, message.content) == (expected(library, enable_thinking=True).reasoning, "")


def test_response_format(server):
    class Review(BaseModel):
        is_fine: bool

    options = {"model": MODEL, "messages": HELLO, "max_tokens": 60, **NO_THINKING}
    completion = server.client().chat.completions.parse(response_format=Review, **options)
    assert isinstance(completion.choices[0].message.parsed, Review)
    assert chat(server, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_tools_and_their_results_reach_the_template(server, library):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "wet"}]})
    prompt = "<tools>weather<user>Hello there<assistant><tool_call>Oslo</tool_call><tool>wet<assistant>"
    text = "".join(response.answer for response in stream_generate(*library, prompt, 12, tools=[WEATHER]))
    assert chat(server, history, tools=[WEATHER]).choices[0].message.content == text


def event_without_text(tool_calls, finish_reason=None):
    return TokenEvent(
        token=EOS,
        text="",
        answer="",
        reasoning="",
        tool_calls=tool_calls,
        from_draft=False,
        finish_reason=finish_reason,
        cached_tokens=0,
        logprobs=[],
    )


def test_tool_calls_are_what_the_client_expects(library):
    _, tokenizer = library
    events = [event_without_text([ToolCall("weather", {"city": city}, city)]) for city in ("Oslo", "Bergen")]
    events.append(event_without_text([], finish_reason="stop"))
    streamed = ChatCompletionStreamState()
    stream_formatter = CompletionFormatter(MODEL, tokenizer, prompt_tokens=1, is_chat=True)
    for event in events:
        streamed.handle_chunk(ChatCompletionChunk.model_validate(stream_formatter.chunk([event])))
    whole_formatter = CompletionFormatter(MODEL, tokenizer, prompt_tokens=1, is_chat=True)
    whole = ChatCompletion.model_validate(whole_formatter.whole(events))
    for choice in (whole.choices[0], streamed.get_final_completion().choices[0]):
        assert choice.finish_reason == "tool_calls"
        assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == ["Oslo", "Bergen"]


def test_a_system_prompt_and_a_history_are_prefilled_once_on_a_hybrid_model(server, library):
    system = {"role": "system", "content": "Follow these rules. " * 20}
    questions = [[system, {"role": "user", "content": text}] for text in ("one", "two", "three", "four")]
    with ThreadPoolExecutor(4) as pool:
        completions = list(pool.map(lambda messages: chat(server, messages), questions))
    for completion, messages in zip(completions, questions, strict=True):
        assert completion.choices[0].message.content == expected(library, messages).text
    usages = [completion.usage for completion in completions]
    prefilled = sorted(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert prefilled[-1] > 150
    assert prefilled[1] < 20
    later = [*questions[0], {"role": "assistant", "content": "Rewritten."}, {"role": "user", "content": "five"}]
    completion = chat(server, later)
    assert completion.choices[0].message.content == expected(library, later).text
    assert completion.usage.prompt_tokens_details.cached_tokens > 150


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 2}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "tool_choice"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"extra_body": {"adapters": "/somewhere"}}, "adapters"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages"),
        ({"messages": []}, "messages"),
        ({"logit_bias": {999: 1}}, None),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "x"}}}}, None),
        ({"messages": [{"role": "user", "content": "X" * 2000}]}, None),
    ],
    ids=lambda value: str(value)[:28],
)
def test_an_unsupported_parameter_or_value_is_refused(server, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, **options)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert server.wait_for(0)


def test_a_request_cannot_name_another_model_or_a_path(server, tiny):
    with pytest.raises(openai.NotFoundError) as caught:
        server.client().completions.create(model=str(tiny()), prompt="a")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "seed": NaN}', b"[" * 5000]
)
def test_a_malformed_body_is_refused(server, body):
    status, content = server.ask("/v1/completions", body)
    assert (status, content["error"]["type"]) == (400, "invalid_request_error")
