"""Tasks, threads and heartbeats on the event loop."""

import asyncio
import contextvars
import math
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio

T = TypeVar("T")

_RUNNING: set[asyncio.Task[Any]] = set()  # The event loop holds tasks only weakly.


def detach(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task in a context of its own. Ray cancels all others together with the request that made them."""
    task = asyncio.create_task(work, context=contextvars.Context())
    _RUNNING.add(task)
    task.add_done_callback(_RUNNING.discard)
    return task


class FairPool:
    """A thread pool of which one tenant can use only a share, so that its slow work delays nobody else."""

    def __init__(self, name: str, threads: int, share: int) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._share = share
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[..., T], *arguments: Any) -> T:
        slots = self._slots.setdefault(tenant, asyncio.Semaphore(self._share))
        await slots.acquire()
        running = asyncio.wrap_future(self._executor.submit(work, *arguments))

        def release(done: asyncio.Future[T]) -> None:
            slots.release()
            done.exception()  # If the caller has left, asyncio would log it, and it may quote a request.

        running.add_done_callback(release)  # A thread can't be stopped, so its slot stays taken if the caller leaves.
        return await asyncio.shield(running)


async def keep_alive(
    source: AsyncGenerator[T, None], heartbeat: Callable[[], T], silence_s: float, first_silence_s: float | None = None
) -> AsyncGenerator[T, None]:
    """Yields what `source` yields, and a heartbeat whenever it has been silent for too long."""
    timeout = silence_s if first_silence_s is None else first_silence_s
    async with aclosing(source):
        while True:
            coming = asyncio.ensure_future(anext(source, None))
            try:
                await asyncio.wait([coming], timeout=None if timeout == math.inf else timeout)
                timeout = silence_s
                while not coming.done():
                    yield heartbeat()
                    await asyncio.wait([coming], timeout=timeout)
            finally:
                if not coming.done():
                    coming.cancel()
                    with anyio.CancelScope(shield=True):  # A generator can't be closed while it runs.
                        await asyncio.wait([coming])
            value = coming.result()
            if value is None:
                return
            yield value
