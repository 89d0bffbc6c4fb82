"""Reads the user's messages for the chat: with a line editor in a terminal, and line by line from a pipe."""

import sys
import termios
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor

from mlx_spec.cli.repl.completion import CommandCompleter
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import OWNER_ONLY, atomically, cache_folder
from mlx_spec.loading.user_config import keeps_history
from mlx_spec.user_input import stdin_lines

LOCAL_MODES = 3  # the index in what `termios.tcgetattr` returns
MAX_HISTORY_BYTES = 10**6  # Beyond this, the older half of the typed messages is dropped.
ENTRY_START = b"\n# "  # in prompt_toolkit's file
TRIPLE_QUOTES = '"""'


def line_reader(commands: Iterable[str]) -> Callable[[], str | None]:
    """Return a function that reads the next message, or returns None at the end. Tab completes the `commands`."""
    if not is_in_terminal():
        return partial(_read_from_pipe, stdin_lines())
    session: PromptSession[str] = PromptSession(
        [("bold", ">> ")],
        multiline=True,
        prompt_continuation=".. ",
        key_bindings=_key_bindings(),
        history=_history(),
        completer=CommandCompleter(commands),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
    )

    def read_from_editor() -> str | None:
        try:
            return _without_triple_quotes(session.prompt())
        except KeyboardInterrupt:  # Ctrl-C drops what was typed, and the chat goes on.
            return ""
        except EOFError:
            return None

    return read_from_editor


def ask(question: str) -> str | None:
    """Return the line that the user types in answer, or None after Ctrl-C or Ctrl-D. This needs a terminal."""
    try:
        return PromptSession[str](question).prompt().strip()
    except (KeyboardInterrupt, EOFError):
        return None


@contextmanager
def holding_keys() -> Iterator[None]:
    """Keep the terminal from echoing what is typed within the block. The editor gets those keys afterwards."""
    if not is_in_terminal():
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    silent = termios.tcgetattr(sys.stdin)
    silent[LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def is_in_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _read_from_pipe(lines: Iterator[str]) -> str | None:
    try:
        return next(lines, None)
    except KeyboardInterrupt:
        return None


def _without_triple_quotes(text: str) -> str:
    """Return a message without the quotes in which Ollama's users put several lines."""
    inner = text.strip().removeprefix(TRIPLE_QUOTES).removesuffix(TRIPLE_QUOTES)
    is_quoted = text.strip() == TRIPLE_QUOTES + inner + TRIPLE_QUOTES and TRIPLE_QUOTES not in inner
    return inner if is_quoted else text


class _OptionalFileHistory(FileHistory):
    """A history that a full disk does not turn into an error."""

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeEncodeError):
            super().store_string(string)


def _history() -> History:
    """Return the history of earlier messages. It lasts only for this chat if its file cannot be written."""
    if not keeps_history():
        return InMemoryHistory()
    path = cache_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(OWNER_ONLY)
        if path.stat().st_size > MAX_HISTORY_BYTES:
            newest = path.read_bytes()[-MAX_HISTORY_BYTES // 2 :]
            with atomically(path, is_private=True) as partial_path:
                partial_path.write_bytes(b"".join(newest.partition(ENTRY_START)[1:]))
    except (OSError, MlxSpecError):
        return InMemoryHistory()
    return _OptionalFileHistory(path)


def _key_bindings() -> KeyBindings:
    """Return bindings under which Enter sends the message, and Alt-Enter or a backslash and Enter starts a new line."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif buffer.text.startswith(TRIPLE_QUOTES) and buffer.text.count(TRIPLE_QUOTES) == 1:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")  # This is how a terminal sends Alt-Enter.
    def start_new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings
