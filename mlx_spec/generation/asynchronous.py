"""Runs blocking work on other threads, so that the event loop never waits for a tokenizer or for a round."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

# MLX keeps a stream and a thread for ever for each thread that has used it. So these threads are few, and never end.
_threads = ThreadPoolExecutor(16, thread_name_prefix="mlx-spec")


async def off_the_loop(function: Callable[..., Item], *arguments: object) -> Item:
    """Return `function(*arguments)`, which is called on another thread."""
    return await asyncio.wrap_future(_threads.submit(function, *arguments))


async def in_thread(make_generator: Callable[[], Generator[Item, None, None]]) -> AsyncGenerator[Item, None]:
    """Yield the items of `make_generator()`, none of which may be None.

    No item is made before it is asked for. So closing early leaves the same state as closing the generator would.
    """
    lock = threading.Lock()  # After a cancellation, the last step may still be running.

    def items() -> Generator[Item, None, None]:
        yield from make_generator()

    generator = items()

    def step() -> Item | None:
        with lock:
            return next(generator, None)

    def close() -> None:
        with lock:
            generator.close()

    try:
        while (item := await off_the_loop(step)) is not None:
            yield item
    finally:
        await asyncio.shield(asyncio.wrap_future(_threads.submit(close)))
