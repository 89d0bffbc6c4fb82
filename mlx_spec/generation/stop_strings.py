"""From tokens to streamed text, with stop strings."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    """Gives out whole characters only, and holds back whatever may turn out to start a stop string."""

    def __init__(self, detokenizer: Any, stop: Sequence[str]) -> None:
        self._detokenizer, self._stop = detokenizer, stop
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._detokenizer.add_token(token)
        return self._release(hold=True)

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        self._detokenizer.finalize()
        return self._release(hold=False)

    def _release(self, hold: bool) -> str:
        text = self._held + self._detokenizer.last_segment
        if found := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if hold and any(stop.startswith(text[i:]) for stop in self._stop))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]
