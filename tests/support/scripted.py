"""A tiny model whose tokenizer thinks and calls tools, and a way to make it say a given text."""

import json

import mlx.core as mx

from tests.support.models import EOS, edit_json, write_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# As Qwen's does, it drops the reasoning of earlier turns, and opens that of the next.
TEMPLATE = (
    "{% if tools %}<tools>{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for tool_call in m.tool_calls or [] %}<tool_call>{{ tool_call.name }}{{ tool_call.function.arguments.city }}"
    "</tool_call>{% endfor %}{% endfor %}<assistant>{% if enable_thinking %}<think>\n{% endif %}"
)
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def write_thinker(folder, kind="llama", **overrides):
    write_model(folder, kind, 4, **overrides)
    content = json.loads((folder / "tokenizer.json").read_text())
    vocab, merges = content["model"]["vocab"], content["model"]["merges"]
    for marker in MARKERS:  # each takes the place of the last merge
        vocab[marker] = vocab.pop("".join(merges.pop()).replace(" ", ""))
        content["added_tokens"].append(
            {**content["added_tokens"][0], "id": vocab[marker], "content": marker, "special": False}
        )
    (folder / "tokenizer.json").write_text(json.dumps(content))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def saying(tokenizer, text):
    """Keywords under which the reply is `text`."""
    script = iter([*tokenizer.encode(text, add_special_tokens=False), EOS])
    return {"logits_processors": [lambda _, logits: mx.where(mx.arange(logits.size) == next(script), 0.0, -99.0)[None]]}
