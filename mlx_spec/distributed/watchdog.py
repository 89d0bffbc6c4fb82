"""Ends a rank whose neighbour has gone. MLX's ring mostly raises an error then, but it can be left waiting."""

import errno
import logging
import os
import socket
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger(__name__)

PAUSE = 2  # seconds between looks, and of grace for a run that is ending anyway


def open_sockets() -> set[int]:
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own has closed
            found |= {number} if stat.S_ISSOCK(os.fstat(number).st_mode) else set()
    return found


def _has_closed(number: int) -> bool:
    """It only peeks, so the ring loses no byte."""
    try:
        with socket.socket(fileno=os.dup(number)) as link:
            return link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
    except OSError as error:
        return isinstance(error, ConnectionError) or error.errno == errno.EBADF


@contextmanager
def watching(sockets: Iterable[int]) -> Iterator[None]:
    """The process exits, since nothing can interrupt an evaluation."""
    done, numbers = threading.Event(), list(sockets)

    def watch() -> None:
        while not done.wait(PAUSE):
            if any(map(_has_closed, numbers)) and not done.wait(PAUSE):
                logger.error("Error: Another rank has stopped. Launch the model again.")
                os._exit(2)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
