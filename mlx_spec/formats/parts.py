"""The parts into which the output parser splits a reply."""

import uuid
from enum import Enum, auto
from typing import NamedTuple

from mlx_spec.formats.cursor import MalformedCall
from mlx_spec.formats.json_text import parse_json
from mlx_spec.formats.tools import ToolCall

CALL_ID_LENGTH = 9  # Mistral's chat templates accept no other length.


class PartKind(Enum):
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()


class Part(NamedTuple):
    """A piece of the reasoning or of the answer, or a whole tool call.

    Attributes:
        kind: Whether it is reasoning, answer or a call.
        text: The piece, or the JSON text of the call's arguments.
        call: The call, if it is one.
    """

    kind: PartKind
    text: str = ""
    call: ToolCall | None = None


class CallWriter:
    """Collects what a format reads of tool calls.

    No piece of a call is given out before all of it has proved to be sound. Several SDKs complete partial JSON by
    themselves, and would run a call that broke off with some of its arguments missing.

    Attributes:
        parts: The calls that have been finished.
    """

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._call: ToolCall | None = None
        self._pieces: list[str] = []

    @property
    def has_started(self) -> bool:
        return self._call is not None

    def start(self, name: str, call_id: str | None = None) -> None:
        if not name:
            raise MalformedCall
        self._call = ToolCall(name, {}, call_id or uuid.uuid4().hex[:CALL_ID_LENGTH])
        self._pieces = []

    def write(self, text: str) -> None:
        """Take the next piece of the arguments' JSON text."""
        self._pieces.append(text)

    def finish(self) -> None:
        """End the call, or raise `MalformedCall` if its arguments are not valid JSON."""
        assert self._call is not None, "No call has been started."
        text = "".join(self._pieces)
        self.parts.append(Part(PartKind.CALL, text, self._call._replace(arguments=parse_json(text))))
