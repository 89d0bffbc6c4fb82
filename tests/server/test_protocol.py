"""OpenAI's own client against a running server. The Python API gives the expected text."""

import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from pydantic import BaseModel

from mlx_spec import Chat, load, stream_generate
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
    assert server.client().models.list().data[0].id == str(folder)
    assert server.anthropic_client().models.list().data[0].display_name == str(folder)
    assert server.ask("/health")[1]["status"] == "ok"


def test_the_front_page_names_the_model_and_only_routes_that_exist(server, folder):
    _, page = server.ask_for_text("/")
    assert str(folder) in page
    routes = re.findall(r"(GET|POST) +(/\S+)", page)
    assert len(routes) == 8
    for method, path in routes:
        assert server.ask(path, {} if method == "POST" else None)[0] == (400 if method == "POST" else 200)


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


@pytest.mark.parametrize("effort", [None, "minimal", "high"])
def test_reasoning_is_returned_apart_from_the_content(server, library, effort):
    message = chat(server, reasoning_effort=effort).choices[0].message
    assert (message.reasoning, message.content) == (expected(library, enable_thinking=True).reasoning, "")


def test_a_limit_of_no_tokens_only_warms_the_prefix_cache(server, library):
    messages = [{"role": "user", "content": "Warm this up. " * 5}]
    warming = server.anthropic_client().messages.create(model=MODEL, messages=messages, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    later = chat(server, messages)
    assert later.choices[0].message.content == expected(library, messages).text
    assert later.usage.prompt_tokens_details.cached_tokens == later.usage.prompt_tokens - 1

    options = {"model": MODEL, "prompt": "one", "logprobs": 1, "extra_body": {"n_predict": 0}}
    completion = server.client().completions.create(**options)
    (choice,) = completion.choices
    assert (choice.text, choice.logprobs.tokens, completion.usage.completion_tokens) == ("", [], 0)
    (chunk,) = chat(server, max_completion_tokens=0, stream=True)
    assert (chunk.choices[0].delta.content, chunk.choices[0].finish_reason) == ("", "length")
    response = server.client().responses.create(model=MODEL, input="one", max_output_tokens=0)
    assert (response.output, response.usage.output_tokens) == ([], 0)


def test_a_message_that_fills_the_context_says_so(server):
    options = {"model": MODEL, "messages": [{"role": "user", "content": "X" * 970}]}
    client = server.anthropic_client()
    room = 1000 - client.messages.count_tokens(**options).input_tokens
    assert client.messages.create(**options, max_tokens=room).stop_reason == "max_tokens"
    assert client.messages.create(**options, max_tokens=room + 1).stop_reason == "model_context_window_exceeded"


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
    prompt = "<tools>weather<user>Hello there<assistant><tool_call>weather Oslo</tool_call><tool>wet<assistant>"
    text = "".join(response.answer for response in stream_generate(*library, prompt, 12, tools=[WEATHER]))
    assert chat(server, history, tools=[WEATHER]).choices[0].message.content == text


def test_several_choices_and_several_prompts(server, library):
    sampling = {"temperature": 1.0, "top_p": 0.8, "seed": 5}
    texts = [expected(library, **{**sampling, "seed": seed}).text for seed in (5, 6)]
    assert texts[0] != texts[1]
    completion = chat(server, n=2, **sampling)
    assert [choice.message.content for choice in completion.choices] == texts
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (expected(library).prompt_tokens, 24)
    streamed = ["", ""]
    for chunk in chat(server, n=2, stream=True, **sampling):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts

    create = server.client().completions.create
    alone = [create(model=MODEL, prompt=prompt).choices[0].text for prompt in ("one", "two")]
    together = create(model=MODEL, prompt=["one", library[1].encode("two")], n=2).choices
    assert [(choice.index, choice.text) for choice in together] == list(enumerate([alone[0]] * 2 + [alone[1]] * 2))
    assert server.wait_for(0)


def test_a_completion_keeps_its_first_space_and_logprobs_have_the_true_bytes(server, library):
    _, tokenizer = library
    (space,) = tokenizer.encode(" ")
    completion = server.client().completions.create(model=MODEL, prompt="is", max_tokens=2, logit_bias={space: 100})
    assert completion.choices[0].text == "  "
    first_byte, _ = tokenizer.encode("é")
    (entry,) = chat(server, max_tokens=1, logit_bias={first_byte: 100}, logprobs=True).choices[0].logprobs.content
    assert entry.bytes == list("é".encode()[:1])


@pytest.mark.parametrize(
    "fields",
    [
        {"service_tier": "auto", "store": True, "verbosity": "medium", "prompt_cache_retention": "24h", "user": "me"},
        {"modalities": ["text"], "xtc_probability": 0, "typical_p": 1, "top_k": -1, "max_tokens": -1, "echo": False},
        {"cache_prompt": True, "keep_alive": "5m", "stream_options": {"continuous_usage_stats": True}, "new": [1]},
        {"tools": [], "tool_choice": "none", "prediction": {"type": "content", "content": "Hello"}},
        {"reasoning_effort": "high", "enable_thinking": False},
        {"reasoning_effort": None, "think": False},
        {"reasoning_effort": None, "reasoning": {"enabled": False}},
    ],
    ids=lambda fields: next(reversed(fields)),
)
def test_labels_neutral_values_and_unknown_fields_change_nothing(server, library, fields):
    assert chat(server, extra_body=fields).choices[0].message.content == expected(library).text


def test_the_name_that_another_server_has_for_an_option_is_understood(server, library):
    text = chat(server, extra_body={"repeat_penalty": 5, "n_predict": 30}).choices[0].message.content
    assert text == expected(library, repetition_penalty=5, max_tokens=30).text
    assert text != expected(library, max_tokens=30).text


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
        ({"n": 1000}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tool_choice": "required"}, None),
        ({"extra_body": {"xtc_probability": 0.5}}, "xtc_probability"),
        ({"extra_body": {"grammar": "root ::= x"}}, "grammar"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "{{ x }}"}, "reasoning_effort"),
        ({"extra_body": {"adapters": "/somewhere"}}, "adapters"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, None),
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


def test_it_answers_to_an_agents_name_and_not_to_that_of_a_missing_model(server, folder):
    create = server.client().completions.create
    assert create(model="gpt-4o-mini", prompt="a").model == str(folder)
    for name in ("kimi-k2.5", "owner/missing"):
        with pytest.raises(openai.NotFoundError) as caught:
            create(model=name, prompt="a")
        assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "seed": NaN}', b"[" * 5000]
)
def test_a_malformed_body_is_refused(server, body):
    status, content = server.ask("/v1/completions", body)
    assert (status, content["error"]["type"]) == (400, "invalid_request_error")
