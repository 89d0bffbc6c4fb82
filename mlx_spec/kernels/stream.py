"""The one MLX stream on which all of this library's work runs.

MLX's default streams belong to one thread each, so a request that moved between threads would fail on them. Any thread
may use this stream, but only one at a time, so a lock guards it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import mlx.core as mx

_lock = threading.RLock()


@cache
def _stream(device_type: mx.DeviceType) -> mx.Stream:
    return mx.new_thread_unsafe_stream(device_type)


@contextmanager
def engine_stream() -> Iterator[None]:
    """Take the lock, and make the shared stream MLX's default within the block.

    Other threads wait meanwhile, so generation holds it for one round at most. Never hold it across a `yield`.
    """
    with _lock, mx.stream(_stream(mx.default_device().type)):
        yield
