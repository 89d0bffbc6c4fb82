"""The official SDKs run whole tool loops against a real server, whose Qwen3.5 template gets scripted replies."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.families import write_family
from tests.support.serving import ScriptedServer

KEY = "secret"
QUESTION = {"role": "user", "content": "Rain?"}
OSLO = {"city": "Oslo, where </tool_call> is no place", "days": None}
BERGEN = {"city": "Bergen", "days": 1234567890123456789}
ANSWER = "It is <think> wet."


class Weather(BaseModel):
    """The weather to come."""

    city: str
    days: int | None


def xml_call(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


CALLS = f"{xml_call('Weather', OSLO)}\n{xml_call('Weather', BERGEN)}"
# The last cue is what the template makes of the history, so the model answers only if all of that has come back.
HISTORY = (
    f"<think>\nAsk.\n</think>\n\nLet me look.\n\n{CALLS}<|im_end|>\n<|im_start|>user\n"
    "<tool_response>\ndry\n</tool_response>\n<tool_response>\nwet\n</tool_response>"
)
LOOP = {"Rain?": f"Ask.</think>\n\nLet me look.\n\n{CALLS}", HISTORY: f"Good.</think>\n\n{ANSWER}"}
STREAMED = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("agent"), "qwen3.5", "qwen3_5", max_position_embeddings=4000)
    with ScriptedServer(folder / "script.json", "--model", folder, "--temp", 0, "--api-key", KEY) as server:
        yield server


@pytest.fixture
def server(running):
    running.say(LOOP)
    return running


def events_of(server, path, body):
    """Return the JSON of each event of a stream."""
    status, text = server.ask_for_text(path, {**body, "stream": True}, X_Api_Key=KEY)
    assert status == 200, text
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]


@STREAMED
def test_a_loop_over_chat_completions(server, stream):
    completions = server.client(KEY).chat.completions

    def complete(messages):
        options = {"model": "gpt-5", "messages": messages, "tools": [openai.pydantic_function_tool(Weather)]}
        if not stream:
            return completions.parse(**options).choices[0]
        with completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    first = complete([QUESTION])
    calls = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert [call.function.parsed_arguments for call in calls] == [Weather(**OSLO), Weather(**BERGEN)]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, ["dry", "wet"], strict=True)
    ]
    last = complete([QUESTION, first.message, *results])
    assert (last.message.reasoning, last.message.content, last.finish_reason) == ("Good.", ANSWER, "stop")


@STREAMED
def test_a_loop_over_responses(server, stream):
    responses = server.client(KEY).responses

    def respond(items):
        options = {"model": "gpt-5", "instructions": "Be brief.", "input": items, "store": False}
        options["tools"] = [openai.pydantic_function_tool(Weather)]
        if not stream:
            return responses.parse(**options)
        with responses.stream(**options) as events:
            return events.get_final_response()

    first = respond("Rain?")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    calls = first.output[2:]
    assert [call.parsed_arguments for call in calls] == [Weather(**OSLO), Weather(**BERGEN)]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["dry", "wet"], strict=True)
    ]
    last = respond([QUESTION, *first.output, *results])
    assert (last.output_text, last.status) == (ANSWER, "completed")
    assert last.usage.input_tokens_details.cached_tokens > 0


@STREAMED
def test_a_loop_over_messages(server, stream):
    client = server.anthropic_client(KEY)
    tool = {"name": "Weather", "input_schema": Weather.model_json_schema()}
    options = {"model": "claude-opus", "system": "Be brief.", "tools": [tool], "thinking": {"type": "adaptive"}}

    def create(messages):
        if not stream:
            return client.messages.create(messages=messages, max_tokens=1000, **options)
        with client.messages.stream(messages=messages, max_tokens=1000, **options) as events:
            return events.get_final_message()

    first = create([QUESTION])
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert ([block.input for block in first.content[2:]], first.stop_reason) == ([OSLO, BERGEN], "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": [{"type": "text", "text": text}]}
        for block, text in zip(first.content[2:], ["dry", "wet"], strict=True)
    ]
    history = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = create(history)
    assert (last.content[-1].text, last.stop_reason) == (ANSWER, "end_turn")
    counted = client.messages.count_tokens(messages=history, **options).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens


def test_a_call_comes_whole(server):
    body = {"messages": [QUESTION], "tools": [openai.pydantic_function_tool(Weather)]}
    deltas = [event["choices"][0]["delta"] for event in events_of(server, "/v1/chat/completions", body)]
    entries = [delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta]
    pieces = [entry["function"]["arguments"] for entry in entries if entry["index"] == 0]
    assert [json.loads(piece) for piece in pieces if piece] == [OSLO]


@STREAMED
@pytest.mark.parametrize(
    ("ending", "second"),
    [("true\n</function>\n</tool_call>", [("build", True)]), ("tr", []), ("true\n</parameter>\n", [])],
    ids=["without the closing tag", "within a value", "after a value"],
)
def test_anthropics_tool_runner_never_runs_a_part_of_a_call(server, stream, ending, second):
    broken = f"<tool_call>\n<function=remove>\n<parameter=path>\nbuild\n</parameter>\n<parameter=dry_run>\n{ending}"
    server.say({"Rain?": f"{xml_call('remove', {'path': 'tmp'})}\n{broken}", "<tool_response>\nremoved": "Done."})
    removed = []

    @anthropic.beta_tool
    def remove(path: str, dry_run: bool = False) -> str:
        """Remove a folder."""
        removed.append((path, dry_run))
        return "removed"

    messages = server.anthropic_client(KEY).beta.messages
    messages.tool_runner(model="any", max_tokens=999, messages=[QUESTION], tools=[remove], stream=stream).until_done()
    assert removed == [("tmp", False), *second]


def test_no_stream_of_openais_apis_shows_a_call_that_broke_off(server):
    server.say({"Rain?": f"</think>{CALLS.partition('1234')[0]}"})
    function = {"name": "Weather", "parameters": Weather.model_json_schema()}
    client = server.client(KEY)
    tools = [{"type": "function", "function": function}]
    with client.chat.completions.stream(model="any", messages=[QUESTION], tools=tools) as events:
        calls = events.get_final_completion().choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [OSLO]
    tools = [{"type": "function", **function}]
    with client.responses.stream(model="any", input="Rain?", tools=tools) as events:
        added = [event.item.type for event in events if event.type == "response.output_item.added"]
    assert added == ["function_call", "message"]


def test_every_event_has_the_fields_that_the_sdks_declare(server):
    function = {"type": "function", "name": "Weather", "parameters": Weather.model_json_schema(), "strict": False}
    events = events_of(server, "/v1/responses", {"input": "Rain?", "tools": [function]})
    parsed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in parsed] == list(range(len(events)))
    assert (parsed[0].type, parsed[-1].type) == ("response.created", "response.completed")

    tool = {"name": "Weather", "input_schema": Weather.model_json_schema()}
    body = {"messages": [QUESTION], "tools": [tool], "thinking": {"type": "enabled"}}
    events = [event for event in events_of(server, "/v1/messages", body) if event["type"] != "ping"]
    parsed = TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert (parsed[0].type, parsed[-1].type) == ("message_start", "message_stop")


def test_each_api_can_force_a_tool(server):
    server.say({"Rain?": "I would rather talk."})
    schema = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    function = {"name": "f", "parameters": schema}
    client = server.client(KEY)
    options = {"model": "any", "tool_choice": "required", "parallel_tool_calls": False}
    tools = [{"type": "function", "function": function}]
    completion = client.chat.completions.create(messages=[QUESTION], tools=tools, reasoning_effort="none", **options)
    assert completion.choices[0].message.tool_calls[0].function.arguments == '{"city": "Oslo"}'

    options["tool_choice"] = {"type": "function", "name": "f"}
    tools = [{"type": "function", **function}]
    (call,) = client.responses.create(input="Rain?", tools=tools, reasoning={"effort": "none"}, **options).output
    assert call.arguments == '{"city": "Oslo"}'

    options = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
    message = server.anthropic_client(KEY).messages.create(model="any", max_tokens=99, messages=[QUESTION], **options)
    assert [block.input for block in message.content] == [{"city": "Oslo"}]


def test_what_codex_sends(server):
    server.say({"Rain?": f"</think>{xml_call('agents__spawn', {'task': 1})}{xml_call('patch', {'input': '+x'})}"})
    spawn = {"type": "function", "name": "spawn", "parameters": {"properties": {"task": {"type": "string"}}}}
    developer = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be safe."}]}
    body = {
        "input": [developer, developer, QUESTION],
        "tools": [
            {"type": "namespace", "name": "agents", "tools": [spawn]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn": "1"},
    }
    events = events_of(server, "/v1/responses", body)
    spawned, patched = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (spawned["namespace"], spawned["name"], spawned["arguments"]) == ("agents", "spawn", '{"task": "1"}')
    assert (patched["type"], patched["name"], patched["input"]) == ("custom_tool_call", "patch", "+x")


def test_what_claude_code_sends(server):
    prompt = "system\nBe brief.<|im_end|>\n<|im_start|>user\nRain?\n\nLate."
    server.say({"<|im_start|>system": "Wrong.", prompt: "</think>Right."})
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1a2b", "Be brief.")]
    body = {
        "system": [{**block, "cache_control": {"type": "ephemeral"}} for block in system],
        "messages": [QUESTION, {"role": "system", "content": "Late."}],
        "tools": [{"name": "placeholder", "input_schema": {"type": "object"}, "defer_loading": True}],
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
    }
    _, message = server.ask("/v1/messages?beta=true", body, Authorization=f"Bearer {KEY}")
    assert message["content"] == [{"type": "text", "text": "Right."}]


def test_messages_take_a_prefill_and_name_the_stop_sequence(server):
    server.say({"It is": " wet. END More."})
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    create = server.anthropic_client(KEY).messages.create
    message = create(model="any", max_tokens=99, messages=messages, stop_sequences=["END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" wet. ", "stop_sequence", "END")


def test_each_api_reports_a_reply_that_the_limit_has_cut(server):
    server.say({"Rain?": CALLS})
    tool = {"name": "Weather", "input_schema": Weather.model_json_schema()}
    create = server.anthropic_client(KEY).messages.create
    message = create(model="any", max_tokens=50, messages=[QUESTION], tools=[tool])
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["text"])
    _, content = server.ask("/v1/responses", {"input": "Rain?", "max_output_tokens": 3}, X_Api_Key=KEY)
    response = Response.model_validate(content)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("key", "content", "kind", "message"),
    [
        ("wrong", "Hi", "authentication_error", "x-api-key"),
        (KEY, "x " * 4000, "invalid_request_error", r"prompt is too long: \d+ tokens > 4000 maximum"),
        (KEY, [{"type": "image", "source": {}}], "invalid_request_error", "cannot see images"),
        (KEY, 3, "invalid_request_error", "messages.0.content"),
    ],
    ids=["key", "overflow", "image", "type"],
)
def test_messages_give_errors_in_anthropics_format(server, key, content, kind, message):
    create = server.anthropic_client(key).messages.create
    with pytest.raises(anthropic.APIStatusError, match=message) as caught:
        create(model="any", max_tokens=1, messages=[{"role": "user", "content": content}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


@pytest.mark.parametrize(
    ("options", "param"),
    [({"previous_response_id": "resp_1"}, "previous_response_id"), ({"input": [{"id": "msg_1"}]}, "input")],
    ids=["previous response", "reference"],
)
def test_responses_refuse_what_needs_stored_state(server, options, param):
    with pytest.raises(openai.BadRequestError, match="stores no") as caught:
        server.client(KEY).responses.create(**{"model": "any", "input": "Rain?", **options})
    assert caught.value.param == param


def test_a_finished_message_at_the_end_of_a_response_is_followed_by_a_new_turn(server):
    server.say({"It is wet.": " More.", "wet.<|im_end|>\n<|im_start|>assistant": "</think>I agree."})
    create = server.client(KEY).responses.create
    for status, text in (("completed", "I agree."), ("incomplete", " More.")):
        items = [QUESTION, {"type": "message", "role": "assistant", "content": "It is wet.", "status": status}]
        assert create(model="any", input=items).output_text == text


def test_the_logprobs_of_a_chat_completion_join_to_its_content(server):
    server.say({"Rain?": "It is wet."})
    options = {"model": "any", "messages": [QUESTION], "logprobs": True, "reasoning_effort": "none"}
    (choice,) = server.client(KEY).chat.completions.create(**options).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == "It is wet."
