"""The parts of messages that are not text.

While messages are fitted to a template, each content is a string. An image is then a mark in that string, so that it
keeps its place however the messages are joined. Only the template gets lists of parts again.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from itertools import chain

from mlx_spec.errors import ArgumentError
from mlx_spec.formats.reply_format import Message
from mlx_spec.images.parts import Part, is_image_part, read_part

# Returns the text that stands for a part. It is also told whether the user has just attached that part.
ShowPart = Callable[[Part, bool], str]

_MARK_START = f"<image {secrets.token_hex(16)} "  # No text can spell this, and no model ever sees it.
IMAGE_MARK = re.compile(rf"{_MARK_START}(\d+)>")


def image_mark(number: int) -> str:
    return f"{_MARK_START}{number}>"


def describe_part(part: Part, is_just_attached: bool) -> str:
    """Return a note for an image, or for a part that no model takes. The latter is refused if it is just attached."""
    if is_image_part(part):
        return "[image]"
    kind = repr(str(part["type"])[:40])
    if is_just_attached:
        raise ArgumentError(f"A message has a part of the type {kind}. Only text and images are supported.")
    return f"[An attachment of the type {kind} was here, which this model cannot read.]"


def has_outside_images(messages: list[Message]) -> bool:
    """Return whether checked messages have an image that is given as a path, as bytes or as a Pillow image."""
    contents = (message.get("content") for message in messages)
    return any(map(_is_outside_image, chain(*(parts for parts in contents if isinstance(parts, list | tuple)))))


def with_inline_images(messages: list[Message]) -> list[Message]:
    """Return checked messages with inline data in place of each such image."""
    result = []
    for message in messages:
        if has_outside_images([message]):
            parts = [read_part(part).inline_part() if _is_outside_image(part) else part for part in message["content"]]
            message = {**message, "content": parts}
        result.append(message)
    return result


def _is_outside_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def with_image_parts(messages: list[Message], needs_parts: bool = False) -> tuple[list[Message], list[int]]:
    """Return the messages with a list of parts for each content that has marks, and the marks' numbers in order.

    If the template `needs_parts`, every content becomes such a list.
    """
    result = []
    numbers = []
    for message in messages:
        pieces = IMAGE_MARK.split(message["content"])  # Texts and numbers take turns.
        parts = []
        for index, piece in enumerate(pieces):
            if index % 2:
                parts.append({"type": "image"})
                numbers.append(int(piece))
            elif piece:
                parts.append({"type": "text", "text": piece})
        result.append(message if len(pieces) == 1 and not needs_parts else {**message, "content": parts})
    return result, numbers


def images_after_results(messages: list[Message]) -> list[Message]:
    """Move the images of tools' results into a user's message after those results."""
    result = []
    marks = ""
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "tool":
            marks += "".join(match[0] for match in IMAGE_MARK.finditer(message["content"]))
            message = {**message, "content": IMAGE_MARK.sub("[The image follows.]", message["content"])}
        result.append(message)
        if marks and (following is None or following["role"] != "tool"):
            result.append({"role": "user", "content": marks})
            marks = ""
    return result


def before_question(text: str, content: str) -> str:
    """Return `content` with `text` as a paragraph before it, but after the images with which it starts."""
    start = 0
    while match := IMAGE_MARK.match(content, start):
        start = match.end()
    return content[:start] + "\n\n".join(filter(None, (text, content[start:])))
