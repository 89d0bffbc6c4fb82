"""The one reader of the text that users give as a file or on stdin.

Text is UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and every line ending becomes "\\n".
"""

import io
import os
import sys
from collections.abc import Iterator
from itertools import count
from os import PathLike
from pathlib import Path
from typing import cast

import webencodings

from mlx_spec.errors import ArgumentError, MlxSpecError

MAX_CHARACTERS = 32 * 10**6
MAX_FILE_CHARACTERS = 10**9  # for a file of many prompts or messages
PIECE_BYTES = 2**16
STDIN = "The standard input"
# These formats can consist of ordinary characters, but most of those are markup.
DOCUMENT_SIGNATURES = {b"{\\rtf": "an RTF document", b"%PDF-": "a PDF document"}


def user_path(path: str | PathLike[str]) -> Path:
    """Return a path as a shell would read it: a `~` is expanded, unless it names a user who does not exist."""
    if "\0" in os.fspath(path):
        raise ArgumentError("A path cannot hold a null character. Remove it.")
    return Path(os.path.expanduser(path))


def read_text(path: str | PathLike[str], what: str, limit: int = MAX_CHARACTERS) -> str:
    """Return the text of a file. `what` names its content in an error, and `limit` is in characters."""
    path = user_path(path)
    try:
        with path.open("rb") as file:
            return read_open_file(file, str(path), limit)
    except OSError as error:
        raise MlxSpecError(f"Cannot read {what} in {path}: {error.strerror}. Check the path.") from error


def read_stdin() -> str:
    """Return all the text on stdin."""
    return read_open_file(cast(io.BufferedReader, sys.stdin.buffer), STDIN)


def stdin_lines() -> Iterator[str]:
    """Yield the lines of stdin as they arrive. Undecodable bytes become surrogates, which spoil only their own line."""
    line = ""
    for piece in _decode(cast(io.BufferedReader, sys.stdin.buffer), STDIN, errors="surrogateescape"):
        for part in io.StringIO(piece):
            line += part
            _check_length(len(line), STDIN, MAX_CHARACTERS)
            if line.endswith("\n"):
                yield line
                line = ""
    if line:
        yield line


def read_open_file(file: io.BufferedReader, source: str, limit: int = MAX_CHARACTERS) -> str:
    """Return the rest of a file's text. `source` names the file in an error."""
    pieces = []
    length = 0
    for piece in _decode(file, source, errors="strict"):
        pieces.append(piece)
        length += len(piece)
        _check_length(length, source, limit)
    return "".join(pieces)


def _decode(file: io.BufferedReader, source: str, errors: str) -> Iterator[str]:
    """Yield the text in pieces, each as soon as its bytes have arrived."""
    decoder = io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", errors), translate=True)
    not_text = f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8, in a plain format such as TXT or CSV."
    for index in count():
        data = file.read1(PIECE_BYTES)
        for signature, kind in DOCUMENT_SIGNATURES.items():
            if index == 0 and data.startswith(signature):
                raise MlxSpecError(f"{source} is {kind}. Save it as plain text.")
        try:
            # A line of one character is shorter than a byte order mark, so the decoder would wait for more.
            piece = decoder.decode(data, final=not data or data[1:] == b"\n")
        except UnicodeDecodeError:
            raise MlxSpecError(not_text) from None
        if "\0" in piece:
            raise MlxSpecError(not_text)
        yield piece
        if not data:
            return


def _check_length(length: int, source: str, limit: int) -> None:
    if length > limit:
        raise MlxSpecError(f"{source} is over the limit of {limit:,} characters. Give a part of it.")
