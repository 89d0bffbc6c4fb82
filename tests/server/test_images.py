"""Images on the three chat routes, through the vendors' own clients."""

import base64

import anthropic
import openai
import pytest

from tests.support.images import PICTURE, QWEN, cases, data_url
from tests.support.models import FIXTURES
from tests.support.serving import Server

RESULT_PICTURE = cases(QWEN)["tool_result"]["messages"][-1]["content"][0]["path"]
LOOK = {"role": "user", "content": "Take a look."}


@pytest.fixture(scope="module")
def server():
    flags = ["--drafter", FIXTURES / QWEN, "--precise", "--no-think", "--temp", 0, "--max-tokens", 24, "--tree-size", 4]
    with Server("--model", FIXTURES / QWEN, *flags) as server:
        yield server


def chat_completion(server, data, is_result):
    image = {"type": "image_url", "image_url": {"url": data_url(data), "detail": "auto"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    if is_result:
        call = {"id": "call0", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "call0", "content": [image]}
        messages = [LOOK, {"role": "assistant", "tool_calls": [call]}, result]
    return server.client().chat.completions.create(model="any", messages=messages).choices[0].message.content


def response(server, data, is_result):
    image = {"type": "input_image", "image_url": data_url(data), "detail": "auto"}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": "What is this?"}]}]
    if is_result:
        call = {"type": "function_call", "call_id": "call0", "name": "look", "arguments": "{}"}
        items = [LOOK, call, {"type": "function_call_output", "call_id": "call0", "output": [image]}]
    return server.client().responses.create(model="any", input=items).output_text


def message(server, data, is_result):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    image = {"type": "image", "source": source}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    if is_result:
        call = {"type": "tool_use", "id": "call0", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "call0", "content": [image]}
        messages = [LOOK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return server.anthropic_client().messages.create(model="any", max_tokens=24, messages=messages).content[0].text


@pytest.mark.parametrize("ask", [chat_completion, response, message])
def test_each_route_gives_transformers_reply_to_a_users_image_and_to_a_tools(server, ask):
    assert ask(server, PICTURE.read_bytes(), is_result=False) == cases(QWEN)["one_image"]["greedy_text"]
    assert ask(server, RESULT_PICTURE.read_bytes(), is_result=True) == cases(QWEN)["tool_result"]["greedy_text"]


@pytest.mark.parametrize("ask", [chat_completion, response, message])
def test_a_damaged_image_is_refused_from_a_user_and_does_not_stop_an_agent(server, ask):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="damaged or incomplete"):
        ask(server, PICTURE.read_bytes()[:99], is_result=False)
    assert ask(server, PICTURE.read_bytes()[:99], is_result=True)


@pytest.mark.parametrize(
    ("route", "field"), [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")]
)
def test_no_route_reads_a_path_or_fetches_a_url(server, route, field):
    for place in (str(PICTURE), PICTURE.as_uri(), f"http://127.0.0.1:{server.port}/health"):
        parts = [{"type": "image", key: place} for key in ("path", "image", "url")]
        parts += [
            {"type": kind, "image_url": url} for kind in ("image_url", "input_image") for url in (place, {"url": place})
        ]
        parts.append({"type": "image", "source": {"type": "url", "url": place}})
        for part in parts:
            status, body = server.ask(f"/v1/{route}", {field: [{"role": "user", "content": [part]}]})
            assert status == 400 and "not fetched from URLs" in body["error"]["message"]


def test_images_in_ollamas_places_are_refused_by_name(server):
    for body in ({"messages": [{**LOOK, "images": ["AAAA"]}]}, {"messages": [LOOK], "images": ["AAAA"]}):
        status, reply = server.ask("/v1/chat/completions", body)
        assert status == 400 and "images" in reply["error"]["message"]
