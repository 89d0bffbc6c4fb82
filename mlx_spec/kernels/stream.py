"""The one stream on which all our MLX work runs.

MLX's default streams belong to their thread, so a reply that moved between threads would fail on them.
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
    """Take the stream. Hold it for a round at most, and never across a `yield`."""
    with _lock, mx.stream(_stream(mx.default_device().type)):
        yield
