"""Turns messages into the tokens of a prompt.

The command checks its flags with this module, so the module avoids the slow imports of mlx-lm and Transformers.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from mlx_spec.errors import ArgumentError, first_line
from mlx_spec.formats.attachments import with_image_parts
from mlx_spec.formats.messages import (
    ROLES,
    PrefilledThought,
    fit_messages,
    is_prefill,
    normalize_messages,
    prefilled_thought,
)
from mlx_spec.formats.python_types import function_schema
from mlx_spec.formats.reply_format import Message, ReplyFormat
from mlx_spec.formats.template_profile import TEMPLATE_ERRORS, shows_role, template_profile
from mlx_spec.formats.tools import ToolSchema
from mlx_spec.prompting.encoding_cache import with_encoding_cache
from mlx_spec.prompting.length_guard import CHEAP_CHARACTERS, MAX_CHARACTERS_PER_TOKEN, check_length, check_text_length

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

logger = logging.getLogger(__name__)

# This stands for a message's text when only the template around it matters. It is a private-use character, so no real
# message starts with it.
PLACEHOLDER = "\ue000"
JOIN_CONTENTS = "{{ messages | map(attribute='content') | join('\\n\\n') }}"
THINK_TAG_REACH = 8  # A think tag bears on the reply only if it is among this many tokens at the end of the prompt.

_reported_without_template: WeakSet[object] = WeakSet()


class RenderedPrompt(NamedTuple):
    """The tokens of a chat's prompt, with one placeholder for each image, and the numbers of those images in order."""

    tokens: list[int]
    image_numbers: list[int]


def user_turn(prompt: str | list[dict[str, Any]], system: str | None = None) -> list[Message]:
    """Return the messages of a conversation that has only just begun."""
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    return messages


def check_text(text: str) -> str:
    """Return `text`, unless it holds the surrogates that Python uses for undecodable bytes in arguments and input."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError("The prompt is not valid Unicode text. Convert it to UTF-8.") from error
    return text


def check_messages(messages: Any) -> list[Message]:
    """Return `messages` as a new list, or raise an `ArgumentError` if they are not messages."""
    normalize_messages(messages)
    return list(messages)


def is_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), str)


def tool_schemas(tools: object) -> list[ToolSchema] | None:
    """Return the schema of each tool, or None if there are none. A tool is a schema already, or a Python function."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or not all(callable(tool) or isinstance(tool, dict) for tool in tools):
        raise ArgumentError("tools must be a list of JSON schemas or of functions.")
    return [tool if isinstance(tool, dict) else function_schema(tool) for tool in tools] or None


def prompt_tokens(tokenizer: "TokenizerWrapper", messages: Sequence[Message], /, **variables: Any) -> list[int]:
    """Return the tokens of some messages, for comparing or counting them. A request's prompt comes from `prepare`."""
    own_format = template_profile(tokenizer).own_format
    return apply_template(tokenizer, normalize_messages(messages), own_format, variables).tokens


def apply_template(
    tokenizer: "TokenizerWrapper",
    messages: list[Message],
    reply_format: ReplyFormat,
    variables: dict[str, Any],
    context_length: int | None = None,
) -> RenderedPrompt:
    """Return the prompt after which the assistant speaks. If the last message is the assistant's, it goes on with it.

    Only the template writes control tokens. One that a message or a tool spells out is encoded as ordinary text.

    Args:
        tokenizer: If it has no chat template, the contents of the messages are simply joined.
        messages: The conversation so far, normalized.
        reply_format: The format in which the reply is to call tools.
        variables: The chat template's variables, such as `tools` and `enable_thinking`.
        context_length: If it is given, a prompt that is far beyond it is refused before it is tokenized.
    """
    profile = template_profile(tokenizer)
    if "messages" in variables:
        raise ArgumentError("messages cannot be set as a variable of the chat template. Remove it.")
    variables = dict(variables)
    tools = variables.pop("tools", None)
    if "reasoning_effort" in variables:
        variables["reasoning_effort"] = profile.nearest_effort(variables["reasoning_effort"])
    try:
        _refuse_dropped_roles(tokenizer, messages)
        thought = prefilled_thought(messages, reply_format)
        if thought is not None:  # A template would take it for an answer, and put an empty thought before it.
            messages = messages[:-1]
        fitted = fit_messages(messages, tools, profile, reply_format)
        if tools:
            variables |= reply_format.tool_variables(tools)
        if profile.tool_loops.template is not None and any("tool_calls" in message for message in fitted):
            variables.setdefault("chat_template", profile.tool_loops.template)
        _check_texts(tokenizer, fitted, variables, context_length)
        with_parts, image_numbers = with_image_parts(fitted, profile.needs_parts)
        if tokenizer.has_chat_template:
            tokens = _rendered(tokenizer, with_parts, variables)
        elif image_numbers:
            raise ArgumentError("Images need a chat template, and this model has none. Use an instruct model.")
        else:
            tokens = _joined_contents(tokenizer, fitted)
        return RenderedPrompt(tokens if thought is None else _with_thought(tokenizer, tokens, thought), image_numbers)
    except ArgumentError:
        raise
    except TEMPLATE_ERRORS as error:
        raise ArgumentError(f"The model's chat template refuses these messages: {first_line(error)}.") from error


def has_thinking_switch(tokenizer: "TokenizerWrapper") -> bool:
    """Return whether the switch changes the prompt at all."""
    question = user_turn("Hello")
    try:
        thinking = prompt_tokens(tokenizer, question, enable_thinking=True)
        return thinking != prompt_tokens(tokenizer, question, enable_thinking=False)
    except ArgumentError:  # The template wants other messages, so there is no way to tell.
        return True


def _refuse_dropped_roles(tokenizer: "TokenizerWrapper", messages: list[Message]) -> None:
    for role in sorted({message["role"] for message in messages} - set(ROLES)):
        if not shows_role(tokenizer, role):
            raise ArgumentError(
                f"The model's chat template does not know the role {role[:40]!r}. Use one of: {', '.join(ROLES)}."
            )


def _check_texts(
    tokenizer: "TokenizerWrapper", messages: list[Message], variables: dict[str, Any], context_length: int | None
) -> None:
    """Refuse a conversation that is not valid Unicode, or that is far beyond the context length."""
    check_length(sum(len(message["content"]) for message in messages) // MAX_CHARACTERS_PER_TOKEN, context_length)
    characters = sum(len(check_text(text)) for text, _ in _strings([messages, variables]))
    if context_length is not None and characters > CHEAP_CHARACTERS:
        # Only the rendered text can be counted, because a template may leave out much, such as earlier reasoning.
        template = {} if tokenizer.has_chat_template else {"chat_template": JOIN_CONTENTS}
        text = tokenizer.apply_chat_template(messages, **{**template, **variables, "tokenize": False})
        check_text_length(tokenizer, text, context_length)


def _joined_contents(tokenizer: "TokenizerWrapper", messages: list[Message]) -> list[int]:
    if tokenizer._tokenizer not in _reported_without_template:
        _reported_without_template.add(tokenizer._tokenizer)
        logger.warning(
            "The model has no chat template, so it gets the messages as plain text, and may go on with them instead "
            "of answering. Use an instruct model, or put a template in its folder as chat_template.jinja."
        )
    start = tokenizer.encode("")  # This is the BOS token, if the model has one.
    return start + as_plain_text(tokenizer, messages)


def as_plain_text(tokenizer: "TokenizerWrapper", messages: list[Message], controls: Sequence[str] = ()) -> list[int]:
    """Return the tokens of the messages' texts, in which no control token counts as one.

    The special tokens are control tokens, and so are the added tokens in `controls`. `split_special_tokens` would
    cover the former too. But it sets a flag on the tokenizer, which other threads are using.
    """
    inner = tokenizer._tokenizer
    if controls:
        inner = copy.copy(inner)
        inner.chat_control_tokens = [*(inner.chat_control_tokens or ()), *controls]
    arguments = {"chat_template": JOIN_CONTENTS, "sanitize_control_tokens": True, "return_dict": False}
    return inner.apply_chat_template(messages, **arguments)


def trailing_think_tags(tokenizer: "TokenizerWrapper", prompt: list[int]) -> list[int]:
    """Return the end of a chat's prompt from the think tag on that the template has put there, if it has put one.

    A tag that a message ends with does not count. The template's own text comes after that one.
    """
    ending = prompt[-THINK_TAG_REACH:]
    if not tokenizer.has_thinking or not tokenizer.has_chat_template:
        return []
    for position in (tokenizer.rfind_think_start(ending), tokenizer.rfind_think_end(ending)):
        text = tokenizer.decode(ending[position:], clean_up_tokenization_spaces=False) if position >= 0 else ""
        if text and not text.replace(tokenizer.think_start, "").replace(tokenizer.think_end, "").strip():
            return ending[position:]
    return []


def _rendered(tokenizer: "TokenizerWrapper", messages: list[Message], variables: dict[str, Any]) -> list[int]:
    # Transformers keeps values as text, but not the keys of dicts. mlx-lm's own templates, in Python, bypass it.
    is_python_template = tokenizer._chat_template is not None
    unprotected = [text for text, is_key in _strings([messages, variables]) if is_key]
    if is_python_template:
        others_messages = [message for message in messages if message["role"] != "assistant"]
        unprotected += [text for text, _ in _strings([others_messages, variables])]
    _refuse_control_tokens(tokenizer, unprotected)

    arguments = {"continue_final_message" if is_prefill(messages[-1]) else "add_generation_prompt": True}
    if not is_python_template:
        arguments["sanitize_control_tokens"] = True
    return with_encoding_cache(tokenizer).apply_chat_template(messages, **arguments, **variables)


def _with_thought(tokenizer: "TokenizerWrapper", prompt: list[int], thought: PrefilledThought) -> list[int]:
    """Return `prompt` followed by `thought`, which replaces any think tags that the template has put at its end."""
    prompt = prompt[: len(prompt) - len(trailing_think_tags(tokenizer, prompt))]
    start = tokenizer.encode(tokenizer.think_start, add_special_tokens=False)
    text = as_plain_text(tokenizer, [{"role": "assistant", "content": check_text(thought.text)}])
    closing = tokenizer.encode(thought.closing, add_special_tokens=False)
    return prompt + start + text + closing


def _strings(value: object) -> Iterator[tuple[str, bool]]:
    """Yield each string within a JSON value, and whether it is the key of a dict."""
    if isinstance(value, str):
        yield value, False
    elif isinstance(value, dict):
        yield from ((key, True) for key in value if isinstance(key, str))
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _refuse_control_tokens(tokenizer: "TokenizerWrapper", texts: list[str]) -> None:
    suspects = "\n".join(text for text in texts if "<" in text or "[" in text)
    if not suspects:
        return
    for token in tokenizer.get_added_vocab():
        if token.startswith(("<", "[")) and token in suspects:
            raise ArgumentError(f"The control token {token} cannot be passed to this model as text there. Remove it.")
