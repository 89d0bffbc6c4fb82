"""The one reader of the text that users give as a file or on stdin.

Text is UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and every line ending becomes "\\n".
"""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TextIO, cast

from mlx_spec.errors import ArgumentError, MlxSpecError

MAX_CHARACTERS = 32 * 10**6
MAX_FILE_CHARACTERS = 10**9  # for a file of many prompts or messages
PIECE_CHARACTERS = 2**16
STDIN = "The standard input"
# These formats can consist of ordinary characters, but most of those are markup.
DOCUMENT_SIGNATURES = {"{\\rtf": "an RTF document", "%PDF-": "a PDF document"}


def user_path(path: str | PathLike[str]) -> Path:
    """Return a path as a shell would read it: a `~` is expanded, unless it names a user who does not exist."""
    if "\0" in os.fspath(path):
        raise ArgumentError("A path cannot hold a null character. Remove it.")
    return Path(os.path.expanduser(path))


def read_text(path: str | PathLike[str], what: str, limit: int = MAX_CHARACTERS) -> str:
    """Return the text of a file. `what` names its content in an error, and `limit` is in characters."""
    path = user_path(path)
    try:
        with path.open("rb") as file, _decoding(file, str(path)) as stream:
            return _read_all(stream, str(path), limit)
    except OSError as error:
        raise MlxSpecError(f"Cannot read {what} in {path}: {error.strerror}. Check the path.") from error


def read_stdin() -> str:
    """Return all the text on stdin."""
    with _decoding(cast(io.BufferedReader, sys.stdin.buffer), STDIN) as stream:
        return _read_all(stream, STDIN, MAX_CHARACTERS)


def stdin_lines() -> Iterator[str]:
    """Yield the lines of stdin as they arrive. Undecodable bytes become surrogates, which spoil only their own line."""
    with _decoding(cast(io.BufferedReader, sys.stdin.buffer), STDIN, errors="surrogateescape") as stream:
        while line := stream.readline(MAX_CHARACTERS + 1):
            if len(line) > MAX_CHARACTERS:
                raise _too_long_error(STDIN, MAX_CHARACTERS)
            if "\0" in line:
                raise _not_text_error(STDIN)
            yield line


@contextmanager
def _decoding(binary: io.BufferedReader, source: str, errors: str = "strict") -> Iterator[TextIO]:
    is_utf16 = binary.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    stream = io.TextIOWrapper(binary, "utf-16" if is_utf16 else "utf-8-sig", errors)
    try:
        yield stream
    except UnicodeDecodeError:
        raise _not_text_error(source) from None
    finally:
        stream.detach()  # Otherwise it would close stdin.


def _read_all(stream: TextIO, source: str, limit: int) -> str:
    pieces = []
    length = 0
    while piece := stream.read(PIECE_CHARACTERS):
        length += len(piece)
        if "\0" in piece:
            raise _not_text_error(source)
        if length > limit:
            raise _too_long_error(source, limit)
        pieces.append(piece)
    text = "".join(pieces)
    for signature, kind in DOCUMENT_SIGNATURES.items():
        if text.startswith(signature):
            raise MlxSpecError(f"{source} is {kind}. Save it as plain text.")
    return text


def _not_text_error(source: str) -> MlxSpecError:
    return MlxSpecError(
        f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8, in a plain format such as TXT or CSV."
    )


def _too_long_error(source: str, limit: int) -> MlxSpecError:
    return MlxSpecError(f"{source} is over the limit of {limit:,} characters. Give a part of it.")
