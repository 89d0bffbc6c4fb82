"""Handles text for the terminal, and Ctrl-C. A command's result goes to stdout, and everything else to stderr."""

import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from textwrap import TextWrapper

from mlx_spec.progress import spinner, stderr_console

INTERRUPTED_EXIT_STATUS = 130  # what a shell reports for a process that SIGINT has ended
STDERR_DESCRIPTOR = 2
SHOW_CURSOR = b"\x1b[?25h"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
QUOTED_COMMAND = re.compile(r"`[^`\n]*`")

_notes_on_interrupt: list[str] = []


def printable(text: str) -> str:
    """Return `text` without the control characters that a terminal would obey. A lone surrogate becomes "?"."""
    return CONTROL_CHARACTERS.sub("", text).encode(errors="replace").decode()


def note(text: str, style: str = "dim", wraps: bool = True) -> None:
    """Print a line to stderr, above any progress bar. `style` is one of Rich's, and `text` is never read as markup.

    In a terminal, long lines are broken between words, but never within backticks. Switch `wraps` off for a line
    that has a command to copy without those.
    """
    text = printable(text)
    if wraps and stderr_console.is_terminal:
        wrapper = TextWrapper(stderr_console.width, break_long_words=False, break_on_hyphens=False)
        text = QUOTED_COMMAND.sub(lambda command: command[0].replace(" ", "\0"), text)
        text = "\n".join(map(wrapper.fill, text.split("\n"))).replace("\0", " ")
    stderr_console.print(text, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def import_spinner(name: str | None) -> AbstractContextManager[None]:
    """Return a spinner for a command's imports of the library, which take seconds. `name` is the value of --model.

    The default model has no name yet, because choosing it takes those very imports.
    """
    return spinner(printable(f"Loading {name or 'the default model'}"))


@contextmanager
def note_on_interrupt(text: str) -> Iterator[None]:
    """Have `exit_on_interrupt` print `text` if Ctrl-C ends the process within the block."""
    _notes_on_interrupt.append(text)
    try:
        yield
    finally:
        _notes_on_interrupt.remove(text)


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process at once, even inside a long evaluation or a download.

    A Python signal handler would run only after such a call returns. The signal's number is written to the wakeup
    pipe immediately, however, so a thread waits for it there. All our files are written atomically, so nothing is lost.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def exit_at_sigint() -> None:
        while os.read(reader, 1) != bytes([signal.SIGINT]):
            pass
        if os.isatty(STDERR_DESCRIPTOR):
            os.write(STDERR_DESCRIPTOR, SHOW_CURSOR + b"\n")  # A progress bar may have hidden the cursor.
        for text in _notes_on_interrupt:
            os.write(STDERR_DESCRIPTOR, f"{text}\n".encode())
        os._exit(INTERRUPTED_EXIT_STATUS)

    signal.signal(signal.SIGINT, lambda *_: None)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=exit_at_sigint, daemon=True).start()


def raise_on_interrupt() -> None:
    """Make Ctrl-C raise `KeyboardInterrupt` again, as it does by default."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
