"""From messages to the tokens of a prompt."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from mlx_spec.errors import ArgumentError, first_line

Message = dict[str, str]


def user_turn(prompt: str, system: str | None = None) -> list[Message]:
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": prompt}]


def check_text(text: str) -> str:
    """Refuse the stand-ins for undecodable bytes that Python puts in arguments and standard input."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError("The prompt is not valid Unicode text. Convert it to UTF-8.") from error
    return text


def prompt_tokens(tokenizer: Any, messages: Sequence[Message], **variables: Any) -> list[int]:
    """The tokens after which the assistant speaks. Without a chat template, the contents one after another."""
    contents = [check_text(message["content"]) for message in messages]
    if not tokenizer.has_chat_template:
        return tokenizer.encode("\n\n".join(contents))
    try:
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, **variables)
    except TemplateError as error:
        raise ArgumentError(f"The model's chat template refuses these messages: {first_line(error)}.") from error
