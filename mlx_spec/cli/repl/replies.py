"""Gets and shows the replies of a chat, and stops one at Ctrl-C.

One chunk of a prefill can take many seconds, and nothing can interrupt it. So the prefill runs on another thread. After
Ctrl-C the user gets the prompt back at once, while that thread finishes its chunk.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from itertools import chain

from mlx_spec.cli.attachments import MessageContent, join_message, split_message
from mlx_spec.cli.output.display import PrefillBar, ReplyMonitor, choose_display, show_reply
from mlx_spec.cli.output.terminal import note
from mlx_spec.cli.repl.state import ChatState
from mlx_spec.errors import ArgumentError
from mlx_spec.formats.reply_format import Message
from mlx_spec.generation.open_streams import Responses
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.kernels.backend import IDLE_SECONDS
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.options import ChatOptions

POLL_SECONDS = 0.05


class _ReplyStopped(Exception):
    """Ends a reply after Ctrl-C. It is raised between two steps of the reply, where the caches are consistent."""


class _Interruption:
    """Ctrl-C during one reply. Within a `with` block, it only asks the reply to stop after its current step."""

    def __init__(self, show_progress: Callable[[int, int], None]) -> None:
        self._show_progress = show_progress
        self._lock = threading.Lock()
        self._is_asked = False
        self._is_prefilled = False

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def report_prefill(self, processed: int, total: int) -> None:
        """Serve as the `prompt_progress_callback`. The turn joins the conversation only after the last call."""
        with self._lock:
            self.stop_if_asked()
            self._show_progress(processed, total)
            self._is_prefilled = processed == total

    def has_stopped_prefill(self) -> bool:
        """Return whether the prefill is sure to end without changing the conversation."""
        with self._lock:
            return self._is_asked and not self._is_prefilled

    def stop_if_asked(self) -> None:
        if self._is_asked:
            raise _ReplyStopped

    def _on_interrupt(self, *_: object) -> None:
        self._is_asked = True


class Replies:
    """Answers the messages of one chat.

    Attributes:
        was_any_cut: Whether a reply has been cut although the user had not asked for that.
    """

    def __init__(self, state: ChatState) -> None:
        self.was_any_cut = False
        self._state = state
        self._prefill_thread = ThreadPoolExecutor(1)

    def send(self, text: str) -> None:
        """Answer a message. If the last one has no reply, the two are joined: many templates refuse two in a row."""
        state = self._state
        history = list(state.chat.messages)
        unanswered = split_message(history.pop()["content"]) if history and history[-1]["role"] == "user" else []
        content = join_message([*unanswered, *state.attachments, text])
        has_reply = self._answer(history, content)
        state.attachments = []
        if not has_reply:
            state.chat.messages = [*history, {"role": "user", "content": content}]
            note("Stopped. The message is kept: /retry answers it, /undo removes it, and any new text adds to it.")

    def retry(self) -> None:
        """Answer the last message again. The old reply stays unless a new one begins."""
        history = list(self._state.chat.messages)
        if history and history[-1]["role"] == "assistant":
            history.pop()
        if not history or history[-1]["role"] == "system":
            raise ArgumentError("There is no reply to retry. Write a message first.")
        if not self._answer(history, content=None):
            note("Stopped.")

    def wait(self) -> None:
        """Wait until a prefill that was stopped has finished its last chunk."""
        self._prefill_thread.submit(lambda: None).result()

    @contextmanager
    def tuning_meanwhile(self) -> Iterator[None]:
        """Tune the kernels while the block waits for the user. A step that has begun ends before the next prefill."""
        backend = self._state.model.target.backend
        has_ended = threading.Event()

        def tune() -> None:
            has_tuned = backend.compiles_kernels
            while has_tuned and not has_ended.wait(IDLE_SECONDS):
                with engine_stream():
                    has_tuned = backend.tune_once()

        self._prefill_thread.submit(tune)
        try:
            yield
        finally:
            has_ended.set()

    def close(self) -> None:
        self._prefill_thread.shutdown()

    def _answer(self, history: list[Message], content: MessageContent | None) -> bool:
        """Show the reply to `content` after `history`, and return whether it has begun. If not, nothing is changed."""
        state = self._state
        before = state.chat.messages
        monitor = ReplyMonitor(state.settings.max_tokens, is_chat=True)
        first = None
        state.chat.messages = list(history)
        try:
            with PrefillBar(state.model.name) as bar:
                interruption = _Interruption(bar)
                options: ChatOptions = {**state.turn_options(), "prompt_progress_callback": interruption.report_prefill}
                responses = monitor.follow(state.chat.stream(content, **options))
                with interruption:
                    first = self._prefill(responses, interruption)
        except (_ReplyStopped, KeyboardInterrupt):
            return False
        finally:
            if first is None:
                state.chat.messages = before
        try:
            with interruption, closing(responses):
                self._show(first, responses, interruption)
        except _ReplyStopped:
            note("Stopped.")
        else:
            monitor.explain_if_cut()
            self.was_any_cut |= monitor.was_cut_unasked
        return True

    def _prefill(self, responses: Responses, interruption: _Interruption) -> GenerationResponse:
        """Return the reply's first response."""
        first = self._prefill_thread.submit(next, responses)
        while wait([first], POLL_SECONDS).not_done:
            if interruption.has_stopped_prefill():
                raise _ReplyStopped
        return first.result()

    def _show(self, first: GenerationResponse, rest: Responses, interruption: _Interruption) -> None:
        settings = self._state.settings
        display = choose_display(
            self._state.tokenizer, settings.trace_flags, is_chat=True, renders_markdown=settings.renders_markdown
        )
        last = show_reply(chain([first], rest), display, after_each=interruption.stop_if_asked)
        if last is not None:
            note(_statistics(last, self._state.model.context_length))


def _statistics(last: GenerationResponse, context_length: int | None) -> str:
    """Return the line after a reply, with its speed and how full the context is."""
    speed = f"{last.generation_tps:.1f} tok/s, {last.stats.tokens_per_pass:.2f} tokens per pass"
    if context_length is None:
        return speed
    used = last.prompt_tokens + last.generation_tokens
    return f"{speed}, context {used / context_length:.0%} full ({used:,} of {context_length:,} tokens)"
