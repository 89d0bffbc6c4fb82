"""Turns tokens into streamed text, and ends it at a stop string."""

from collections.abc import Sequence

from mlx_lm.tokenizer_utils import StreamingDetokenizer


class TextStream:
    """Gives out whole characters only, and holds back whatever may turn out to start a stop string.

    Attributes:
        stopped: Whether a stop string has occurred.
    """

    def __init__(self, detokenizer: StreamingDetokenizer, stop_strings: Sequence[str]) -> None:
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Take the next token, and return the text that can be given out."""
        self._detokenizer.add_token(token)
        return self._release(is_last=False)

    def finish(self) -> str:
        """Return the text that was held back."""
        if self.stopped:
            return ""
        self._detokenizer.finalize()
        return self._release(is_last=True)

    def _release(self, is_last: bool) -> str:
        text = self._held + self._detokenizer.last_segment
        stop_positions = [text.find(stop) for stop in self._stop_strings if stop in text]
        if stop_positions:
            self.stopped = True
            return text[: min(stop_positions)]
        end = len(text) if is_last else start_of_partial_match(text, self._stop_strings)
        self._held = text[end:]
        return text[:end]


def start_of_partial_match(text: str, strings: Sequence[str]) -> int:
    """Return the first index from which the rest of `text` could grow into one of `strings`, or else its length."""
    longest = max(map(len, strings), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return start
    return len(text)
