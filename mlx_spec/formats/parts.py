"""The parts into which the output parser splits a reply."""

import uuid
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from mlx_spec.formats.cursor import MalformedCall
from mlx_spec.formats.json_text import parse_json
from mlx_spec.formats.tools import ToolCall

CALL_ID_LENGTH = 9  # Mistral's chat templates accept no other length.


class PartKind(Enum):
    """A tool call is one `CALL_START`, some `ARGUMENTS`, and then either `CALL_END` or `CALL_FAILED`."""

    REASONING = auto()
    ANSWER = auto()
    CALL_START = auto()
    ARGUMENTS = auto()
    CALL_END = auto()
    CALL_FAILED = auto()  # The call was cut off or malformed. Its text follows as a part of the answer.


class Part(NamedTuple):
    """A piece of a reply.

    Attributes:
        kind: What it is a piece of.
        text: The piece of the reasoning, of the answer, or of the JSON text of a call's arguments.
        call: With `CALL_END` the whole call, and with `CALL_START` the call without its arguments.
    """

    kind: PartKind
    text: str = ""
    call: ToolCall | None = None


class CallWriter:
    """Turns what a format reads of tool calls into parts.

    The arguments' last brace is given out only when the call has proved to be sound. A client that has been streamed a
    broken call therefore never holds valid JSON, and cannot run that call.
    """

    def __init__(self, emit: Callable[[Part], None]) -> None:
        self._emit = emit
        self._call: ToolCall | None = None
        self._pieces: list[str] = []
        self._held = ""

    def start(self, name: str, call_id: str | None = None) -> None:
        if not name:
            raise MalformedCall
        self._call = ToolCall(name, {}, call_id or uuid.uuid4().hex[:CALL_ID_LENGTH])
        self._pieces = []
        self._held = ""

    def write(self, text: str) -> None:
        """Take the next piece of the arguments' JSON text."""
        if not self._pieces:
            self._emit(Part(PartKind.CALL_START, call=self._call))
        self._pieces.append(text)
        text = self._held + text
        self._held = "}" if text.endswith("}") else ""
        text = text.removesuffix("}")
        if text:
            self._emit(Part(PartKind.ARGUMENTS, text))

    def finish(self) -> None:
        """End the call, or raise `MalformedCall` if its arguments are not valid JSON."""
        assert self._call is not None, "No call has been started."
        arguments = parse_json("".join(self._pieces))
        self._emit(Part(PartKind.ARGUMENTS, self._held))
        self._emit(Part(PartKind.CALL_END, call=self._call._replace(arguments=arguments)))
        self._pieces = []

    def abandon(self) -> None:
        """Say that the call has failed, if any of it has been given out."""
        if self._pieces:
            self._emit(Part(PartKind.CALL_FAILED))
