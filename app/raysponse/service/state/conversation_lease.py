"""One turn at a time in a conversation, across all ingress replicas."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from raysponse.core.errors import ApiError
from raysponse.core.limits import MAX_WAITING_TURNS
from raysponse.core.tasks import detach
from raysponse.store import leases
from raysponse.store.database import Database

LEASE_S = 12.0
GRACE_S = 3.0  # After an outage every lease has lapsed, so its holder gets this long to renew it.
MAX_WAIT_S = 240.0
CHECK_PERIOD_S = 0.2


class ConversationLeases:
    """An ingress's turns queue here, so only the first in each conversation's line asks the store, and only reads."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lines: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._waiting: Counter[str] = Counter()

    @asynccontextmanager
    async def hold(self, tenant: str, id: str, holder: str, *, is_held: bool = False) -> AsyncIterator[None]:
        """A run that was taken over holds its lease already, and only needs it renewed."""
        lease = ConversationLease(self._database, tenant, id, holder)
        try:
            if is_held:
                lease.resume()
            else:
                await self._acquire(lease, tenant, id)
            yield
        finally:
            lease.release()

    async def _acquire(self, lease: "ConversationLease", tenant: str, id: str) -> None:
        line = self._lines.setdefault((tenant, id), asyncio.Lock())
        if self._waiting[tenant] >= MAX_WAITING_TURNS:
            message = f"{MAX_WAITING_TURNS} of your turns already wait for their conversations."
            raise ApiError(message, "conversation", "rate_limit_exceeded", 429)
        self._waiting[tenant] += 1
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                await line.acquire()
                await lease.acquire(line)
        except TimeoutError:
            message = "Another turn of this conversation is running."
            raise ApiError(message, "conversation", "conversation_locked", 409) from None
        finally:
            self._waiting -= Counter([tenant])


class ConversationLease:
    """One turn's lease. A task of its own writes it, since a write that a leaving client began must still be undone."""

    def __init__(self, database: Database, tenant: str, id: str, holder: str) -> None:
        self._database = database
        self._tenant = tenant
        self._id = id
        self._holder = holder
        self._released = asyncio.Event()

    async def acquire(self, line: asyncio.Lock) -> None:
        """It takes over `line`, and releases that together with the lease."""
        taking = detach(self._take())

        async def keep_if_taken() -> None:
            try:
                with suppress(ApiError):
                    if await taking:
                        await self._keep()
            finally:
                line.release()

        detach(keep_if_taken())
        await asyncio.shield(taking)

    def resume(self) -> None:
        detach(self._keep())

    def release(self) -> None:
        self._released.set()

    async def _take(self) -> bool:
        """False if the turn gave up first."""
        lapsed = leases.RELEASED
        while not self._released.is_set():
            expiry = await self._database.write(leases.acquire, self._tenant, self._id, self._holder, LEASE_S, lapsed)
            if expiry is None:
                return True
            if expiry < time.time():
                lapsed = expiry
                await self._is_released_within(GRACE_S)
            while expiry >= time.time() and not await self._is_released_within(CHECK_PERIOD_S):
                expiry = await self._database.read(leases.expiry, self._tenant, self._id)
        return False

    async def _keep(self) -> None:
        while not await self._is_released_within(LEASE_S / 3):
            with suppress(ApiError):  # The turn learns of it when it saves.
                await self._database.write(leases.renew, self._id, self._holder, LEASE_S)
        with suppress(ApiError):  # It then lapses.
            await self._database.write(leases.release, self._id, self._holder)

    async def _is_released_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._released.wait(), seconds)
        return self._released.is_set()
