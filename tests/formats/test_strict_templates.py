"""Templates that refuse or drop parts of ordinary conversations still get all of them."""

from itertools import count

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from mlx_lm.tool_parsers import pythonic

from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.formats.attachments import image_mark
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.prompting.chat_template import apply_template
from tests.support.families import CHATML, call_message, template_text, tool, write_family
from tests.support.requests import chat_tokens

TOOLS = [tool("f", a={"type": "string"})]
# Each has a rule of some real template. Not all of those have a licence that allows a copy here.
OWN_TEMPLATES = {
    "like Gemma 2": "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Take turns') }}{% endif %}{% endfor %}" + CHATML,
    "like LFM2": "{% if tools %}<|tool_list_start|>{{ tools | tojson }}{% endif %}" + CHATML,
    "like Kimi K2": "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}"
    "<|tool_calls_section_begin|>{{ call.id }} {{ call.function.arguments | tojson }}{% endfor %}\n{% endfor %}",
    "only parts": "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}",
    "without results": "{# [TOOL_CALLS] #}{% for m in messages if m.role != 'tool' %}{{ m | tojson }}{% endfor %}",
}
STRICT = [*OWN_TEMPLATES, "mistral-nemo"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("templates"), "no-tools")
    texts = OWN_TEMPLATES | {"mistral-nemo": template_text("mistral-nemo")}
    return {name: read_tokenizer(folder, {}, {"chat_template": text}) for name, text in texts.items()}


def message(role, content):
    return {"role": role, "content": content}


def conversation(steps):
    """Return the messages for some steps, and all their texts. A number stands for that many calls with results."""
    numbers = count()
    texts = []

    def text():
        texts.append(f"w{next(numbers)}x")
        return texts[-1]

    messages = []
    for step in steps:
        if step in ("user", "assistant", "system", "tool"):
            messages.append(message(step, text()))
        elif step == "empty":
            messages.append(message("assistant", ""))
        else:
            messages.append(call_message(*[(text(), {"a": text()}) for _ in range(abs(step))]))
            if step > 0:  # Otherwise the user has interrupted the calls.
                messages += [{**message("tool", text()), "tool_call_id": f"call{n}"} for n in reversed(range(step))]
    return messages, texts


STEPS = st.lists(st.sampled_from(["user", "user", "assistant", "system", "tool", "empty", 1, 2, -1]), max_size=6)


@pytest.mark.parametrize(
    "name",
    [*STRICT, *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3.5", "smollm3", "gpt-oss", "gemma-4"))],
)
@seed(33)
@settings(max_examples=20)
@given(STEPS, st.sampled_from([["user"], ["user", 1]]), st.sampled_from([[], TOOLS]))
def test_every_text_of_a_conversation_is_in_the_prompt(tokenizers, family, name, steps, ending, tools):
    tokenizer = tokenizers[name] if name in STRICT else family(name)[1]
    messages, texts = conversation(steps + ending)
    prompt = tokenizer.decode(chat_tokens(tokenizer, messages, tools=tools))
    assert [text for text in texts if text not in prompt] == []


@pytest.mark.parametrize("name", STRICT)
def test_earlier_turns_stay_as_they_are_while_a_conversation_grows(tokenizers, name):
    steps = ["assistant", "user", "user", 1, 2, "user", "assistant", "assistant", "user", 1]
    earlier = ""
    for length in (5, 6, 9, 10):
        messages, texts = conversation(steps[:length])
        prompt = tokenizers[name].decode(chat_tokens(tokenizers[name], messages))
        assert prompt.startswith(earlier)
        earlier = prompt[: prompt.rindex(texts[-1])]


def test_the_system_text_stays_in_its_place_through_a_tool_loop(tokenizers):
    tokenizer = tokenizers["mistral-nemo"]
    steps = ["system", "user", "assistant", "user"]
    published = tokenizer.apply_chat_template(conversation(steps)[0], tools=TOOLS, tokenize=False)
    assert tokenizer.decode(chat_tokens(tokenizer, conversation([*steps, 1])[0], tools=TOOLS)).startswith(published)


def test_a_result_keeps_to_its_call_under_a_new_id(tokenizers):
    tokenizer = tokenizers["mistral-nemo"]
    prompt = tokenizer.decode(chat_tokens(tokenizer, conversation(["user", 2])[0]))
    second_id = prompt.partition('"w4x"}, "id": ')[2][:11]
    assert f'w5x, "call_id": {second_id}' in prompt
    assert prompt.count(second_id) == 2


def test_a_dropped_call_is_written_as_the_model_writes_it(tokenizers):
    tokenizer = tokenizers["like LFM2"]
    arguments = {"a": 'say "hi"\n', "b": True, "c": [1, 2], "d": None}
    messages = [message("user", "Go."), call_message(("f", arguments)), message("tool", "Done.")]
    prompt = tokenizer.decode(chat_tokens(tokenizer, messages))
    written = prompt.partition(pythonic.tool_call_start)[2].partition(pythonic.tool_call_end)[0]
    assert pythonic.parse_tool_call(written) in ((call := {"name": "f", "arguments": arguments}), [call])


def test_images_keep_their_order_when_turns_are_joined(tokenizers):
    tokenizer = tokenizers["like Gemma 2"]
    messages = [message("user", f"One{image_mark(0)}"), message("user", f"{image_mark(1)}Two")]
    rendered = apply_template(tokenizer, messages, template_profile(tokenizer).own_format, {})
    assert rendered.image_numbers == [0, 1]
    assert tokenizer.decode(rendered.tokens).count("'image'") == 2
