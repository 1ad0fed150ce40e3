"""Makes batches, and has this ingress own those that have no owner."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

from raysponse.core.errors import ApiError
from raysponse.core.limits import MIB
from raysponse.core.logs import log_failure
from raysponse.core.paging import Page, PageQuery
from raysponse.core.tasks import FairPool, detach
from raysponse.core.wire import JsonDict
from raysponse.service.batches.answers import Answerer
from raysponse.service.batches.endpoints import Endpoints
from raysponse.service.batches.owner import ALIVE_S, BatchOwner
from raysponse.service.retrieval.files import Files
from raysponse.service.tenants.sync import SyncLoop
from raysponse.store import batches
from raysponse.store.batches import Batch
from raysponse.store.database import Database
from raysponse.store.retrieval.paging import sortable_id

WINDOW_S = 86_400
MAX_FILE_BYTES = 200 * MIB
OWNED_PER_TENANT = 4  # At one ingress. The rest wait, as `validating`.
HAND_BACK_S = 1.0


class Batches:
    def __init__(self, database: Database, files: Files, pool: FairPool) -> None:
        self._database = database
        self._files = files
        self._pool = pool
        self._answerer: Answerer | None = None
        self._owned: dict[asyncio.Task[None], BatchOwner] = {}
        self._sync = SyncLoop(self._take_unowned)

    def answer_through(self, endpoints: Endpoints) -> None:
        self._answerer = self._answerer or Answerer(self._database, endpoints)

    def start(self) -> None:
        self._sync.start()

    async def hand_back(self) -> None:
        """Stops all work, and leaves this ingress's batches to the next."""
        self._sync.stop()
        owned = dict(self._owned)
        for task in owned:
            task.cancel()
        await asyncio.gather(*owned, return_exceptions=True)
        with suppress(TimeoutError):  # They lapse by themselves, a little later.
            async with asyncio.timeout(HAND_BACK_S):
                await asyncio.gather(*(owner.hand_back() for owner in owned.values()), return_exceptions=True)

    async def create(
        self, tenant: str, endpoint: str, input_file_id: str, metadata: JsonDict | None, output_lifetime_s: int | None
    ) -> JsonDict:
        file = await self._files.get(tenant, input_file_id)
        if file.purpose != "batch":
            message = f"input_file_id: The file's purpose is {file.purpose}. Upload it with the purpose batch."
            raise ApiError(message, "input_file_id", "invalid_value")
        if file.bytes > MAX_FILE_BYTES:
            message = f"input_file_id: The file is larger than {MAX_FILE_BYTES // MIB} MiB. Split it."
            raise ApiError(message, "input_file_id", "limit_exceeded")
        now = int(time.time())
        batch = Batch(
            id=sortable_id("batch_"),
            tenant=tenant,
            app_name=self._database.app.name,
            endpoint=endpoint,
            input_file_id=file.id,
            metadata=metadata,
            output_lifetime_s=output_lifetime_s,
            created_at=now,
            expires_at=now + WINDOW_S,
        )
        await self._database.write(batches.create, batch)
        self._sync.hurry()
        return batch.wire()

    async def get(self, tenant: str, id: str) -> JsonDict:
        return (await self._database.read(batches.get, tenant, id)).wire()

    async def page(self, tenant: str, wanted: PageQuery) -> Page:
        return await self._database.read(batches.page, tenant, wanted)

    async def cancel(self, tenant: str, id: str) -> JsonDict:
        return (await self._database.write(batches.request_cancel, tenant, id)).wire()

    async def _take_unowned(self) -> None:
        if not self._answerer:
            return
        unowned = await self._database.read(batches.unowned, self._database.app.name)
        own_ids = {owner.batch.id for owner in self._owned.values()}  # After an outage these look lapsed too.
        held = Counter(owner.batch.tenant for owner in self._owned.values())
        for id, tenant, is_ending in unowned:
            if id in own_ids or (held[tenant] >= OWNED_PER_TENANT and not is_ending):
                continue
            batch = await self._database.write(batches.take, id, ALIVE_S)
            if batch:
                held[tenant] += 1
                owner = BatchOwner(batch, self._database, self._files, self._pool, self._answerer)
                task = detach(self._own(owner))
                self._owned[task] = owner
                task.add_done_callback(self._owned.pop)

    async def _own(self, owner: BatchOwner) -> None:
        """After a failure the batch lapses, and is taken again."""
        try:
            await owner.run()
        except ApiError:
            pass  # It has another owner, or the store has logged its failure.
        except Exception as error:
            log_failure("A batch failed", error)
        self._sync.hurry()
