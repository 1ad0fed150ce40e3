import asyncio
import contextvars
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
_RUNNING: set[asyncio.Task[Any]] = set()  # The event loop holds tasks only weakly.


def detach(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task in a context of its own. Ray cancels all others together with the request that made them."""
    task = asyncio.create_task(work, context=contextvars.Context())
    _RUNNING.add(task)
    task.add_done_callback(_RUNNING.discard)
    return task


async def keep_alive(
    source: AsyncGenerator[T, None], sign: Callable[[], T], silence_s: float
) -> AsyncGenerator[T, None]:
    async with aclosing(source):
        while True:
            coming = asyncio.ensure_future(anext(source, None))
            try:
                while not (await asyncio.wait([coming], timeout=silence_s))[0]:
                    yield sign()
            finally:
                if not coming.done():
                    coming.cancel()
                    with anyio.CancelScope(shield=True):  # A generator can't be closed while it runs.
                        await asyncio.wait([coming])
            if (value := coming.result()) is None:
                return
            yield value
