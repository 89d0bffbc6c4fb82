"""Ends a reply at the end of a line, as an editor asks: where a block of code ends, or when its time is up."""

import re
from time import perf_counter

from mlx_spec.options import LineLimits

AFTER_NEWLINE = re.compile(r"(?<=\n)")


class LineFilter:
    """Holds back the indentation of each new line until it is known to be deep enough.

    Attributes:
        has_ended: Whether a limit has been reached.
    """

    def __init__(self, limits: LineLimits) -> None:
        self.has_ended = False
        self._limits = limits
        self._started_at: float | None = None
        self._indentation: str | None = None  # This is None once the line has been accepted.

    def add(self, text: str) -> str:
        """Take the text of the next token, and return what can be given out."""
        now = perf_counter()
        if self._started_at is None:
            self._started_at = now
        is_late = 0 < self._limits.seconds < now - self._started_at
        accepted = ""
        for piece in AFTER_NEWLINE.split(text):
            if self._indentation is not None:
                piece = self._indentation + piece
                rest = piece.lstrip(" \t")
                if len(piece) - len(rest) < self._limits.indent:
                    self._indentation = piece
                    self.has_ended = bool(rest)
                    break
            accepted += piece
            self._indentation = "" if piece.endswith("\n") else None
            if is_late and piece.endswith("\n"):
                self.has_ended = True
                break
        return accepted
