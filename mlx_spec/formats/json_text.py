"""Reads and writes the JSON of a tool call's arguments, without changing a value."""

import json
import math
import re
from typing import Any

from mlx_spec.formats.cursor import Cursor, MalformedCall, Reading, Write

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # Python's spellings occur too.


def parse_json(text: str) -> Any:
    """Return the value of a JSON text, or raise `MalformedCall`. JSON has no NaN and no infinity."""
    try:
        return json.loads(text, parse_float=_finite_float, parse_constant=_finite_float)
    except (ValueError, RecursionError) as error:
        raise MalformedCall from error


def _finite_float(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def dump_json(value: object) -> str:
    """Return the JSON text of a value, or raise `MalformedCall` if it has none."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise MalformedCall from error


def escape(text: str) -> str:
    """Return `text` as it stands between the quotes of a JSON string."""
    return dump_json(text)[1:-1]


def copy_string(cursor: Cursor, write: Write) -> Reading[None]:
    """Pass a JSON string to `write`. Models put real line breaks into strings, and those are escaped."""

    def write_escaped(text: str) -> None:
        write(CONTROL_CHARACTER.sub(lambda found: escape(found[0]), text))

    write((yield from cursor.expect('"')))
    while (yield from cursor.stream_until(('"', "\\"), write_escaped)) == "\\":
        write(cursor.take(1))
        if not (yield from cursor.at_end()):
            write(cursor.take(1))
    write((yield from cursor.expect('"')))


def read_string(cursor: Cursor) -> Reading[str]:
    """Read a JSON string, and return its value."""
    pieces: list[str] = []
    yield from copy_string(cursor, pieces.append)
    return parse_json("".join(pieces))


def copy_object(cursor: Cursor, write: Write) -> Reading[None]:
    """Pass a JSON object to `write`. This only finds where it ends, and does not check it."""
    write((yield from cursor.expect("{")))
    depth = 1
    while depth > 0:
        marker = yield from cursor.stream_until(('"', "{", "}"), write)
        if marker is None:
            raise MalformedCall
        if marker == '"':
            yield from copy_string(cursor, write)
        else:
            write(cursor.take(1))
            depth += 1 if marker == "{" else -1
