"""Makes the request that continues a conversation."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.engine.settings import DEFAULT_MAX_TOKENS
from mlx_spec.engine.state import common_prefix_length
from mlx_spec.errors import ArgumentError, ContextLengthError
from mlx_spec.generation.chat_template import PLACEHOLDER, Message, check_messages, prompt_tokens, tool_schemas
from mlx_spec.generation.options import GenerationOptions
from mlx_spec.generation.request import Request
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model


class ChatOptions(GenerationOptions, total=False):
    """The keywords of a turn: those of `stream_generate`, and two for the chat template."""

    max_tokens: int
    enable_thinking: bool | None
    chat_template_args: dict[str, Any] | None


def chat_request(
    model: Model, tokenizer: TokenizerWrapper, messages: Sequence[Message], options: ChatOptions
) -> Request:
    """Apply the chat template to `messages`, and return the request for the assistant's next message."""
    messages = check_messages(messages)
    if not messages:
        raise ArgumentError("There is no message to reply to. Give it some text.")
    options = options.copy()
    max_tokens = options.pop("max_tokens", DEFAULT_MAX_TOKENS)
    variables = dict(options.pop("chat_template_args", None) or {})
    enable_thinking = options.pop("enable_thinking", None)
    if enable_thinking is not None:
        variables["enable_thinking"] = enable_thinking
    options["tools"] = tool_schemas(options.get("tools"))
    if options["tools"] is not None:
        variables["tools"] = options["tools"]

    prompt = prompt_tokens(tokenizer, messages, **variables)
    if model.context_length is not None and len(prompt) >= model.context_length:
        raise ContextLengthError(
            f"The conversation has {len(prompt)} tokens, and the model's context length is {model.context_length}. "
            "Remove some messages, or start again."
        )
    request = Request(model, tokenizer, prompt, max_tokens, cast(GenerationOptions, options))
    with engine_stream():
        needs_checkpoints = not model.target.make_cache().can_rewind
    if needs_checkpoints:
        request.checkpoint_at(_shared_lengths(tokenizer, messages, variables, prompt))
    return request


def _shared_lengths(
    tokenizer: TokenizerWrapper, messages: list[Message], variables: dict[str, Any], prompt: list[int]
) -> list[int]:
    """Return how much of `prompt` the likely later prompts will share. A checkpoint there saves their prefill."""
    question = {"role": "user", "content": PLACEHOLDER}
    answer = {"role": "assistant", "content": PLACEHOLDER}
    system = messages[:1] if messages[0]["role"] == "system" else []
    new_conversation = [*system, question]
    other_question = [*messages[:-1], question]
    next_turn = [*messages, answer, question]  # The template may rewrite this reply then, to drop its reasoning.
    lengths = []
    for later in (new_conversation, other_question, next_turn):
        with suppress(ArgumentError):
            lengths.append(common_prefix_length(prompt, prompt_tokens(tokenizer, later, **variables)))
    return lengths
