"""What can be done with vector stores and their files. Another tenant's id is a 404 in every method."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from sqlalchemy import ColumnElement
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError
from raysponse.core.logs import log_failure
from raysponse.core.paging import Page, PageQuery
from raysponse.core.tasks import detach
from raysponse.core.wire import JsonDict, refuse
from raysponse.media.documents import BadDocument, ReadText
from raysponse.service.models.embedder import Encoders
from raysponse.service.retrieval.files import Files
from raysponse.service.retrieval.indexer import CPU_S, Indexer
from raysponse.service.retrieval.reader import DocumentReader
from raysponse.service.retrieval.search import Searcher, check_served
from raysponse.store.database import Database
from raysponse.store.retrieval import chunks, entries, vector_stores
from raysponse.store.retrieval.entries import NewEntry
from raysponse.store.retrieval.paging import sortable_id

__all__ = ["NewEntry", "VectorStores"]

TIDY_PERIOD_S = 15


class VectorStores:
    def __init__(self, database: Database, files: Files, encoders: Encoders) -> None:
        self.searcher = Searcher(database, encoders)
        self._database = database
        self._files = files
        self._encoders = encoders
        self._indexer = Indexer(database, files, encoders)
        self._reader = DocumentReader(CPU_S)

    async def run(self) -> None:
        """Indexes files, and erases what has expired, until it is cancelled."""
        await asyncio.gather(self._indexer.run(), self._keep_tidy())

    async def create(self, tenant: str, embedder: str | None, fields: JsonDict, new: Sequence[NewEntry]) -> JsonDict:
        served = self._encoders.names("embed")
        if not served:
            message = "A vector store needs an embedding model, and this server has none. Add one to its models."
            raise ApiError(message, code="model_not_found")
        if embedder and embedder not in served:
            refuse("embedding_model", f"It should be one of {', '.join(served)}.", "model_not_found")
        id = sortable_id("vs_")

        async def create(db: AsyncConnection) -> JsonDict:
            await vector_stores.create(db, tenant, id, embedder or served[0], fields)
            await entries.attach(db, tenant, id, new)
            return await vector_stores.get(db, tenant, id)

        store = await self._database.write(create)
        self._indexer.wake()
        return store

    async def get(self, tenant: str, id: str) -> JsonDict:
        return await self._database.read(vector_stores.get, tenant, id)

    async def page(self, tenant: str, wanted: PageQuery, before: str | None) -> Page:
        return await self._database.read(vector_stores.page, tenant, wanted, before)

    async def change(self, tenant: str, id: str, fields: JsonDict) -> JsonDict:
        return await self._database.write(vector_stores.change, tenant, id, fields)

    async def delete(self, tenant: str, id: str) -> None:
        async def remove(db: AsyncConnection) -> None:
            await vector_stores.find(db, tenant, id, lock=True)
            await entries.remove(db, entries.of_store(id))
            await vector_stores.remove(db, id)

        await self._database.write(remove)
        await self._erase(entries.of_store(id))

    async def attach(self, tenant: str, id: str, entry: NewEntry) -> JsonDict:
        async def attach(db: AsyncConnection) -> JsonDict:
            check_served(self._encoders, await vector_stores.find(db, tenant, id))
            await entries.attach(db, tenant, id, [entry])
            return await entries.get(db, tenant, id, entry.file_id)

        attached = await self._database.write(attach)
        self._indexer.wake()
        return attached

    async def file(self, tenant: str, id: str, file_id: str) -> JsonDict:
        return await self._database.read(entries.get, tenant, id, file_id)

    async def files(
        self, tenant: str, id: str, batch_id: str | None, status: str | None, wanted: PageQuery, before: str | None
    ) -> Page:
        return await self._database.read(entries.page, tenant, id, batch_id, status, wanted, before)

    async def set_attributes(self, tenant: str, id: str, file_id: str, attributes: JsonDict) -> JsonDict:
        return await self._database.write(entries.set_attributes, tenant, id, file_id, attributes)

    async def text(self, tenant: str, id: str, file_id: str) -> tuple[str, str]:
        """A file's name and its text, which is read again, since chunks overlap."""
        await self.file(tenant, id, file_id)
        file = await self._files.get(tenant, file_id)
        try:
            async with aclosing(self._files.blocks(file)) as blocks:
                return file.filename, await self._reader.run(ReadText(file.filename), blocks, tenant)
        except BadDocument as error:
            raise ApiError(f"The file can't be read. {error}.", code="invalid_file") from None

    async def detach(self, tenant: str, id: str, file_id: str) -> None:
        async def remove(db: AsyncConnection) -> None:
            await entries.get(db, tenant, id, file_id)
            await entries.remove(db, entries.of_file_in(id, file_id))

        await self._database.write(remove)
        await self._erase(entries.of_file_in(id, file_id))

    async def create_batch(self, tenant: str, id: str, new: Sequence[NewEntry]) -> JsonDict:
        batch_id = sortable_id("vsfb_")

        async def create(db: AsyncConnection) -> JsonDict:
            check_served(self._encoders, await vector_stores.find(db, tenant, id))
            await entries.attach(db, tenant, id, new, batch_id)
            await vector_stores.create_batch(db, id, batch_id)
            return await vector_stores.get_batch(db, tenant, id, batch_id)

        batch = await self._database.write(create)
        self._indexer.wake()
        return batch

    async def batch(self, tenant: str, id: str, batch_id: str) -> JsonDict:
        return await self._database.read(vector_stores.get_batch, tenant, id, batch_id)

    async def cancel_batch(self, tenant: str, id: str, batch_id: str) -> JsonDict:
        return await self._database.write(vector_stores.cancel_batch, tenant, id, batch_id)

    async def tidy(self) -> None:
        self.searcher.indexes.forget_idle()
        for id in await self._database.read(vector_stores.expired_with_files):
            await self._database.write(entries.remove, entries.of_store(id))
            await self._erase(entries.of_store(id))
        await chunks.tidy(self._database)

    async def _keep_tidy(self) -> None:
        while True:
            try:
                await self.tidy()
            except ApiError:
                pass  # It has been logged.
            except Exception as error:
                log_failure("Tidying vector stores failed", error)
            await asyncio.sleep(TIDY_PERIOD_S)

    async def _erase(self, which: ColumnElement[bool]) -> None:
        """It goes on if the client leaves."""
        await asyncio.shield(detach(chunks.erase(self._database, which)))
