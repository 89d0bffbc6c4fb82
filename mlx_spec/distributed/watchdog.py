"""Ends a rank whose neighbor has died, because MLX's ring backend can hang then.

Each of the ring's two sockets has a worker thread. After ten errors, that thread fails its pending tasks and returns,
and nothing ever fails a task that is queued later (`mlx/distributed/ring/ring.cpp`, in MLX 0.32). So with a dead peer
the first two sums raise an error, and the third waits for ever. One evaluation of a pass can hold more than two.
"""

import errno
import logging
import os
import socket
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger(__name__)

POLL_SECONDS = 2
GRACE_SECONDS = 2  # a socket also closes at the normal end of a run, which gets this long to finish
ERROR_EXIT_STATUS = 2  # the status with which the CLI exits on any `MlxSpecError`


def open_sockets() -> set[int]:
    """Return the file descriptors of this process's sockets. Those that joining a ring adds are the ring's."""
    descriptors = set()
    for name in os.listdir("/dev/fd"):
        descriptor = int(name)
        with suppress(OSError):  # the descriptor that `listdir` itself used is closed by now
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                descriptors.add(descriptor)
    return descriptors


def _has_closed(descriptor: int) -> bool:
    """Return whether either end has closed a socket. This only peeks, so the ring loses no data."""
    try:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
    except OSError as error:
        return isinstance(error, ConnectionError) or error.errno == errno.EBADF


@contextmanager
def watching(sockets: Iterable[int]) -> Iterator[None]:
    """Exit the process if one of the file descriptors `sockets` closes during the block.

    Raising an error would not do, since nothing can interrupt a thread that waits in an MLX evaluation.
    """
    block_ended = threading.Event()
    descriptors = list(sockets)

    def watch() -> None:
        while not block_ended.wait(POLL_SECONDS):
            has_lost_a_rank = any(_has_closed(descriptor) for descriptor in descriptors)
            if has_lost_a_rank and not block_ended.wait(GRACE_SECONDS):
                logger.error("Error: Another rank has stopped. Launch the model again.")
                os._exit(ERROR_EXIT_STATUS)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        block_ended.set()
