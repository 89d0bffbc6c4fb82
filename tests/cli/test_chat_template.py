"""--chat-template takes Jinja text or a file, and replaces the model's own template in every command."""

import json

import pytest

from tests.support.families import template_text, tool, write_family
from tests.support.serving import ScriptedServer

TEMPLATE = "{% for m in messages %}é {{ m.content }}\n{% endfor %}"


def prompt_length(command, template):
    status, out, err = command("generate", "-p", "Hi", "-m", 1, "--json", "--chat-template", template)
    assert status == 0, err
    return json.loads(out)["prompt_tokens"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_prompt_that_its_text_gives(command, llama, tmp_path, encoding):
    path = tmp_path / "chat.jinja"
    path.write_text(TEMPLATE, encoding, newline="\r\n")
    assert prompt_length(command, path) == prompt_length(command, TEMPLATE) == len(llama[1].encode("é Hi\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read the chat template"),
        ("chatml", "holds no Jinja template"),
        (json.dumps({"chat_template": TEMPLATE}), "is JSON"),
        ("Hello\n{% for m in messages %}", "not valid Jinja, at line 2"),
    ],
    ids=["missing", "no template", "JSON", "syntax"],
)
def test_a_bad_template_is_refused_with_its_cause(command, tmp_path, content, message):
    path = tmp_path / "chat.jinja"
    if content is not None:
        path.write_text(content)
    status, out, err = command("chat", "--chat-template", path)
    assert (status != 0, out) == (True, "")
    assert message in " ".join(err.split())


def test_it_overrides_the_models_file_and_switches_on_the_format_of_its_tools(tmp_path):
    folder = write_family(tmp_path, "no-tools")
    with ScriptedServer(folder / "script", "--model", folder, "--chat-template", template_text("qwen3")) as server:
        server.say({"<tools>": '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>', "system": "No."})
        body = {"messages": [{"role": "user", "content": "Go"}], "tools": [tool("ping")]}
        _, content = server.ask("/chat/completions", body)
    (call,) = content["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "ping", "arguments": "{}"}
