"""Turns a generator into an async one. It runs on a thread of its own, so the event loop never waits for a round."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


async def in_thread(make_generator: Callable[[], Generator[Item, None, None]]) -> AsyncGenerator[Item, None]:
    """Yield the items of `make_generator()`, none of which may be None.

    No item is made before it is asked for. So closing early leaves the same state as closing the generator would.
    """
    executor = ThreadPoolExecutor(1)
    made = executor.submit(make_generator)

    def close() -> None:
        if not made.cancelled() and made.exception() is None:
            made.result().close()

    try:
        generator = await asyncio.wrap_future(made)
        while True:
            item = await asyncio.wrap_future(executor.submit(next, generator, None))
            if item is None:
                break
            yield item
    finally:
        closed = executor.submit(close)
        executor.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))
