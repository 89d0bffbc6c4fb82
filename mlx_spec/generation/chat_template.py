"""From messages to the tokens of a prompt."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from mlx_spec.errors import ArgumentError, first_line

Message = dict[str, Any]


def user_turn(prompt: str, system: str | None = None) -> list[Message]:
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": prompt}]


def check_text(text: str) -> str:
    """Refuse the stand-ins for undecodable bytes that Python puts in arguments and standard input."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError("The prompt is not valid Unicode text. Convert it to UTF-8.") from error
    return text


def check_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple) or not all(map(is_message, messages)):
        raise ArgumentError('Messages must be a list of dicts, each with a "role" and a "content" that are strings.')
    return list(messages)


def is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def tool_schemas(tools: Any) -> list[Any] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or not all(callable(tool) or isinstance(tool, dict) for tool in tools):
        raise ArgumentError("tools must be a list of JSON schemas or of functions.")
    # Imported here, so that a mistake in the flags is reported without waiting for Transformers.
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools] or None
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ArgumentError(f"A tool needs type hints and a docstring with its Args: {first_line(error)}.") from error


def prompt_tokens(tokenizer: Any, messages: Sequence[Message], **variables: Any) -> list[int]:
    """The tokens after which the assistant speaks. Without a chat template, the contents one after another."""
    contents = [check_text(message["content"]) for message in messages]
    if not tokenizer.has_chat_template:
        return tokenizer.encode("\n\n".join(contents))
    try:
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, **variables)
    except (TemplateError, TypeError, ValueError) as error:
        raise ArgumentError(f"The model's chat template refuses these messages: {first_line(error)}.") from error
