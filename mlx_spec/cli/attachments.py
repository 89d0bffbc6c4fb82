"""Puts files, images and piped text before a user's message."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.formats.messages import part_text
from mlx_spec.images.decoding import MAX_FILE_BYTES, SIGNATURE_BYTES, is_image_file
from mlx_spec.images.parts import read_image, read_image_file
from mlx_spec.user_input import read_open_file, user_path

Attachment = str | dict[str, Any]  # a text, or an image as a part of a message
MessageContent = str | list[dict[str, Any]]


def read_attachments(files: list[Path] | None, images: list[Path] | None) -> list[tuple[Path, Attachment]]:
    """Return the content of each file that --image or --file names."""
    attachments: list[tuple[Path, Attachment]] = [(path, read_image_file(path).inline_part()) for path in images or ()]
    return attachments + [(path, read_attachment(path)) for path in files or ()]


def read_attachment(path: Path) -> Attachment:
    """Return an image, or else a file's name and its text as a code block. The model is not told the file's folder."""
    path = user_path(path)
    try:
        with path.open("rb") as file:  # It is opened once, because it may be a pipe.
            if is_image_file(file.peek(SIGNATURE_BYTES)):
                return read_image(file.read(MAX_FILE_BYTES + 1), str(path)).inline_part()
            text = read_open_file(file, str(path)).strip("\n")
    except OSError as error:
        raise MlxSpecError(f"Cannot read the attachment in {path}: {error.strerror}. Check the path.") from error
    if not text.strip():
        raise ArgumentError(f"{path} is empty. Attach another file.")
    longest_fence = max((len(fence[0]) for fence in re.finditer(r"`{3,}", text)), default=2)
    fence = "`" * (longest_fence + 1)
    return f"{path.name}:\n{fence}\n{text}\n{fence}"


def is_image_path(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return is_image_file(file.read(SIGNATURE_BYTES))
    return False


def join_message(pieces: Iterable[Attachment]) -> MessageContent:
    """Return one message of the pieces that are not blank. The question should be the last, so that it is read last."""
    parts: list[dict[str, Any]] = []
    kept = (piece for piece in pieces if not isinstance(piece, str) or piece.strip())
    for is_text, group in groupby(kept, key=lambda piece: isinstance(piece, str)):
        run: list[Any] = list(group)
        if is_text:
            parts.append({"type": "text", "text": "\n\n".join([text.rstrip("\n") for text in run[:-1]] + run[-1:])})
        else:
            parts += run
    return parts if any(part["type"] != "text" for part in parts) else "".join(part["text"] for part in parts)


def split_message(content: Any) -> list[Attachment]:
    """Return the pieces of a checked message's content, for `join_message`."""
    parts = content if isinstance(content, list) else [content or ""]
    return [part if (text := part_text(part)) is None else text for part in parts]
