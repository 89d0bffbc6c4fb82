"""Shows a reply while it is generated, as plain text, as Markdown or as a trace, and says why it was cut."""

import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Protocol, Self

from mlx_lm.tokenizer_utils import TokenizerWrapper
from rich.console import Console

from mlx_spec.cli.flags.shared import TraceFlags
from mlx_spec.cli.output.markdown import MarkdownStream
from mlx_spec.cli.output.reasoning import ReasoningPrinter
from mlx_spec.cli.output.terminal import note, printable
from mlx_spec.cli.output.trace import TraceDisplay
from mlx_spec.engine.tree import TARGET
from mlx_spec.generation.open_streams import Responses
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.progress import progress_bar

CUT_STATUS = 1  # the exit status after a reply that was cut although the user had not asked for that


class Display(Protocol):
    """A way of showing one reply."""

    def show(self, response: GenerationResponse) -> None:
        """Show the reply's next token."""

    def close(self) -> None:
        """Show whatever is still held back, and end the last line."""


class PrefillBar:
    """A `prompt_progress_callback` that shows a bar until the prefill is done, or until the `with` block ends."""

    def __init__(self, model_name: str) -> None:
        self._bar = progress_bar()
        self._task = self._bar.add_task(printable(f"{model_name} is prefilling the prompt"), total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def __call__(self, processed: int, total: int) -> None:
        self._bar.update(self._task, completed=processed, total=total)
        if processed == total:
            self._bar.stop()


class PlainDisplay:
    """Prints the answer to stdout and the reasoning to stderr. With `is_raw`, all the text goes to stdout as it is.

    The model's control characters are removed, except when `generate` writes to a pipe or a file.
    """

    def __init__(self, is_chat: bool, is_raw: bool) -> None:
        self._is_raw = is_raw
        self._removes_controls = is_chat or sys.stdout.isatty()
        self._reasoning = ReasoningPrinter()

    def show(self, response: GenerationResponse) -> None:
        if self._is_raw:
            text = response.text
        else:
            self._reasoning.show(response)
            text = response.answer
        if self._removes_controls:
            text = printable(text)
        print(text, end="", flush=True)

    def close(self) -> None:
        self._reasoning.close()
        print(flush=True)


class MarkdownDisplay:
    """Renders a chat's reply as Markdown, with the reasoning dimmed and a blank line between it and the answer."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._stream = MarkdownStream(console)

    def show(self, response: GenerationResponse) -> None:
        self._write(response.reasoning, style="dim")
        self._write(response.text, style="")  # In a chat, `text` holds the answer alone.
        if response.source == TARGET:  # This ends a round. The round's other tokens have come at the same moment.
            self._stream.show_open_block()

    def close(self) -> None:
        self._stream.close()

    def _write(self, text: str, style: str) -> None:
        if text and style != self._stream.style:
            self._stream.close()
            if self._stream.has_output:
                self._console.print()
            self._stream = MarkdownStream(self._console, style)
        self._stream.write(printable(text))


def choose_display(
    tokenizer: TokenizerWrapper,
    trace_flags: TraceFlags,
    is_chat: bool,
    is_raw: bool = False,
    renders_markdown: bool = True,
) -> Display:
    """Return the display that suits the flags and stdout. With `is_raw`, reasoning is not separated from the answer."""
    console = Console(highlight=False, markup=False, emoji=False)
    has_styles = console.is_terminal and not console.is_dumb_terminal
    if trace_flags.is_tracing:
        # Without styles the text cannot show where its tokens came from, so --trace draws the trees too.
        draws_trees = trace_flags.trace_trees or not has_styles
        return TraceDisplay(console, tokenizer, draws_trees, is_raw)
    if is_chat and has_styles and renders_markdown:
        return MarkdownDisplay(console)
    return PlainDisplay(is_chat, is_raw)


def show_reply(
    responses: Iterable[GenerationResponse], display: Display, after_each: Callable[[], None] = lambda: None
) -> GenerationResponse | None:
    """Show all responses, and return the last one. `after_each` may raise an exception to stop the reply."""
    last = None
    try:
        for last in responses:
            display.show(last)
            after_each()
    finally:
        display.close()
    return last


class ReplyMonitor:
    """Follows one reply to its end, and remembers how it ended."""

    def __init__(self, max_tokens: int | None, is_chat: bool) -> None:
        """`max_tokens` is the value of --max-tokens, or None without that flag. `is_chat` selects the advice."""
        self._max_tokens = max_tokens
        self._is_chat = is_chat
        self._last: GenerationResponse | None = None

    @property
    def reached_max_tokens(self) -> bool:
        return self._last is not None and self._last.generation_tokens == self._max_tokens

    @property
    def was_cut_unasked(self) -> bool:
        return self._last is not None and self._last.finish_reason == "length" and not self.reached_max_tokens

    def follow(self, responses: Responses) -> Responses:
        with closing(responses):
            for response in responses:
                self._last = response
                yield response

    def explain_if_cut(self) -> None:
        """If the reply was cut short, say why and what to try."""
        if self._last is not None and self._last.finish_reason == "length":
            note(self._explanation(), "yellow")

    def _explanation(self) -> str:
        if self._last is not None and self._last.cut_reason == "loop":
            remedy = "Try /temp 0.8 and /retry" if self._is_chat else "Try --temp 0.7 or --repetition-penalty 1.2"
            no_limit = "/set max_tokens -1" if self._is_chat else "--max-tokens -1"
            return f"The reply was stopped because it kept repeating itself. {remedy}. {no_limit} lets it go on."
        if self.reached_max_tokens and self._is_chat:
            return f"The reply was cut at {self._max_tokens} tokens. Raise that with /set max_tokens N, and /retry."
        if self.reached_max_tokens:
            return f"The reply was cut at --max-tokens {self._max_tokens}. Raise the limit, or leave it out."
        remedy = "The next message will leave out the oldest turns" if self._is_chat else "Try a shorter prompt"
        return f"The reply was cut because the context is full. {remedy}."
