"""The user's side of the chat: an editor in a terminal, and plain lines from a pipe."""

import sys
from collections.abc import Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from mlx_spec.files import cache_folder


def line_reader(commands: Iterable[str]) -> Callable[[], str | None]:
    """A function that gives each message, and None at the end."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return _read_piped
    session: PromptSession[str] = PromptSession(
        [("bold", ">> ")],
        multiline=True,
        prompt_continuation=".. ",
        key_bindings=_keys(),
        history=_history(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )

    def read() -> str | None:
        try:
            return session.prompt()
        except KeyboardInterrupt:  # it drops what was typed
            return ""
        except EOFError:
            return None

    return read


def _read_piped() -> str | None:
    try:
        return sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape") or None
    except KeyboardInterrupt:
        return None


def _history() -> History:
    path = cache_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return keys
