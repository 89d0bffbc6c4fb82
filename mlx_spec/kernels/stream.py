"""The one MLX stream on which all of this library's work runs.

MLX's default streams belong to one thread each, so a request that moved between threads would fail on them. Any thread
may use this stream, but only one at a time, so a lock guards it.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import mlx.core as mx

# Long work keeps the lock for as long as it has waited for it, within these limits. So slow rounds cannot starve it.
SHORTEST_TURN_SECONDS = 0.05
LONGEST_TURN_SECONDS = 0.3

_lock = threading.RLock()  # Unlike a plain lock, it knows its owner.
# A thread holds this while it waits for the lock. So one that has just released the lock cannot take it again first.
_turnstile = threading.Lock()


class _Holder(threading.local):
    """This thread's use of the lock. `turn_end` is None unless its innermost block may give way."""

    is_in_block = False
    turn_end: float | None = None


_holder = _Holder()


@cache
def _stream(device_type: mx.DeviceType) -> mx.Stream:
    return mx.new_thread_unsafe_stream(device_type)


@contextmanager
def engine_stream(gives_way: bool = False) -> Iterator[None]:
    """Take the lock, and make the shared stream MLX's default within the block.

    Other threads wait meanwhile, so generation holds it for one round at most. Never hold it across a `yield`.

    Args:
        gives_way: Whether other threads may take a turn at each `give_way` in the block. The blocks around it must
            allow that too.
    """
    is_outermost = not _holder.is_in_block
    outer_turn_end = _holder.turn_end
    try:
        if is_outermost:
            _holder.is_in_block = True
            _acquire()
            _holder.turn_end = time.monotonic() + SHORTEST_TURN_SECONDS
        if not gives_way:
            _holder.turn_end = None
        with mx.stream(_stream(mx.default_device().type)):
            yield
    finally:
        _holder.turn_end = outer_turn_end
        if is_outermost:
            _holder.is_in_block = False
            _release()


def give_way() -> None:
    """Let a waiting thread run, if the block allows that and has had its turn. Loading calls this between its steps."""
    if _holder.turn_end is not None and _turnstile.locked() and time.monotonic() >= _holder.turn_end:
        released_at = time.monotonic()
        _release()
        _acquire()
        now = time.monotonic()
        _holder.turn_end = now + min(max(now - released_at, SHORTEST_TURN_SECONDS), LONGEST_TURN_SECONDS)


def _acquire() -> None:
    with _turnstile:
        _lock.acquire()


def _release() -> None:
    with suppress(RuntimeError):  # Ctrl-C has ended the wait for the lock.
        _lock.release()
