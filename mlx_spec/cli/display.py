"""How a reply is shown as it comes: as it is, as Markdown, or traced."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from rich.console import Console

from mlx_spec.cli.markdown import MarkdownStream
from mlx_spec.cli.terminal import printable
from mlx_spec.cli.trace import Trace
from mlx_spec.engine.response import GenerationResponse


class Display(Protocol):
    def show(self, response: GenerationResponse) -> None: ...

    def close(self) -> None:
        """End the last line."""


class Verbatim:
    """Only a pipe that is fed by `generate` gets the model's control characters."""

    def __init__(self, is_chat: bool) -> None:
        self._is_chat, self._is_filtered = is_chat, is_chat or sys.stdout.isatty()

    def show(self, response: GenerationResponse) -> None:
        if self._is_chat and response.reasoning:
            print(printable(response.reasoning), end="", file=sys.stderr, flush=True)
        print(printable(response.text) if self._is_filtered else response.text, end="", flush=True)

    def close(self) -> None:
        print(flush=True)


class Rendered:
    def __init__(self, console: Console) -> None:
        self._console, self._stream = console, MarkdownStream(console)

    def show(self, response: GenerationResponse) -> None:
        for text, style in ((response.reasoning, "dim"), (response.text, "")):
            if text and style != self._stream.style:
                if self._stream.close():
                    self._console.print()
                self._stream = MarkdownStream(self._console, style)
            self._stream.write(printable(text))

    def close(self) -> None:
        self._stream.close()


def choose_display(tokenizer: Any, flags: dict[str, Any], is_chat: bool) -> Display:
    console = Console(highlight=False, markup=False, emoji=False)
    is_capable = console.is_terminal and not console.is_dumb_terminal
    if flags["trace"] or flags["trace_trees"]:
        return Trace(console, tokenizer, draws_trees=flags["trace_trees"] or not is_capable)
    return Rendered(console) if is_chat and is_capable else Verbatim(is_chat)


def show_reply(
    responses: Iterable[GenerationResponse], display: Display, check: Callable[[], None] = lambda: None
) -> GenerationResponse | None:
    """Returns the last response. `check` is called after each, and may raise."""
    last = None
    try:
        for last in responses:
            display.show(last)
            check()
    finally:
        display.close()
    return last
