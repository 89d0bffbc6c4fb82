"""Keeps the parsing of a vocabulary from stopping a server's other threads for long.

A tokenizer is read by a few calls into C and Rust, none of which lets go of Python's global lock. Together they take
over a second, and a round that has to take that lock many times would wait for them all.
"""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

LONG_CALL_SECONDS = 0.1
PAUSE_SECONDS = 0.2  # That is enough for a round, and for sending its tokens.


@contextmanager
def sharing_the_interpreter() -> Iterator[None]:
    """Collect no garbage in the block, which would double its time. On a side thread, pause after each long call."""
    last_event_at = time.monotonic()

    def pause_after_long_call(*_: object) -> None:
        nonlocal last_event_at
        if time.monotonic() - last_event_at > LONG_CALL_SECONDS:
            time.sleep(PAUSE_SECONDS)
        last_event_at = time.monotonic()

    with ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        if threading.current_thread() is not threading.main_thread() and sys.getprofile() is None:
            undo.callback(sys.setprofile, None)
            sys.setprofile(pause_after_long_call)
        yield
