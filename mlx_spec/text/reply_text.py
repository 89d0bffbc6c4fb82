"""Turns the tokens of one reply into its text and its parts, and notices when that text ends the reply."""

from collections.abc import Sequence
from typing import NamedTuple

from mlx_spec.formats.cursor import start_of_partial_match
from mlx_spec.formats.output_parser import OutputParser
from mlx_spec.formats.parts import Part, PartKind
from mlx_spec.options import LineLimits
from mlx_spec.text.detokenizer import Detokenizer
from mlx_spec.text.line_limits import LineFilter


class StopFilter:
    """Holds back whatever may turn out to start a stop string.

    Attributes:
        held: The text that is being held back.
        found: The stop string that has occurred, if one has.
    """

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """Take the next piece of the text, and return what can be given out."""
        text = self.held + text
        self.held = ""
        self.found = min((stop for stop in self._stop_strings if stop in text), key=text.find, default=None)
        if self.found is not None:
            return text.partition(self.found)[0]
        end = start_of_partial_match(text, self._stop_strings)
        self.held = text[end:]
        return text[:end]

    def release(self) -> str:
        """Return the text that was held back, because nothing more will be added to it."""
        text = self.held
        self.held = ""
        return text


class TokenText(NamedTuple):
    """What one token adds to the reply. `stop_string` is the one that has ended it, if any."""

    text: str
    parts: list[Part]
    finish_reason: str | None
    stop_string: str | None


class ReplyText:
    """In a chat, stop strings apply to the answer alone. In a plain completion they apply to all the text."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: OutputParser,
        stop_strings: Sequence[str],
        is_chat: bool,
        ends_at_first_call: bool,
        line_limits: LineLimits | None = None,
    ) -> None:
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = StopFilter(stop_strings)
        self._filters_answer = is_chat and bool(stop_strings)
        self._ends_at_first_call = ends_at_first_call
        self._lines = None if line_limits is None else LineFilter(line_limits)
        self._held_text = ""

    def add(self, token: int | None, finish_reason: str | None) -> TokenText:
        """Take the next token, or None for an EOS token. `finish_reason` is the sequence's."""
        text = "" if token is None else self._detokenizer.add(token)
        if finish_reason is not None:
            text += self._detokenizer.finish()
        if self._lines is not None:
            text = self._lines.add(text)
            if self._lines.has_ended:
                finish_reason = "stop"
        if self._filters_answer:
            parts = self._filter_answer(self._parser.add(text, finish_reason), is_last=finish_reason is not None)
            text = self._text_up_to_stop(text, is_last=finish_reason is not None)
        else:
            text = self._stops.add(text)
            if finish_reason is not None:
                text += self._stops.release()
            parts = self._parser.add(text, "stop" if self._stops.found else finish_reason)
        if self._stops.found is not None:
            finish_reason = "stop"

        kinds = [part.kind for part in parts]
        if self._ends_at_first_call and PartKind.CALL in kinds:
            return TokenText(text, parts[: kinds.index(PartKind.CALL) + 1], "stop", None)
        return TokenText(text, parts, finish_reason, self._stops.found)

    def _filter_answer(self, parts: list[Part], is_last: bool) -> list[Part]:
        filtered = []
        for part in parts:
            if part.kind is PartKind.ANSWER:
                filtered.append(part._replace(text=self._stops.add(part.text)))
            else:
                filtered += [Part(PartKind.ANSWER, self._stops.release()), part]
            if self._stops.found is not None:
                break
        if is_last:
            filtered.append(Part(PartKind.ANSWER, self._stops.release()))
        return [part for part in filtered if part.text or part.kind is not PartKind.ANSWER]

    def _text_up_to_stop(self, text: str, is_last: bool) -> str:
        """Return as much of the unparsed text as cannot belong to a stop string in the answer."""
        text = self._held_text + text
        if self._stops.found is not None:
            return text.partition(self._stops.found)[0]
        is_undecided = bool(self._stops.held) or self._parser.is_holding_text
        self._held_text = text if is_undecided and not is_last else ""
        return text.removesuffix(self._held_text)
