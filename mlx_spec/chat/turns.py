"""From a history to the reply that continues it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mlx_spec.engine.state import common_prefix_length
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.chat_template import Message, check_messages, prompt_tokens, tool_schemas
from mlx_spec.generation.request import Request
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model

OTHER = "\ue000"  # with which no message starts


def chat_reply(
    model: Model,
    tokenizer: Any,
    messages: Sequence[Message],
    *,
    tools: Sequence[Any] | None = None,
    enable_thinking: bool | None = None,
    chat_template_args: dict[str, Any] | None = None,
    **options: Any,
) -> Request:
    messages, variables = check_messages(messages), dict(chat_template_args or {})
    if not messages:
        raise ArgumentError("There is no message to reply to. Give it some text.")
    if enable_thinking is not None:
        variables["enable_thinking"] = enable_thinking
    if schemas := tool_schemas(tools):
        variables["tools"] = schemas
    prompt = prompt_tokens(tokenizer, messages, **variables)
    if model.context_length is not None and len(prompt) >= model.context_length:
        sizes = f"{len(prompt)} tokens, and the model's context length is {model.context_length}"
        raise ArgumentError(f"The conversation has {sizes}. Remove some messages, or start again.")
    reply = Request(model, tokenizer, prompt, tools=schemas, **options)
    with engine_stream():
        if model.target.make_cache().can_rewind:
            return reply
    # Where later prompts will part from this one: another question, and a next turn that rewrites this reply.
    question, answer = ({"role": role, "content": OTHER} for role in ("user", "assistant"))
    opening = [message for message in messages[:1] if message["role"] == "system"]
    lengths = []
    for later in ([*opening, question], [*messages[:-1], question], [*messages, answer, question]):
        with suppress(ArgumentError):
            lengths.append(common_prefix_length(prompt, prompt_tokens(tokenizer, later, **variables)))
    reply.mark_at(lengths)
    return reply
