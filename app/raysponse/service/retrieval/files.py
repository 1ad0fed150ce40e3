"""Uploaded files: their records and their bytes, kept in step."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import ApiError, StartupError, server_error, unavailable
from raysponse.core.logs import log_failure, logger
from raysponse.core.paging import Page, PageQuery
from raysponse.core.tasks import detach
from raysponse.store.database import Database
from raysponse.store.failures import describe, is_disk_full
from raysponse.store.retrieval import chunks, entries, files
from raysponse.store.retrieval.blobs import BLOB_ERRORS, Blobs, default_location, open_blobs
from raysponse.store.retrieval.files import File
from raysponse.store.retrieval.paging import sortable_id

__all__ = ["File", "Files"]

PURGE_BATCH = 100
PURGE_PERIOD_S = 15


class Files:
    """Every method that takes a tenant answers another tenant's id with a 404."""

    def __init__(self, database: Database, bucket_url: str | None = None) -> None:
        self._database = database
        self._location = bucket_url or default_location(database)
        self._opened: dict[str, Blobs] = {}

    async def check(self) -> None:
        """Stops the start unless a file can be written, read and removed."""

        async def blocks() -> AsyncIterator[bytes]:
            yield b"check"

        id = sortable_id("check-")
        try:
            blobs = self._blobs(self._location)
            await blobs.write(id, blocks())
            async for _ in blobs.read(id):
                pass
            await blobs.remove(id)
        except StartupError:
            raise
        except BLOB_ERRORS as error:
            raise StartupError(f"Files can't be kept in {self._location}: {_first_line(error)}.") from None

    async def create(
        self, tenant: str, filename: str, purpose: str, blocks: AsyncIterable[bytes], lifetime_s: int | None = None
    ) -> File:
        file = await self.stage(tenant, filename, purpose, blocks, lifetime_s)
        await self._database.write(files.publish, file)
        return file

    async def stage(
        self, tenant: str, filename: str, purpose: str, blocks: AsyncIterable[bytes], lifetime_s: int | None = None
    ) -> File:
        """Writes a file that nobody sees until a transaction calls `files.publish`. Without that, it is purged."""
        id = sortable_id("file-")
        size = 0

        async def counted() -> AsyncIterator[bytes]:
            nonlocal size
            async for block in blocks:
                size += len(block)
                yield block

        await self._database.write(files.begin, tenant, id, self._location)
        try:
            with _reporting(self._location, "saved"):
                await self._blobs(self._location).write(id, counted())
        except BaseException:
            detach(self._purge_or_postpone(id, self._location))
            raise
        now = int(time.time())
        return File(id, filename, purpose, size, self._location, now, now + lifetime_s if lifetime_s else None)

    async def get(self, tenant: str, id: str) -> File:
        return await self._database.read(files.get, tenant, id)

    async def page(self, tenant: str, wanted: PageQuery, purpose: str | None) -> Page:
        return await self._database.read(files.page, tenant, wanted, purpose)

    async def blocks(self, file: File) -> AsyncGenerator[bytes, None]:
        """All of its bytes, or an error."""
        size = 0
        with _reporting(file.location, "read"), suppress(FileNotFoundError):
            async for block in self._blobs(file.location).read(file.id):
                size += len(block)
                yield block
        if size != file.bytes:
            logger.error("The bytes of %s are missing from its location, %s.", file.id, file.location)
            raise server_error(f"The contents of {file.id} are no longer stored.", should_retry=False)

    async def read(self, file: File) -> bytes:
        return b"".join([block async for block in self.blocks(file)])

    async def delete(self, tenant: str, id: str) -> None:
        file = await self.get(tenant, id)
        await asyncio.shield(detach(self._purge(file.id, file.location)))

    async def keep_purging(self) -> None:
        """Runs until it is cancelled."""
        while True:
            try:
                await self.purge_expired()
            except ApiError:
                pass  # It has been logged.
            except Exception as error:
                log_failure("Purging files failed", error)
            await asyncio.sleep(PURGE_PERIOD_S)

    async def purge_expired(self) -> None:
        """Also finishes what a crash left half written or half deleted."""
        for id, location in await self._database.read(files.expired, PURGE_BATCH):
            await self._purge_or_postpone(id, location)

    async def _purge_or_postpone(self, id: str, location: str) -> None:
        try:
            await self._purge(id, location)
        except ApiError:
            with suppress(ApiError):  # Both have been logged.
                await self._database.write(files.postpone, id)

    async def _purge(self, id: str, location: str) -> None:
        async def hide(db: AsyncConnection) -> None:
            await files.hide(db, id)
            await entries.remove(db, entries.of_file(id))

        await self._database.write(hide)
        await chunks.erase(self._database, entries.of_file(id))
        with _reporting(location, "erased yet"):
            await self._blobs(location).remove(id)
        await self._database.write(files.remove, id)

    def _blobs(self, location: str) -> Blobs:
        if location not in self._opened:
            self._opened[location] = open_blobs(location, self._database)
        return self._opened[location]


@contextmanager
def _reporting(location: str, outcome: str) -> Iterator[None]:
    """Logs a failure of the files' storage, whose messages hold only ids, and tells the client."""
    try:
        yield
    except BLOB_ERRORS as error:
        logger.error("A file was not %s (%s): %s.", outcome, location, _first_line(error))
        cause = "is full" if is_disk_full(error) else "failed"
        raise unavailable(f"The storage for files {cause}, so the file was not {outcome}.") from None


def _first_line(error: BaseException) -> str:
    return describe(error).splitlines()[0]
