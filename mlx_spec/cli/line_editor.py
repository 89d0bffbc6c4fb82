"""Reads the user's messages for the chat: with a line editor in a terminal, and line by line from a pipe."""

import sys
from collections.abc import Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from mlx_spec.cli.terminal import decode_input
from mlx_spec.files import cache_folder

OWNER_ONLY = 0o600  # the permissions of the history file


def line_reader(commands: Iterable[str]) -> Callable[[], str | None]:
    """Return a function that reads the next message, or returns None at the end. Tab completes the `commands`."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return _read_from_pipe
    session: PromptSession[str] = PromptSession(
        [("bold", ">> ")],
        multiline=True,
        prompt_continuation=".. ",
        key_bindings=_key_bindings(),
        history=_history(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )

    def read_from_editor() -> str | None:
        try:
            return session.prompt()
        except KeyboardInterrupt:  # Ctrl-C drops what was typed, and the chat goes on.
            return ""
        except EOFError:
            return None

    return read_from_editor


def _read_from_pipe() -> str | None:
    try:
        line = decode_input(sys.stdin.buffer.readline())
    except KeyboardInterrupt:
        return None
    return line if line else None


def _history() -> History:
    """Return the history of earlier messages. It lasts only for this chat if its file cannot be written."""
    path = cache_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(OWNER_ONLY)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _key_bindings() -> KeyBindings:
    """Return bindings under which Enter sends the message, and Alt-Enter or a backslash and Enter starts a new line."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")  # This is how a terminal sends Alt-Enter.
    def start_new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings
