"""Turns messages into the tokens of a prompt.

The command checks its flags with this module, so the module avoids the slow imports of mlx-lm and Transformers.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from mlx_spec.errors import ArgumentError, first_line

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

# Both are JSON objects in OpenAI's format.
Message = dict[str, Any]
ToolSchema = dict[str, Any]

# This stands for a message's text when only the template around it matters. It is a private-use character, so no real
# message starts with it.
PLACEHOLDER = "\ue000"


def user_turn(prompt: str, system: str | None = None) -> list[Message]:
    """Return the messages of a conversation that has only just begun."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    return messages


def check_text(text: str) -> str:
    """Return `text`, unless it holds the surrogates that Python uses for undecodable bytes in arguments and input."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError("The prompt is not valid Unicode text. Convert it to UTF-8.") from error
    return text


def check_messages(messages: object) -> list[Message]:
    """Return `messages` as a new list, or raise an `ArgumentError` if they are not messages."""
    if not isinstance(messages, list | tuple) or not all(map(is_message, messages)):
        raise ArgumentError('Messages must be a list of dicts, each with a "role" and a "content" that are strings.')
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
    if not tools:
        return None
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools]
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ArgumentError(f"A tool needs type hints and a docstring with its Args: {first_line(error)}.") from error


def prompt_tokens(tokenizer: "TokenizerWrapper", messages: Sequence[Message], **variables: object) -> list[int]:
    """Return the prompt after which the assistant speaks.

    Args:
        tokenizer: If it has no chat template, the contents of the messages are simply joined.
        messages: The conversation so far.
        variables: The chat template's variables, such as `tools` and `enable_thinking`.
    """
    contents = [check_text(message["content"]) for message in messages]
    if not tokenizer.has_chat_template:
        return tokenizer.encode("\n\n".join(contents))
    try:
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, **variables)
    except (TemplateError, TypeError, ValueError) as error:
        raise ArgumentError(f"The model's chat template refuses these messages: {first_line(error)}.") from error
