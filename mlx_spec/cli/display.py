"""How a reply is shown as it comes: as it is, as Markdown, or traced."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self

from rich.console import Console

from mlx_spec.cli.markdown import MarkdownStream
from mlx_spec.cli.reasoning import ReasoningPrinter
from mlx_spec.cli.terminal import printable
from mlx_spec.cli.trace import Trace
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.progress import progress_bar


class Display(Protocol):
    def show(self, response: GenerationResponse) -> None: ...

    def close(self) -> None:
        """End the last line."""


class PrefillBar:
    """A `prompt_progress_callback` that shows a bar until the prompt has been read, or until the `with` block ends."""

    def __init__(self, model_name: str) -> None:
        self._bar = progress_bar()
        self._task = self._bar.add_task(printable(f"{model_name} is reading the prompt"), total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def __call__(self, processed: int, total: int) -> None:
        self._bar.update(self._task, completed=processed, total=total)
        if processed == total:
            self._bar.stop()


class Verbatim:
    """Prints the answer to stdout and the reasoning to stderr. With `is_raw`, all the text goes to stdout as it is.

    Only a pipe that is fed by `generate` gets the model's control characters.
    """

    def __init__(self, is_chat: bool, is_raw: bool) -> None:
        self._is_raw = is_raw
        self._is_filtered = is_chat or sys.stdout.isatty()
        self._reasoning = ReasoningPrinter()

    def show(self, response: GenerationResponse) -> None:
        if not self._is_raw:
            self._reasoning.show(response)
        text = response.text if self._is_raw else response.answer
        print(printable(text) if self._is_filtered else text, end="", flush=True)

    def close(self) -> None:
        self._reasoning.close()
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


def choose_display(tokenizer: Any, flags: dict[str, Any], is_chat: bool, is_raw: bool = False) -> Display:
    """With `is_raw`, the text is not divided into reasoning and answer."""
    console = Console(highlight=False, markup=False, emoji=False)
    is_capable = console.is_terminal and not console.is_dumb_terminal
    if flags["trace"] or flags["trace_trees"]:
        return Trace(console, tokenizer, draws_trees=flags["trace_trees"] or not is_capable, is_raw=is_raw)
    return Rendered(console) if is_chat and is_capable else Verbatim(is_chat, is_raw)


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
