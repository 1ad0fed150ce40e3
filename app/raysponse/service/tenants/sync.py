"""Keeps something in memory in step with the store, so that requests need not go there."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from raysponse.core.errors import ApiError
from raysponse.core.logs import log_failure
from raysponse.core.tasks import detach

PERIOD_S = 1.0
LEAST_PAUSE_S = 0.02  # However often clients ask for a pass.
PATIENCE_S = 2.0


class SyncLoop:
    """Repeats a pass every second, and sooner when asked. Callers that come together share one pass."""

    def __init__(self, work: Callable[[], Awaitable[None]]) -> None:
        self._work = work
        self._asked = asyncio.Event()
        self._next: asyncio.Future[bool] | None = None
        self._began: float | None = None  # Of the pass that is under way.
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._task or detach(self._repeat())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def hurry(self) -> None:
        self._asked.set()

    async def catch_up(self) -> bool:
        """Waits for a whole pass, and says whether it worked. Nobody waits for a store that is known to be away."""
        if self._began and time.monotonic() - self._began > PATIENCE_S:
            return False
        coming = self._next = self._next or asyncio.get_running_loop().create_future()
        self.hurry()
        await asyncio.wait([coming], timeout=PATIENCE_S)
        return coming.done() and coming.result()

    async def _repeat(self) -> None:
        while True:
            self._asked.clear()
            awaited, self._next = self._next, None
            has_worked = await self._run()
            if awaited:
                awaited.set_result(has_worked)
            await asyncio.sleep(LEAST_PAUSE_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(PERIOD_S):
                    await self._asked.wait()

    async def _run(self) -> bool:
        self._began = time.monotonic()
        try:
            await self._work()
        except ApiError:  # The store has logged it.
            return False
        except Exception as error:
            log_failure("A periodic pass over the store failed", error)
            return False
        finally:
            self._began = None
        return True
