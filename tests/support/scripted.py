"""Tiny models whose tokenizers think and call tools, and ways to make them say a given text."""

import json

import mlx.core as mx

from tests.support.models import EOS, edit_json, write_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Like Qwen's template, this one drops the reasoning of earlier turns, and opens the reasoning of the next turn.
TEMPLATE = (
    "{% if tools %}<tools>{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for tool_call in m.tool_calls or [] %}<tool_call>{{ tool_call.name }}{{ tool_call.function.name }}"
    " {{ tool_call.function.arguments.values() | join }}</tool_call>{% endfor %}{% endfor %}"
    "<assistant>{% if enable_thinking %}<think>\n{% endif %}"
)
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def add_markers(folder, markers, special):
    """Give the tokenizer in `folder` a token for each marker. Those of think tags and call tags are not `special`."""
    content = json.loads((folder / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    merges = content["model"]["merges"]
    added_tokens = content["added_tokens"]
    for marker in markers:
        # Each marker takes the token id of the last merge, so that the vocabulary keeps its size.
        last_merge = "".join(merges.pop()).replace(" ", "")
        vocab[marker] = vocab.pop(last_merge)
        added_tokens.append({**added_tokens[0], "id": vocab[marker], "content": marker, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(content))


def write_thinker(folder, kind="llama", **overrides):
    """Write a random model whose tokenizer has think tags and tool-call tags, and return its folder."""
    write_model(folder, kind, 4, **overrides)
    add_markers(folder, MARKERS, special=False)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def following(script):
    """Return a logits processor that favors the tokens of `script`, and then the EOS token. A grammar overrides it."""
    prompt_length = None

    def favor_next_token(tokens, logits):
        nonlocal prompt_length
        prompt_length = prompt_length or tokens.size
        position = tokens.size - prompt_length
        token = script[position] if position < len(script) else EOS
        return mx.where(mx.arange(logits.size) == token, 0.0, -99.0)[None]

    return favor_next_token


def saying(tokenizer, text):
    """Return the keywords that make one reply `text`."""
    return {"logits_processors": [following(tokenizer.encode(text, add_special_tokens=False))]}
