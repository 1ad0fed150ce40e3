"""Where files' bytes are kept: always somewhere that every ingress of the store can reach.

A file's record names its location, so earlier files stay readable when the operator chooses another.
"""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator
from itertools import count
from pathlib import Path
from typing import Protocol

import anyio
import obstore
from obstore.exceptions import BaseError as ObjectStoreError
from obstore.store import S3Store
from sqlalchemy import delete, insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.errors import StartupError
from raysponse.core.source.bucket import CREDENTIALS
from raysponse.store.database import Database, mark_as_deleting
from raysponse.store.schema import file_blocks
from raysponse.store.sqlite_file import OWNER_ONLY

BLOCK_BYTES = 1 << 20
FOLDER = "folder"
DATABASE = "database"
BLOB_ERRORS = (OSError, ObjectStoreError, StartupError)


class Blobs(Protocol):
    async def write(self, id: str, blocks: AsyncIterable[bytes]) -> None:
        """The bytes are durable when this returns."""

    def read(self, id: str) -> AsyncIterator[bytes]: ...

    async def remove(self, id: str) -> None:
        """Also of a blob that is partly written, or gone."""


def default_location(database: Database) -> str:
    """With PostgreSQL the ingress may run on any node, so no node's disk will do."""
    return FOLDER if database.is_sqlite else DATABASE


def open_blobs(location: str, database: Database) -> Blobs:
    if location == FOLDER:
        return FolderBlobs(Path(f"{Path(str(database.url.database)).resolve()}-files"))
    if location == DATABASE:
        return DatabaseBlobs(database)
    return BucketBlobs(location)


class FolderBlobs:
    """A folder beside a SQLite store. obstore's own local store neither syncs nor keeps other users out."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def write(self, id: str, blocks: AsyncIterable[bytes]) -> None:
        path = anyio.Path(self._folder / id)
        await path.parent.mkdir(0o700, exist_ok=True)
        await path.touch(OWNER_ONLY)
        async with await path.open("wb") as file:
            async for block in blocks:
                await file.write(block)
        for written in (self._folder / id, self._folder, self._folder.parent):
            await asyncio.to_thread(_sync, written)

    async def read(self, id: str) -> AsyncIterator[bytes]:
        with await asyncio.to_thread(open, self._folder / id, "rb") as file:
            while block := await asyncio.to_thread(file.read, BLOCK_BYTES):
                yield block

    async def remove(self, id: str) -> None:
        await anyio.Path(self._folder / id).unlink(missing_ok=True)


class DatabaseBlobs:
    """Rows of the store itself, a transaction for each."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def write(self, id: str, blocks: AsyncIterable[bytes]) -> None:
        positions = count()
        pending = bytearray()
        async for block in blocks:
            pending += block
            while len(pending) >= BLOCK_BYTES:
                await self._database.write(_add_block, id, next(positions), bytes(pending[:BLOCK_BYTES]))
                del pending[:BLOCK_BYTES]
        if pending:
            await self._database.write(_add_block, id, next(positions), bytes(pending))

    async def read(self, id: str) -> AsyncIterator[bytes]:
        for position in count():
            block = await self._database.read(_block, id, position)
            if block is None:
                return
            yield block

    async def remove(self, id: str) -> None:
        await self._database.write(_remove_blocks, id)


class BucketBlobs:
    """S3, or another object store with its API. The `AWS_` variables configure it."""

    def __init__(self, url: str) -> None:
        if not any(all(os.environ.get(name) for name in names) for names in CREDENTIALS["s3"]):
            raise StartupError(
                f"There are no credentials for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a role, "
                "wherever an ingress runs."
            )
        self._store = S3Store.from_url(url)

    async def write(self, id: str, blocks: AsyncIterable[bytes]) -> None:
        await obstore.put_async(self._store, id, aiter(blocks), max_concurrency=2)

    async def read(self, id: str) -> AsyncIterator[bytes]:
        """A request for each range, since one request's timeout would cut off a slow reader."""
        size = (await obstore.head_async(self._store, id))["size"]
        for start in range(0, size, 8 * BLOCK_BYTES):
            end = min(start + 8 * BLOCK_BYTES, size)
            yield bytes(await obstore.get_range_async(self._store, id, start=start, end=end))

    async def remove(self, id: str) -> None:
        await obstore.delete_async(self._store, id)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def _add_block(db: AsyncConnection, id: str, position: int, data: bytes) -> None:
    await db.execute(insert(file_blocks).values(file_id=id, position=position, data=data))


async def _block(db: AsyncConnection, id: str, position: int) -> bytes | None:
    query = select(file_blocks.c.data).where(file_blocks.c.file_id == id, file_blocks.c.position == position)
    data: bytes | None = await db.scalar(query)
    return data


async def _remove_blocks(db: AsyncConnection, id: str) -> None:
    mark_as_deleting(db)
    await db.execute(delete(file_blocks).where(file_blocks.c.file_id == id))
