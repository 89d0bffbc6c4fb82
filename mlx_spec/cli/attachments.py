"""Puts the text of files, and piped text, before a user's message."""

import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from mlx_spec.errors import ArgumentError
from mlx_spec.user_input import read_text


def read_attachment(path: str | PathLike[str]) -> str:
    """Return a file's name, and its text as a Markdown code block. The model is not told the file's folder."""
    text = read_text(path, "the attachment").strip("\n")
    if not text.strip():
        raise ArgumentError(f"{path} is empty. Attach another file.")
    longest_fence = max((len(fence[0]) for fence in re.finditer(r"`{3,}", text)), default=2)
    fence = "`" * (longest_fence + 1)
    return f"{Path(path).name}:\n{fence}\n{text}\n{fence}"


def join_message(parts: Iterable[str]) -> str:
    """Return one message of the parts that have any text. The question should be the last, so that it is read last."""
    texts = [part for part in parts if part.strip()]
    return "\n\n".join([text.rstrip("\n") for text in texts[:-1]] + texts[-1:])
