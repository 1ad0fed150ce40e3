"""One turn at a time in a conversation, across all ingress replicas."""

import asyncio
import time
from contextlib import suppress

from raysponse.core.errors import ApiError
from raysponse.core.ids import new_id
from raysponse.core.tasks import detach
from raysponse.store import conversations
from raysponse.store.database import Database

LEASE_S = 15.0  # A dead ingress blocks its conversation for this long.
PATIENCE_S, POLL_S = 240.0, 0.1


class ConversationLease:
    def __init__(self, database: Database, tenant: str, id: str) -> None:
        self._database, self.tenant, self.id, self.holder = database, tenant, id, new_id("turn")
        self._released = asyncio.Event()

    async def take(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
        try:
            while not await asyncio.shield(detach(self._try())):
                if time.monotonic() > deadline:
                    message = "Another turn of this conversation is running."
                    raise ApiError(message, "conversation", "conversation_locked", 409)
                await asyncio.sleep(POLL_S)
        except asyncio.CancelledError:
            self.release()  # The attempt under way may yet succeed.
            raise

    def release(self) -> None:
        self._released.set()

    async def _try(self) -> bool:
        if is_ours := await self._database.write(conversations.hold, self.tenant, self.id, self.holder, LEASE_S):
            detach(self._keep())
        return is_ours

    async def _keep(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._released.wait(), LEASE_S / 3)
            except TimeoutError:
                await self._keep_until(time.time() + LEASE_S)
            else:
                return await self._keep_until(0)

    async def _keep_until(self, until: float) -> None:
        with suppress(ApiError):  # The turn learns of it when it saves.
            await self._database.write(conversations.keep, self.tenant, self.id, self.holder, until)
