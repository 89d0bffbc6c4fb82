"""A tiny model whose tokenizer thinks and calls tools, and a way to make it say a given text."""

import json

import mlx.core as mx

from tests.support.models import EOS, edit_json, write_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Like Qwen's template, this one drops the reasoning of earlier turns, and opens the reasoning of the next turn.
TEMPLATE = (
    "{% if tools %}<tools>{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for tool_call in m.tool_calls or [] %}<tool_call>{{ tool_call.name }}{{ tool_call.function.arguments.city }}"
    "</tool_call>{% endfor %}{% endfor %}<assistant>{% if enable_thinking %}<think>\n{% endif %}"
)
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def write_thinker(folder, kind="llama", **overrides):
    """Write a random model whose tokenizer has think tags and tool-call tags, and return its folder."""
    write_model(folder, kind, 4, **overrides)
    content = json.loads((folder / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    merges = content["model"]["merges"]
    added_tokens = content["added_tokens"]
    for marker in MARKERS:
        # Each marker takes the token id of the last merge, so that the vocabulary keeps its size.
        last_merge = "".join(merges.pop()).replace(" ", "")
        vocab[marker] = vocab.pop(last_merge)
        added_tokens.append({**added_tokens[0], "id": vocab[marker], "content": marker, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(content))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def saying(tokenizer, text):
    """Return the keywords that force one reply to be `text`."""
    script = iter([*tokenizer.encode(text, add_special_tokens=False), EOS])

    def force_next_token(tokens, logits):
        return mx.where(mx.arange(logits.size) == next(script), 0.0, -99.0)[None]

    return {"logits_processors": [force_next_token]}
