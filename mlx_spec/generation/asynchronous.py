"""A reply as an async stream. Its rounds run on a thread of their own, so the event loop never waits for them."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


async def in_thread(make: Callable[[], Generator[Item, None, None]]) -> AsyncGenerator[Item, None]:
    """Nothing is made ahead, so the state after an early close is that after the same close of `make()`."""
    executor = ThreadPoolExecutor(1)
    made = executor.submit(make)

    def close() -> None:
        if not made.cancelled() and made.exception() is None:
            made.result().close()

    try:
        items = await asyncio.wrap_future(made)
        while (item := await asyncio.wrap_future(executor.submit(next, items, None))) is not None:
            yield item
    finally:
        closed = executor.submit(close)
        executor.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))
