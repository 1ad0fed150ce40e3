"""Chunks: what a search reads of them, and erasing those of entries that no search finds any more."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, delete, select, tuple_, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.wire import JsonDict
from raysponse.store.database import Database, mark_as_deleting
from raysponse.store.retrieval.files import is_visible
from raysponse.store.schema import chunks, files
from raysponse.store.schema import vector_store_files as entries

ERASE_BATCH = 1000  # Replies wait for a transaction on SQLite, so each stays short.
IS_DISCARDED = entries.c.status.in_(("removed", "failed", "cancelled"))

Place = tuple[str, int]  # A chunk's entry, and its position there.


@dataclass(frozen=True)
class Chunk:
    position: int
    vector: bytes
    terms: bytes
    text: str


@dataclass(frozen=True)
class Passage:
    """A chunk, with its file."""

    file_id: str
    filename: str
    attributes: JsonDict
    text: str


async def searchable(db: AsyncConnection, store_id: str) -> Sequence[Any]:
    """The id, chunk count and attributes of each entry that is complete."""
    query = select(entries.c.id, entries.c.chunk_count, entries.c.attributes)
    query = query.where(entries.c.store_id == store_id, entries.c.status == "completed")
    return (await db.execute(query.order_by(entries.c.id))).all()


async def keys(db: AsyncConnection, entry_ids: Sequence[str], start: int, end: int) -> Sequence[Any]:
    """The entry, position, vector and terms of these entries' chunks in a range of positions."""
    query = select(chunks.c.entry_id, chunks.c.position, chunks.c.vector, chunks.c.terms)
    query = query.where(chunks.c.entry_id.in_(entry_ids), chunks.c.position >= start, chunks.c.position < end)
    return (await db.execute(query)).all()


async def passages(db: AsyncConnection, tenant: str, places: Sequence[Place]) -> dict[Place, Passage]:
    """Of those that can still be found, whatever an index in memory believes."""
    wanted = (entries.c.file_id, files.c.filename, entries.c.attributes, chunks.c.text)
    query = select(chunks.c.entry_id, chunks.c.position, *wanted)
    query = query.join(entries, entries.c.id == chunks.c.entry_id).join(files, files.c.id == entries.c.file_id)
    # Each column alone too, or SQLite would scan the table for the pairs.
    query = query.where(
        chunks.c.entry_id.in_({id for id, _ in places}),
        chunks.c.position.in_({position for _, position in places}),
        tuple_(chunks.c.entry_id, chunks.c.position).in_(places),
        entries.c.status == "completed",
        is_visible(tenant),
    )
    return {
        (row.entry_id, row.position): Passage(row.file_id, row.filename, row.attributes or {}, row.text)
        for row in await db.execute(query)
    }


async def erase(database: Database, which: ColumnElement[bool]) -> None:
    """Erases the chunks of those among these entries that were removed, failed or were cancelled."""
    while await database.write(_erase_some, which & IS_DISCARDED) == ERASE_BATCH:
        pass


async def erase_attempt(database: Database, is_held: ColumnElement[bool]) -> None:
    """Erases what an earlier indexer of an entry left."""
    while await database.write(_erase_some, is_held) == ERASE_BATCH:
        pass


async def tidy(database: Database) -> None:
    """Erases what a failure, a cancellation or a crash left, and forgets the entries that were removed."""
    while ids := await database.read(_due):
        await erase(database, entries.c.id.in_(ids))
        await database.write(_settle, ids)


async def _erase_some(db: AsyncConnection, which: ColumnElement[bool]) -> int:
    some = select(chunks.c.entry_id, chunks.c.position).where(chunks.c.entry_id.in_(select(entries.c.id).where(which)))
    is_among = tuple_(chunks.c.entry_id, chunks.c.position).in_(some.limit(ERASE_BATCH))
    erased = await db.execute(delete(chunks).where(is_among))
    if erased.rowcount:
        mark_as_deleting(db)
    return erased.rowcount


async def _due(db: AsyncConnection) -> list[str]:
    query = select(entries.c.id).where(IS_DISCARDED, entries.c.due_at <= time.time())
    return list(await db.scalars(query.limit(ERASE_BATCH)))


async def _settle(db: AsyncConnection, ids: list[str]) -> None:
    has_chunks = select(chunks.c.position).where(chunks.c.entry_id == entries.c.id).exists()
    is_done = entries.c.id.in_(ids) & (entries.c.due_at <= time.time()) & ~has_chunks
    await db.execute(delete(entries).where(is_done, entries.c.status == "removed"))
    await db.execute(update(entries).where(is_done).values(due_at=None, usage_bytes=0))
