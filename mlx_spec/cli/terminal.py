"""Output and Ctrl-C. Text goes to stdout, and everything else to stderr."""

import os
import re
import signal
import threading
from typing import TYPE_CHECKING

from mlx_spec.progress import stderr_console

if TYPE_CHECKING:
    from mlx_spec.model import Model

INTERRUPTED = 130
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the characters that a terminal would obey."""
    return _CONTROLS.sub("", text).encode(errors="replace").decode()


def note(text: str, style: str = "dim") -> None:
    stderr_console.print(printable(text), style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def describe(model: "Model") -> str:
    from mlx_spec.drafters.dflash_drafter import DFlashDrafter

    lookup = model.lookup
    kind = "DFlash" if isinstance(model.trained_drafter, DFlashDrafter) else f"drafted by {model.drafter}"
    parts = [name for name, used in ((kind, model.drafter), ("Weaver", model.weaver), ("lookup", lookup)) if used]
    return f"{model.name} on {model.backend}, {' + '.join(parts) or 'no drafter'}"


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process at once, even inside a long evaluation or a download.

    Python would wait for those to return. Whatever we write is written atomically, so nothing is lost.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while os.read(reader, 1) != bytes([signal.SIGINT]):
            pass
        if os.isatty(2):
            os.write(2, b"\x1b[?25h\n")  # a progress bar hides the cursor
        os._exit(INTERRUPTED)

    signal.signal(signal.SIGINT, lambda *_: None)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=watch, daemon=True).start()


def raise_on_interrupt() -> None:
    """Back to KeyboardInterrupt."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
